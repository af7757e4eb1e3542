// On the GPU a worker is a block, and one launch serves all frames of all items.
#include "decode/search/search.h"
#include "parallel/team.cuh"

namespace torchext::decode {
namespace {

constexpr int kThreads = 640;

class Block {
 public:
  static constexpr int32_t kSize = kThreads;

  // Two, used in turn, so that a reduction needs only one barrier.
  using Storage = uint64_t[2][kWarpSize];

  __device__ explicit Block(Storage& storage) : storage_(storage) {}

  __device__ static int32_t member() { return static_cast<int32_t>(threadIdx.x); }
  __device__ static int32_t warp() { return static_cast<int32_t>(threadIdx.x / kWarpSize); }

  __device__ static void sync() { __syncthreads(); }
  __device__ static bool any(bool value) { return __syncthreads_or(value ? 1 : 0) != 0; }

  __device__ __forceinline__ double largest(double value) {
    const uint64_t key = largest_of_warp(exchange_warps(largest_of_warp(sort_key(value)), 0));
    return __builtin_bit_cast(double, (key >> 63U) != 0 ? key ^ (uint64_t{1} << 63U) : ~key);
  }

  __device__ __forceinline__ Scanned scan(int32_t count) {
    auto through = static_cast<uint32_t>(count);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    const auto of_warp = static_cast<uint32_t>(exchange_warps(through, kWarpSize - 1));
    const uint32_t before = sum_of_warp(lane_index() < warp() ? of_warp : 0);
    return {static_cast<int32_t>(before + through - count), static_cast<int32_t>(sum_of_warp(of_warp))};
  }

  __device__ static int32_t add(int32_t* word, int32_t count) { return atomicAdd(word, count); }
  __device__ static int32_t swap_if(int32_t* word, int32_t expected, int32_t value) {
    return atomicCAS(word, expected, value);
  }
  __device__ static double lower(double* word, double value) { return atomic_min(word, value); }
  __device__ static double peek(double* word) {
    return __builtin_bit_cast(double, atomic_cas(reinterpret_cast<uint64_t*>(word), 0, 0));
  }

 private:
  // Lane w gets the value of one lane of warp w, or 0 if there is no such warp.
  __device__ __forceinline__ uint64_t exchange_warps(uint64_t value, int giver) {
    turn_ ^= 1;
    if (lane_index() == giver) storage_[turn_][warp()] = value;
    __syncthreads();
    return lane_index() < kSize / kWarpSize ? storage_[turn_][lane_index()] : 0;
  }

  __device__ __forceinline__ static uint32_t sum_of_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(kAllLanes, value);
#else
    return across_lanes(value, Add{});
#endif
  }

  __device__ __forceinline__ static uint64_t largest_of_warp(uint64_t value) {
#if __CUDA_ARCH__ >= 800
    const auto own = static_cast<uint32_t>(value >> 32U);
    const uint32_t high = __reduce_max_sync(kAllLanes, own);
    return (uint64_t{high} << 32U) |
           __reduce_max_sync(kAllLanes, own == high ? static_cast<uint32_t>(value) : 0);
#else
    return across_lanes(value, [](uint64_t a, uint64_t b) { return larger(a, b); });
#endif
  }

  Storage& storage_;
  int turn_ = 0;
};

// The lengths of the buffers' beginnings in shared memory.
struct Near {
  int32_t groups, slots, candidates, active, later, row;

  size_t bytes() const {
    return (groups * sizeof(Group)) + (slots * sizeof(Quad<int32_t>)) + (candidates * sizeof(Candidate)) +
           ((active + later) * sizeof(Token)) + (row * sizeof(double));
  }
};

Near near_sizes(int64_t available, int64_t pdfs) {
  constexpr int64_t kMostSlots = 6144;
  // The lists take 20 KB a unit, and must leave room for the table.
  constexpr int64_t kRoomForUnit = 27 << 10;
  const auto units = static_cast<int32_t>(smaller<int64_t>(available / kRoomForUnit, 3));
  Near near{.groups = 512 * units,
            .slots = 0,
            .candidates = 320 * units,
            .active = 192 * units,
            .later = 64,
            .row = 0};
  const auto spare = [&] { return available - static_cast<int64_t>(near.bytes()); };
  if (pdfs * int64_t{sizeof(double)} <= spare() / 3) near.row = static_cast<int32_t>(pdfs);
  near.slots = static_cast<int32_t>(smaller(spare() / int64_t{sizeof(Quad<int32_t>)}, kMostSlots));
  return near;
}

struct Fixed {
  Common common;
  Block::Storage storage;
};

__global__ void __launch_bounds__(kThreads, 1) search_items(const __grid_constant__ Job job, Near sizes) {
  __shared__ Uninitialized<Fixed> fixed;
  extern __shared__ Group memory[];
  auto* free = reinterpret_cast<char*>(memory);
  const auto take = [&]<class T>(Array<T>& buffer, int32_t size) {
    buffer = {reinterpret_cast<T*>(free), size};
    free += size * sizeof(T);
  };
  Buffers near;
  take(near.groups, sizes.groups);
  take(near.slots, sizes.slots);
  take(near.candidates, sizes.candidates);
  take(near.active, sizes.active);
  take(near.later, sizes.later);
  take(near.row, sizes.row);
  // Hopper would read this address from a slow special register again at most uses. A reduction pins it.
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(&fixed));
#if __CUDA_ARCH__ >= 900
  address = __reduce_max_sync(kAllLanes, address);
#endif
  auto& own = *static_cast<Fixed*>(__cvta_shared_to_generic(address));
  Search<Block>(Block(own.storage), own.common, job).work(static_cast<int32_t>(blockIdx.x), near);
}

}  // namespace

int64_t most_workers() { return current_device().multiprocessors; }

void run(const Job& job, Queue queue) {
  const Near near = near_sizes(limits_of(search_items).shared_bytes, job.acoustics.scores.sizes[2]);
  launch(search_items, {job.workers.size, kThreads, near.bytes()}, queue, job, near);
}

}  // namespace torchext::decode
