#include "graph/ctc/columns.cuh"
#include "graph/ctc_loss/ctc_loss.h"
#include "parallel/run.h"
#include "parallel/team.cuh"

namespace torchext::graph::ctc {
namespace {

constexpr int kSweepThreads = 512;
constexpr int kRowWarps = 4;
constexpr int kTileRuns = 4;  // for each lane
constexpr int kTile = kWarpSize * kTileRuns * kRun;

// A block takes one direction of one item. If it has more columns than threads, it crosses all frames with
// one strip of them after another, and a strip leaves its last label's values in `edges` [block, 2, T].
template <class T>
__global__ void __launch_bounds__(kSweepThreads)
    ctc_sweep_kernel(const __grid_constant__ Sums sums, Number* edges) {
  using Real = Wide<T>;
  __shared__ Neighbours<Number, kSweepThreads> neighbours;
  __shared__ Uninitialized<Number[2]> ends;
  const Sweep<Real> sweep(sums, blockIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int32_t last = sweep.item.labels;
  const Stretch stretch{sweep.index, sweep.frame(0), sweep.backward ? -1 : 1, sweep.item.frames};
  const auto edge = [&](int strip) {
    return edges + (((2 * int64_t{blockIdx.x}) + (strip % 2)) * sums.frames());
  };

  bool is_spoilt = false;
  for (int strip = 0; strip * threads <= last; ++strip) {
    const int32_t column = (strip * threads) + thread;
    const Number* from_left = thread == 0 && strip > 0 ? edge(strip - 1) : nullptr;
    Number* to_right = thread == threads - 1 && column < last ? edge(strip) : nullptr;
    Column own = sweep.start(column);
    uint64_t* kept = sweep.kept(0, column);
    neighbours.cross<T>(
        sums, stretch, sweep.label(column), own.label, Number{},
        [&](int32_t t) { return sums.shift<Real>(sweep.index, t); },
        [&](int32_t step, Number left, Real of_blank, Real of_label) {
          if (from_left != nullptr) left = from_left[step];
          if (to_right != nullptr) to_right[step] = own.label;
          is_spoilt |= !sweep.fits(of_blank) || !sweep.fits(of_label);
          const Number entering = own.advance(left, sweep.emission(of_blank), sweep.emission(of_label));
          if (kept == nullptr) return;
          Number::one_of(sweep.backward, entering, own.label).template store<Real>(kept);
          kept += sweep.kept_step();
        });
    if (column == last) ends.get()[0] = own.blank;
    if (column == last - 1) ends.get()[1] = own.label;
  }
  is_spoilt = __syncthreads_or(is_spoilt ? 1 : 0) != 0;
  if (thread == 0) sweep.finish(ends.get()[0] + (last > 0 ? ends.get()[1] : Number{}), is_spoilt);
}

// A warp takes one row, and gathers the shares of a tile of classes at a time in shared memory.
template <class T>
__global__ void __launch_bounds__(kRowWarps* kWarpSize)
    ctc_gradient_kernel(const __grid_constant__ Gradient p) {
  using Real = Wide<T>;
  __shared__ Share tiles[kRowWarps][kTile];
  Share* shares = tiles[threadIdx.y];
  const int lane = lane_index();
  const auto number = static_cast<int32_t>(Team::index());
  if (number >= p.items.size * p.frames()) return;
  const int32_t index = number / p.frames();
  const int32_t t = number % p.frames();
  const GradientRow<Real> row(p, index, t);
  const bool has_shares = !row.is_constant();
  const bool reads = has_shares && p.normalisers != nullptr;
  const auto width = static_cast<int32_t>(p.scores.sizes[2]);
  const int32_t count = (width + kTile - 1) / kTile;

  // The blank's tile comes last, when the sum of the labels' shares is known.
  Share of_labels = 0;
  for (int32_t turn = 1; turn <= count; ++turn) {
    const int32_t first = ((p.blank / kTile) + turn) % count * kTile;
    const auto place = [&](int run) { return ((run * kWarpSize) + lane) * kRun; };
    Run<T> logits[kTileRuns];
#pragma unroll
    for (int run = 0; run < kTileRuns; ++run) {
      const int32_t v = first + place(run);
      logits[run].load(p.scores.at<const T>(index, t, v), p.scores.strides[2], reads ? width - v : 0);
    }
    for (int i = lane; i < kTile; i += kWarpSize) shares[i] = 0;
    __syncwarp();
    constexpr int kInFlight = 4;
    for (int32_t base = lane; base < (has_shares ? row.item.labels : 0); base += kInFlight * kWarpSize) {
      int32_t at[kInFlight];
      Share share[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int32_t u = base + (k * kWarpSize);
        at[k] = u < row.item.labels ? p.label(row.item, u) - first : -1;
      }
      // Lanes with nothing to add read the first label's values, so that no branch holds the loads back.
#pragma unroll
      for (int k = 0; k < kInFlight; ++k)
        share[k] = row.share(in_range(at[k], kTile) ? base + (k * kWarpSize) : 0);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (!in_range(at[k], kTile) || share[k] == 0) continue;
        atomic_add(shares + at[k], share[k]);
        of_labels += share[k];
      }
    }
    if (turn == count && has_shares) {
      of_labels = across_lanes(of_labels, Add{});
      if (lane == 0) shares[p.blank - first] = row.share_of_blank(of_labels);
    }
    __syncwarp();
#pragma unroll
    for (int run = 0; run < kTileRuns; ++run) {
      Real entries[kRun];
#pragma unroll
      for (int e = 0; e < kRun; ++e) {
        const Real softmax = reads ? row.softmax(logits[run][e]) : Real{0};
        entries[e] = has_shares ? row.entry(softmax, shares[place(run) + e]) : row.factor;
      }
      const int32_t v = first + place(run);
      Run<T>::store(p.out.at<T>(index, t, v), 1, width - v, entries);
    }
    __syncwarp();
  }
}

}  // namespace

void sweep(Workspace& work, const Sums& sums) {
  const int64_t blocks = int64_t{sums.items.size} * sums.directions();
  const int threads = threads_for(sums.usual_labels, kSweepThreads);
  Workspace passing = work.nested();
  auto* edges = passing.allocate<Number>(sums.most_labels < threads ? 0 : 2 * blocks * sums.frames());
  dispatch_floating(sums.scores.dtype, [&]<class T>() {
    launch(ctc_sweep_kernel<T>, {blocks, threads}, work.queue(), sums, edges);
  });
}

void write_gradient(const Gradient& p, Queue queue) {
  const Grid grid{divide_up(int64_t{p.items.size} * p.frames(), kRowWarps), kWarpSize, 0, kRowWarps};
  dispatch_floating(p.scores.dtype, [&]<class T>() { launch(ctc_gradient_kernel<T>, grid, queue, p); });
}

}  // namespace torchext::graph::ctc
