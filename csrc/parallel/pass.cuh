// The GPU schedules of pass.h.
#pragma once

#include "core/views.h"
#include "parallel/team.cuh"

namespace torchext {

constexpr int kStepThreads = 256;
constexpr int kGroupThreads = 512;

template <class Step>
__global__ void __launch_bounds__(kStepThreads)
    for_each_kernel(const __grid_constant__ Step step, int64_t count) {
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
  if (index < count) step(index);
}

template <class Step>
void for_each(const Step& step, int64_t count, Queue queue) {
  launch(for_each_kernel<Step>, {all_blocks(divide_up(count, kStepThreads)), kStepThreads}, queue, step,
         count);
}

template <class Step>
void for_each(const Step& step, int64_t count, Queue queue, int64_t /*cost*/) {
  for_each(step, count, queue);
}

// Tasks diverge, so while there are few, each has a warp and a multiprocessor's attention to itself.
template <class Step>
void for_each_task(const Step& step, int64_t count, Queue queue) {
  const int threads = count <= int64_t{8} * current_device().multiprocessors ? 1 : kWarpSize;
  launch(for_each_kernel<Step>, {all_blocks(divide_up(count, threads)), threads}, queue, step, count);
}

// A thread owns a list, but the block fetches all its lists' entries together, a tile at a time. One long
// list then costs additions from shared memory, not a chain of cache misses.
template <class Step>
TORCHEXT_DEVICE void sum_some_lists(const Step& step, int32_t first, int32_t lists) {
  using Value = decltype(step.load(0));
  constexpr int kLoads = 64 / sizeof(Value);
  constexpr int kTile = kLoads * kStepThreads;
  // A gap after every 16 entries keeps lists of that common length out of each other's banks.
  constexpr int kGapEvery = 16;
  alignas(Value) __shared__ unsigned char storage[(kTile + (kTile / kGapEvery)) * sizeof(Value)];
  __shared__ int32_t limits[2];
  auto* tile = reinterpret_cast<Value*>(storage);

  const int thread = static_cast<int>(threadIdx.x);
  const Range own = thread < lists ? step.entries(first + thread) : Range{};
  if (thread == 0) limits[0] = own.begin;
  if (thread == lists - 1) limits[1] = own.end;
  __syncthreads();

  Value sum{};
  const int32_t end = limits[1];
  for (int32_t base = limits[0]; base < end;) {
    const int filled = smaller(end - base, kTile);
    Value loaded[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int i = thread + (k * kStepThreads);
      loaded[k] = step.load(i < filled ? base + i : -1);
    }
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int i = thread + (k * kStepThreads);
      if (i < filled) tile[i + (i / kGapEvery)] = loaded[k];
    }
    __syncthreads();
    const auto stop = static_cast<unsigned>(clamped(own.end - base, 0, filled));
#pragma unroll 8
    for (unsigned i = larger(own.begin - base, 0); i < stop; ++i) sum = sum + tile[i + (i / kGapEvery)];
    base += filled;
    if (base < end) __syncthreads();
  }
  if (thread < lists) step.finish(first + thread, sum);
}

template <class Step>
__global__ void __launch_bounds__(kStepThreads)
    sum_lists_kernel(const __grid_constant__ Step step, int32_t count) {
  const int32_t first = static_cast<int32_t>(blockIdx.x) * kStepThreads;
  sum_some_lists(step, first, smaller(count - first, kStepThreads));
}

template <class Step>
void sum_lists(const Step& step, int64_t count, Queue queue) {
  launch(sum_lists_kernel<Step>, {divide_up(count, kStepThreads), kStepThreads}, queue, step,
         static_cast<int32_t>(count));
}

template <class Step>
__global__ void __launch_bounds__(kGroupThreads) sum_groups_kernel(const __grid_constant__ Step step) {
  using Value = decltype(step.term(0, 0));
  using Block = TeamOf<sizeof(Value)>;
  __shared__ typename Block::Storage storage;
  const auto group = static_cast<int32_t>(blockIdx.x);
  const int32_t size = step.size(group);
  Value sum{};
  for (int64_t i = threadIdx.x; i < size; i += kGroupThreads)
    sum = sum + step.term(group, static_cast<int32_t>(i));
  sum = Block(storage).template reduce<Meeting::kNearestFirst>(sum, Value{}, Add{});
  if (threadIdx.x == 0) step.finish(group, sum);
}

template <class Step>
void sum_groups(const Step& step, int64_t count, Queue queue) {
  launch(sum_groups_kernel<Step>, {count, kGroupThreads}, queue, step);
}

}  // namespace torchext
