#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "attention/groups/groups.h"
#include "parallel/lanes.cuh"

namespace torchext::attention {
namespace {

constexpr int kThreads = 256;
// Up to this many comparisons, one launch that makes them all is faster than the launches of a sort.
constexpr int64_t kMostComparisons = int64_t{1} << 24;

// A warp counts the hypotheses that come before one hypothesis, or before the start of one group.
__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ Positions positions,
                                                        int32_t hypotheses, int32_t* starts, int32_t* order) {
  const int64_t task = ((int64_t{blockIdx.x} * kThreads) + threadIdx.x) / kWarpSize;
  const auto lane = static_cast<int32_t>(threadIdx.x % kWarpSize);
  if (task >= hypotheses + positions.sentences + 2) return;
  const bool ranks = task < hypotheses;
  const int64_t own = ranks ? positions.sentence_of(task) : task - hypotheses;
  const int64_t equals_before = ranks ? task : 0;
  int32_t before = 0;
  const auto count = [&](const auto* index) {
#pragma unroll 8
    for (int32_t n = lane; n < hypotheses; n += kWarpSize) {
      const int64_t entry = index[n * positions.index.strides[0]];
      const int64_t other = in_range(entry, positions.sentences) ? entry : positions.sentences;
      before += static_cast<int32_t>(other < own + static_cast<int64_t>(n < equals_before));
    }
  };
  if (positions.index.dtype == DType::kInt64) {
    count(positions.index.at<int64_t>(0));
  } else {
    count(positions.index.at<int32_t>(0));
  }
  before = across_lanes(before, Add{});
  if (lane != 0) return;
  if (ranks) {
    order[before] = static_cast<int32_t>(task);
  } else {
    starts[own] = before;
  }
}

__global__ void __launch_bounds__(kThreads)
    pair_kernel(const __grid_constant__ Positions positions, int32_t hypotheses, uint32_t* sentences,
                int32_t* numbers) {
  const int64_t n = (int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  if (n >= hypotheses) return;
  sentences[n] = static_cast<uint32_t>(positions.sentence_of(n));
  numbers[n] = static_cast<int32_t>(n);
}

__global__ void __launch_bounds__(kThreads)
    start_kernel(const uint32_t* sorted, int32_t hypotheses, int64_t count, int32_t* starts) {
  const int64_t group = (int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  if (group >= count) return;
  int32_t low = 0;
  for (int32_t high = hypotheses; low < high;) {
    const int32_t middle = low + ((high - low) / 2);
    if (sorted[middle] < group) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[group] = low;
}

}  // namespace

void sort_hypotheses(const Positions& positions, int32_t hypotheses, int32_t* starts, int32_t* order,
                     Workspace& work) {
  const Queue queue = work.queue();
  const int64_t size = positions.sentences + 2;
  if (hypotheses * (hypotheses + size) <= kMostComparisons) {
    launch(rank_kernel, {divide_up(hypotheses + size, kThreads / kWarpSize), kThreads}, queue, positions,
           hypotheses, starts, order);
    return;
  }
  auto* sentences = work.allocate<uint32_t>(hypotheses);
  auto* sorted = work.allocate<uint32_t>(hypotheses);
  auto* numbers = work.allocate<int32_t>(hypotheses);
  launch(pair_kernel, {divide_up(hypotheses, kThreads), kThreads}, queue, positions, hypotheses, sentences,
         numbers);
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(size)));
  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, sentences, sorted, numbers, order, hypotheses,
                                               0, bits, stream_of(queue)));
  };
  sort(nullptr);  // only sets `bytes`
  sort(work.allocate<char>(static_cast<int64_t>(bytes)));
  launch(start_kernel, {divide_up(size, kThreads), kThreads}, queue, sorted, hypotheses, size, starts);
}

}  // namespace torchext::attention
