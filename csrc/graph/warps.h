// Steps of a pass that the lanes of a warp share. On the CPU a warp has one lane.
#pragma once

#include "parallel/pass.h"

namespace torchext::graph {

constexpr int kWarpLanes = kOnGpu ? 32 : 1;

// step(index, lane) for each index below count, which is below 2^31. `cost` is as for for_each.
template <class Step>
void for_each_warp(const Step& step, int64_t count, Queue queue, int64_t cost) {
  const auto by_lane = TORCHEXT_LAMBDA(int64_t index) {
    step(static_cast<int32_t>(index / kWarpLanes), static_cast<int>(index % kWarpLanes));
  };
  for_each(by_lane, count * kWarpLanes, queue, cost);
}

// All lanes must call it, and all get the result.
template <class Value, class Combine>
TORCHEXT_DEVICE Value across_warp(const Value& value, [[maybe_unused]] const Combine& combine) {
#ifdef __CUDACC__
  return across_lanes(value, combine);
#else
  return value;
#endif
}

}  // namespace torchext::graph
