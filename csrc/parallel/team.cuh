// Reductions among the lanes of a warp, and among the threads of a block or a cluster.
#pragma once

#include "core/cuda.cuh"

namespace torchext {

struct Add {
  template <class Value>
  TORCHEXT_HD Value operator()(const Value& a, const Value& b) const {
    return a + b;
  }
};

// Skips NaN.
struct Largest {
  template <class Real>
  TORCHEXT_DEVICE Real operator()(Real a, Real b) const {
    return fmax(a, b);
  }
};

// Which lanes meet first. That sets a sum's rounding, so a kernel that changes it changes its last bits.
enum class Meeting : int8_t { kFarthestFirst, kNearestFirst };

// Combines the values of each aligned run of `lanes` lanes, a power of two. If `combine` commutes, all of
// them get the same bits. The whole warp must call it, with one number of lanes.
template <Meeting kOrder = Meeting::kFarthestFirst, class Value, class Combine>
TORCHEXT_DEVICE Value across_lanes(Value value, const Combine& combine, int lanes = kWarpSize) {
  if constexpr (kOrder == Meeting::kNearestFirst) {
    for (int distance = 1; distance < smaller(lanes, kWarpSize); distance *= 2) {
      value = combine(value, exchange(value, distance));
    }
  } else {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      const Value combined = combine(value, exchange(value, distance));
      if (distance < lanes) value = combined;
    }
  }
  return value;
}

// The size of the smallest Team with at least this many threads.
inline int team_size(int64_t threads) {
  if (threads > kWarpSize) return static_cast<int>(divide_up(threads, kWarpSize) * kWarpSize);
  int size = 1;
  while (size < threads) size *= 2;
  return size;
}

// The threads with one threadIdx.y, in each of a cluster's `blocks`: so the whole of a plain block. They
// number a power of two up to a warp, or whole warps, and the block is whole warps. Every thread of the
// block, and of the cluster, must take part in every reduction. Values have at most kBytes bytes.
//
//   __shared__ Team::Storage storage;
//   Team team(storage);
//   const float sum = team.reduce(own, 0.0F, Add{});
template <size_t kBytes>
class TeamOf {
 public:
  // Two of everything, used in turn, so that a reduction needs only one barrier.
  struct alignas(16) Storage {
    unsigned char warps[2][kWarpSize * kBytes];
    unsigned char block[2][kBytes];
  };

  TORCHEXT_DEVICE explicit TeamOf(Storage& storage, int blocks = 1) : storage_(&storage), blocks_(blocks) {}

  TORCHEXT_DEVICE static int threads() { return static_cast<int>(blockDim.x); }
  TORCHEXT_DEVICE static int member() { return static_cast<int>(threadIdx.x); }
  // The team's number in its block, and in the grid.
  TORCHEXT_DEVICE static int number() { return static_cast<int>(threadIdx.y); }
  TORCHEXT_DEVICE static int64_t index() { return (int64_t{blockIdx.x} * blockDim.y) + threadIdx.y; }

  // Every member gets the result.
  template <Meeting kOrder = Meeting::kFarthestFirst, class Value, class Combine>
  TORCHEXT_DEVICE Value reduce(Value value, Value identity, const Combine& combine) {
    static_assert(sizeof(Value) <= kBytes);
    value = across_lanes<kOrder>(value, combine, threads());
    if (threads() <= kWarpSize) return value;
    turn_ ^= 1;
    const int lane = lane_index();
    const int warps = threads() / kWarpSize;
    Value* of_warps = reinterpret_cast<Value*>(storage_->warps[turn_]) + (number() * warps);
    if (lane == 0) of_warps[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    // Nearest first, the steps beyond the number of warps can be left out.
    const int span = kOrder == Meeting::kNearestFirst ? 1 << (32 - __clz(warps - 1)) : kWarpSize;
    const int warp = lane & (span - 1);
    value = across_lanes<kOrder>(warp < warps ? of_warps[warp] : identity, combine, span);
#if __CUDA_ARCH__ >= 900
    if (blocks_ > 1) {
      auto* of_block = reinterpret_cast<Value*>(storage_->block[turn_]);
      if (member() == 0) *of_block = value;
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
      value = lane < blocks_ ? *static_cast<Value*>(__cluster_map_shared_rank(of_block, lane)) : identity;
      value = across_lanes<kOrder>(value, combine);
    }
#endif
    return value;
  }

  // In a cluster, a block must not end while another may still read its shared memory.
  TORCHEXT_DEVICE void disband() const {
#if __CUDA_ARCH__ >= 900
    if (blocks_ > 1) {
      __cluster_barrier_arrive_relaxed();
      __cluster_barrier_wait();
    }
#endif
  }

 private:
  Storage* storage_;
  [[maybe_unused]] int blocks_;
  int turn_ = 0;
};

using Team = TeamOf<2 * sizeof(double)>;

}  // namespace torchext
