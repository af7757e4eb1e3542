#include "attention/beam_step/selection.cuh"
#include "parallel/log_sum_exp.cuh"

namespace torchext::attention {
namespace {

constexpr int kSummaryWarps = 4;
constexpr int kLaneTokens = kChunkTokens / kWarpSize;

struct LargestOrNaN {
  template <class Real>
  TORCHEXT_DEVICE Real operator()(Real a, Real b) const {
    return a > b || std::isnan(a) ? a : b;
  }
};

// How many of a chunk's tokens go to the lane that starts with `token`.
TORCHEXT_DEVICE int lane_count(const BeamStep& op, int64_t token) {
  return (static_cast<int>(smaller<int64_t>(op.vocabulary() - token, kChunkTokens)) + kWarpSize - 1) /
         kWarpSize;
}

// values[j] = at[32 * j * stride] for the first `count` of them.
template <class Stored, class Value>
TORCHEXT_DEVICE void load_lane(const Stored* at, int64_t stride, int count, Value fill,
                               Value (&values)[kLaneTokens]) {
  if (stride == 1 && count == kLaneTokens) {
#pragma unroll
    for (int j = 0; j < kLaneTokens; ++j) values[j] = static_cast<Value>(at[int64_t{j} * kWarpSize]);
    return;
  }
#pragma unroll
  for (int j = 0; j < kLaneTokens; ++j, at += stride * kWarpSize) {
    values[j] = j < count ? static_cast<Value>(*at) : fill;
  }
}

// A warp summarises a chunk. Lanes load single elements, not packets, so that the order of additions does
// not depend on a row's alignment: equal rows must get equal bits, or their ties would break at random.
template <class T>
__global__ void __launch_bounds__(kSummaryWarps* kWarpSize)
    summary_kernel(const __grid_constant__ BeamStep op, unsigned row_chunks, unsigned chunks,
                   ChunkSummary<Wide<T>>* summaries) {
  using Real = Wide<T>;
  constexpr auto kLowest = -static_cast<Real>(kInfinity);
  const unsigned chunk = (blockIdx.x * kSummaryWarps) + (threadIdx.x / kWarpSize);
  if (chunk >= chunks) return;
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned row = chunk / row_chunks;
  const unsigned sentence = row / static_cast<unsigned>(op.beams());
  const unsigned parent = row % static_cast<unsigned>(op.beams());
  const int64_t token = (int64_t{chunk % row_chunks} * kChunkTokens) + lane;
  const int count = lane_count(op, token);

  Real logits[kLaneTokens];
  load_lane(op.logits.at<T>(sentence, parent, token), op.logits.strides[2], count, kLowest, logits);
  Real best = kLowest;
  if (op.banned.given) {
    uint32_t banned[kLaneTokens];
    load_lane(op.banned.at<uint8_t>(sentence, parent, token), op.banned.strides[2], count, 0U, banned);
#pragma unroll
    for (int j = 0; j < kLaneTokens; ++j) best = banned[j] != 0 ? best : LargestOrNaN{}(best, logits[j]);
    best = across_lanes(best, LargestOrNaN{});
  }

  const OnlineSoftmax<Real> softmax = warp_softmax(logits);
  if (!op.banned.given) best = std::isnan(softmax.sum) ? softmax.sum : softmax.peak;
  if (lane == 0) summaries[chunk] = {softmax, best};
}

// A warp for each hypothesis merges its chunks' sums.
template <class Real>
TORCHEXT_DEVICE void prepare_hypotheses(const BeamStep& op, const ChunkSummary<Real>* summaries,
                                        int row_chunks, Hypothesis* hypotheses) {
  const auto lane = lane_index();
  for (int64_t parent = threadIdx.x / kWarpSize; parent < op.beams(); parent += kSelectThreads / kWarpSize) {
    Hypothesis hypothesis = op.hypothesis(blockIdx.x, parent);
    if (op.normalize) {
      const ChunkSummary<Real>* row = summaries + (parent * row_chunks);
      auto peak = -static_cast<Real>(kInfinity);
      for (int c = lane; c < row_chunks; c += kWarpSize) peak = Largest{}(peak, row[c].peak);
      peak = across_lanes(peak, Largest{});
      double sum = 0;
      for (int c = lane; c < row_chunks; c += kWarpSize) sum += rescaled_sum(row[c], peak);
      hypothesis.normalise(peak, across_lanes(sum, Add{}));
    }
    if (lane == 0) hypotheses[parent] = hypothesis;
  }
  __syncthreads();
}

// Leaves the sentence's k best chunks at the start of the storage, in order.
template <class Real>
TORCHEXT_DEVICE void select_chunks(const BeamStep& op, const ChunkSummary<Real>* summaries,
                                   const Hypothesis* hypotheses, int row_chunks, int chunks,
                                   Selection::Storage& storage) {
  const auto k = static_cast<int>(op.k);
  const auto thread = static_cast<int>(threadIdx.x);
  const auto candidate = [&](int chunk) {
    if (chunk >= chunks) return Selection::last();
    const int64_t token = int64_t{chunk % row_chunks} * kChunkTokens;
    return Candidate{op.score(hypotheses[chunk / row_chunks], summaries[chunk].best, token, kChunkTokens),
                     chunk};
  };
  const auto better = [](const Candidate& a, const Candidate& b) { return a.precedes(b) ? a : b; };

  // The k-th best among the winners of about 2k sets of chunks is a bar that few chunks pass.
  int lanes = kWarpSize;
  while (lanes > 1 && 2 * k * lanes > kSelectThreads) lanes /= 2;
  Candidate winner = Selection::last();
  for (int chunk = thread; chunk < chunks; chunk += kSelectThreads) winner = better(winner, candidate(chunk));
  winner = across_lanes<Meeting::kNearestFirst>(winner, better, lanes);
  Selection heats(storage, k, Selection::last());
  heats.offer(thread % lanes == 0 ? winner : Selection::last());
  const bool enough = heats.sort() == k;

  Selection finals(storage, k,
                   enough ? Candidate{heats.bar().score, heats.bar().index + 1} : Selection::last());
  for (int first = 0; first < chunks; first += kSelectThreads) finals.offer(candidate(first + thread));
  finals.sort();
}

// One lane's tokens of a chunk: `count` of them, a warp apart.
template <class T>
struct LaneTokens {
  const BeamStep& op;
  int parent;
  int64_t first;
  int count;
  Hypothesis hypothesis;

