// Going forward, a launch takes one leg. Its blocks have overlapping windows of columns, so none waits for
// another: the first kLeg columns of a window go wrong one by one, and the window before has them right.
// Going back, a block takes one item through all its legs.
#include "graph/ctc/columns.cuh"
#include "graph/ctc_align/ctc_align.h"

namespace torchext::graph::ctc {
namespace {

constexpr int kWideThreads = 1024;
constexpr int kFreshColumns = kWideThreads - kLeg;

struct Scratch {
  BestColumn* kept;
  uint32_t* moves;
  int32_t* spoilt;  // by item

  __device__ Aligner aligner(const Alignments& p, int32_t index) const {
    return {p, index, kept + (index * p.kept_columns()), moves + (index * p.move_words())};
  }
};

// Returns the column at the end of the leg. note(step, move) is called for each frame.
template <class T, int kThreads, class Note>
__device__ BestColumn cross_leg(const Alignments& p, const Aligner& aligner, int32_t leg, int32_t column,
                                bool& is_spoilt, const Note& note) {
  using Real = Wide<T>;
  __shared__ Neighbours<double, kThreads> neighbours;
  BestColumn own = aligner.at_start(leg, column);
  const bool may_skip = aligner.may_skip(column);
  neighbours.template cross<T>(
      p, {aligner.index, leg * kLeg, 1, aligner.frames_of(leg)}, aligner.label(column), own.label, -kInfinity,
      [](int32_t) { return Real{0}; },
      [&](int32_t step, double left, Real of_blank, Real of_label) {
        is_spoilt |= !(of_blank < static_cast<Real>(kInfinity) && of_label < static_cast<Real>(kInfinity));
        note(step, own.advance(left, may_skip, of_blank, of_label));
      });
  return own;
}

template <class T>
__global__ void __launch_bounds__(kWideThreads)
    ctc_leg_kernel(const __grid_constant__ Alignments p, Scratch scratch, int32_t leg, int32_t windows) {
  const Aligner aligner = scratch.aligner(p, static_cast<int32_t>(blockIdx.x / windows));
  const auto first = static_cast<int32_t>(blockIdx.x % windows) * kFreshColumns;
  const int32_t first_right = first == 0 ? 0 : first + kLeg;
  if (leg > aligner.last_leg() || first_right > aligner.item.labels) return;
  const int32_t column = first + static_cast<int32_t>(threadIdx.x);
  bool is_spoilt = false;
  const BestColumn own =
      cross_leg<T, kWideThreads>(p, aligner, leg, column, is_spoilt, [](int32_t, uint32_t) {});
  if (is_spoilt) atomic_or(scratch.spoilt + aligner.index, 1);
  if (leg < aligner.last_leg() && column >= first_right && column <= aligner.item.labels)
    aligner.kept(leg + 1, column) = own;
}

template <class T>
__global__ void __launch_bounds__(kCone)
    ctc_trace_kernel(const __grid_constant__ Alignments p, Scratch scratch) {
  __shared__ double ends[2];
  __shared__ Uninitialized<Place> shared_place;
  const Aligner aligner = scratch.aligner(p, static_cast<int32_t>(blockIdx.x));
  const int thread = static_cast<int>(threadIdx.x);
  Place place{aligner.item.labels};
  bool is_spoilt = scratch.spoilt[aligner.index] != 0;
  bool has_path = true;
  for (int32_t leg = aligner.last_leg(); leg >= 0 && has_path; --leg) {
    const int32_t first = Aligner::window_of(place);
    const int32_t column = first + thread;
    uint32_t word = 0;
    const BestColumn own =
        cross_leg<T, kCone>(p, aligner, leg, column, is_spoilt, [&](int32_t step, uint32_t move) {
          word |= move << (kMoveBits * (step % kMovesPerWord));
          if (step % kMovesPerWord != kMovesPerWord - 1 && step != aligner.frames_of(leg) - 1) return;
          if (column <= place.column) aligner.moves(step, thread) = word;
          word = 0;
        });
    if (column == place.column) ends[0] = own.blank;
    if (column == place.column - 1) ends[1] = own.label;
    is_spoilt = __syncthreads_or(is_spoilt ? 1 : 0) != 0;
    if (thread == 0) {
      if (leg == aligner.last_leg()) {
        const double last_label = aligner.item.labels > 0 ? ends[1] : -kInfinity;
        has_path = std::isfinite(aligner.finish(ends[0], last_label, is_spoilt, place));
      }
      if (has_path) shared_place.get() = aligner.walk(leg, first, place);
    }
    has_path = __syncthreads_and(has_path ? 1 : 0) != 0;
    if (has_path) place = shared_place.get();
  }
  const int threads = static_cast<int>(blockDim.x);
  for (int32_t t = thread; t < p.frames(); t += threads) aligner.pad_frame(t, has_path);
  for (int32_t u = thread; u < p.most_labels; u += threads) aligner.score_token(u, has_path);
}

}  // namespace

void align(Workspace& work, const Alignments& p) {
  const int64_t items = p.items.size;
  const Scratch scratch{work.allocate<BestColumn>(items * p.kept_columns()),
                        work.allocate<uint32_t>(items * p.move_words()), work.filled<int32_t>(items, 0).data};
  const auto windows =
      static_cast<int32_t>(larger<int64_t>(divide_up(p.most_labels + 1 - kLeg, kFreshColumns), 1));
  // The last leg is only searched for NaN, and its cone does that where it holds every column.
  const int32_t legs = Alignments::legs(p.frames()) - (p.most_labels < kCone ? 1 : 0);
  dispatch_floating(p.scores.dtype, [&]<class T>() {
    for (int32_t leg = 0; leg < legs; ++leg) {
      launch(ctc_leg_kernel<T>, {all_blocks(items * windows), threads_for(p.most_labels, kWideThreads)},
             work.queue(), p, scratch, leg, windows);
    }
    launch(ctc_trace_kernel<T>, {items, threads_for(p.most_labels, kCone)}, work.queue(), p, scratch);
  });
}

}  // namespace torchext::graph::ctc
