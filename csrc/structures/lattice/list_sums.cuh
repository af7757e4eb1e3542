// Sums over a lattice's links on the GPU. Most of their lists have a few entries, and some have thousands.
#pragma once

#include "parallel/pass.h"

namespace torchext::lattice {

// The sum of load(entry) over the calling thread's range. A whole block calls it, and its first `lists`
// threads have ranges, whose ends do not decrease. load(-1) must be harmless.
//
// The block fetches the entries together, a stretch at a time. Where a list is long, it also adds up each
// group of them, so that the list's thread has a sixteenth as much to do.
template <class Load>
TORCHEXT_DEVICE auto sum_skewed_lists(const Range& own, int lists, const Load& load) {
  using Value = decltype(load(0));
  constexpr int kLoads = 64 / sizeof(Value);
  constexpr int kStretch = kLoads * kStepThreads;
  constexpr uint32_t kGroup = 16;
  constexpr int kLongList = 4 * kGroup;
  // A group's sum follows it, which also keeps lists of that common length out of each other's banks.
  __shared__ Uninitialized<Value[kStretch / kGroup * (kGroup + 1)]> storage;
  __shared__ int32_t limits[2];
  Value* values = storage.get();

  const auto thread = static_cast<int>(threadIdx.x);
  if (thread == 0) limits[0] = own.begin;
  if (thread == lists - 1) limits[1] = own.end;
  const bool grouped = __syncthreads_or(own.size() >= kLongList) != 0;
  const int32_t end = limits[1];
  int32_t base = limits[0];

  Value sum{};
  while (base < end) {
    const int filled = smaller(end - base, kStretch);
    const auto fetch = [&]<int kCount>() {
      Value loaded[kCount];
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const int i = thread + (k * kStepThreads);
        loaded[k] = load(i < filled ? base + i : -1);
      }
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const int i = thread + (k * kStepThreads);
        if (i < filled) values[i + (i / kGroup)] = loaded[k];
      }
    };
    if (filled <= kStretch / 2) {
      fetch.template operator()<kLoads / 2>();
    } else {
      fetch.template operator()<kLoads>();
    }
    __syncthreads();
    uint32_t next = larger(own.begin - base, 0);
    const uint32_t stop = clamped(own.end - base, 0, filled);
    const auto add_up_to = [&](uint32_t last) {
#pragma unroll 4
      for (; next < last; ++next) sum = sum + values[next + (next / kGroup)];
    };
    if (grouped) {
      if (thread < filled / static_cast<int>(kGroup)) {
        Value* group = values + (thread * (kGroup + 1));
        Value total{};
#pragma unroll 4
        for (uint32_t i = 0; i < kGroup; ++i) total = total + group[i];
        group[kGroup] = total;
      }
      __syncthreads();
      add_up_to(smaller((next + kGroup - 1) / kGroup * kGroup, stop));
#pragma unroll 4
      for (; next + kGroup <= stop; next += kGroup) sum = sum + values[next + (next / kGroup) + kGroup];
    }
    add_up_to(stop);
    base += filled;
    if (base < end) __syncthreads();
  }
  __syncthreads();  // the next call has the same shared memory
  return sum;
}

}  // namespace torchext::lattice