  TORCHEXT_DEVICE Candidate candidate(int j, Wide<T> logit, bool banned) const {
    const int64_t token = first + (int64_t{j} * kWarpSize);
    return {op.score(hypothesis, banned ? -kInfinity : logit, token), (parent * op.vocabulary()) + token};
  }
  TORCHEXT_DEVICE Candidate operator[](int j) const {
    const int64_t token = first + (int64_t{j} * kWarpSize);
    return candidate(j, *op.logits.at<T>(blockIdx.x, parent, token), op.is_banned(blockIdx.x, parent, token));
  }

  // Bit j says whether candidate j comes before the bar.
  TORCHEXT_DEVICE uint32_t passing(const Candidate& bar) const {
    Wide<T> logits[kLaneTokens];
    uint32_t banned[kLaneTokens] = {};
    load_lane(op.logits.at<T>(blockIdx.x, parent, first), op.logits.strides[2], count, Wide<T>{0}, logits);
    if (op.banned.given) {
      load_lane(op.banned.at<uint8_t>(blockIdx.x, parent, first), op.banned.strides[2], count, 0U, banned);
    }
    uint32_t bits = 0;
#pragma unroll
    for (int j = 0; j < kLaneTokens; ++j)
      bits |= candidate(j, logits[j], banned[j] != 0).precedes(bar) ? 1U << j : 0;
    return bits & low_bits(count);
  }
};

// A block selects for one sentence: first the chunks, and then their tokens, a warp to a chunk.
template <class T>
__global__ void __launch_bounds__(kSelectThreads)
    select_kernel(const __grid_constant__ BeamStep op, int row_chunks, const ChunkSummary<Wide<T>>* summaries,
                  Hypothesis* hypotheses) {
  __shared__ Selection::Storage storage;
  __shared__ int chosen[kMostSelected];
  const auto thread = static_cast<int>(threadIdx.x);
  const int64_t sentence = blockIdx.x;
  const auto k = static_cast<int>(op.k);
  int chunks = static_cast<int>(op.beams()) * row_chunks;
  summaries += sentence * chunks;
  hypotheses += sentence * op.beams();
  prepare_hypotheses(op, summaries, row_chunks, hypotheses);

  Candidate bar = Selection::last();
  const bool prunes = k > 0 && k <= chunks;
  if (prunes) {
    select_chunks(op, summaries, hypotheses, row_chunks, chunks, storage);
    chunks = k;
    if (thread < k) chosen[thread] = static_cast<int>(storage.entries[thread].index);
    // The k best are no worse than the last chosen chunk's best, which lies before that chunk's end.
    const auto chunk = static_cast<int>(storage.entries[k - 1].index);
    bar = {storage.entries[k - 1].score,
           (chunk / row_chunks * op.vocabulary()) + (int64_t{(chunk % row_chunks) + 1} * kChunkTokens)};
  }

  Selection selection(storage, k, bar);
  for (int first = 0; first < chunks; first += kSelectThreads / kWarpSize) {
    const int place = first + (thread / kWarpSize);
    int chunk = smaller(place, chunks - 1);
    if (prunes) chunk = chosen[chunk];
    const int parent = chunk / row_chunks;
    const int64_t token = (int64_t{chunk % row_chunks} * kChunkTokens) + (thread % kWarpSize);
    const LaneTokens<T> tokens{op, parent, token, place < chunks ? lane_count(op, token) : 0,
                               hypotheses[parent]};
    if (k == 0) {
      for (int j = 0; j < tokens.count; ++j) op.put_score(sentence, tokens[j].index, tokens[j].score);
      continue;
    }
    uint32_t waiting = tokens.count > 0 ? tokens.passing(selection.bar()) : 0;
    for (; __syncthreads_or(static_cast<int>(waiting)) != 0; waiting &= waiting - 1) {
      selection.offer(waiting != 0 ? tokens[__ffs(static_cast<int>(waiting)) - 1] : Selection::last());
    }
  }
  if (k > 0 && thread < selection.sort()) op.put(sentence, thread, storage.entries[thread]);
}

}  // namespace

void beam_step(const BeamStep& op, Workspace& work) {
  const int64_t sentences = op.logits.sizes[0];
  const int64_t chunks = sentences * op.beams() * op.row_chunks();
  dispatch_floating(op.logits.dtype, [&]<class T>() {
    auto* summaries = work.allocate<ChunkSummary<Wide<T>>>(chunks);
    launch(summary_kernel<T>, {divide_up(chunks, kSummaryWarps), kSummaryWarps * kWarpSize}, work.queue(), op,
           static_cast<unsigned>(op.row_chunks()), static_cast<unsigned>(chunks), summaries);
    launch(select_kernel<T>, {sentences, kSelectThreads}, work.queue(), op, static_cast<int>(op.row_chunks()),
           summaries, work.allocate<Hypothesis>(sentences * op.beams()));
  });
}

}  // namespace torchext::attention
