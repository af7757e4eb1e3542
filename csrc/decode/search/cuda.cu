// On the GPU a worker is a block, and one launch serves all frames of all items.
#include <cstdlib>

#include "decode/search/search.h"
#include "parallel/team.cuh"

namespace torchext::decode {
namespace {

int tuned(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::atoi(text);
}

template <int kThreads>
class Block {
 public:
  static constexpr int32_t kSize = kThreads;

  // Two, used in turn, so that a reduction needs only one barrier.
  using Storage = uint64_t[2][kWarpSize];

  __device__ explicit Block(Storage& storage) : storage_(storage) {}

  __device__ static int32_t member() { return static_cast<int32_t>(threadIdx.x); }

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
    const uint32_t before = sum_of_warp(lane_index() < member() / kWarpSize ? of_warp : 0);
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
  __device__ __forceinline__ uint64_t exchange_warps(uint64_t value, int lane) {
    turn_ ^= 1;
    if (lane_index() == lane) storage_[turn_][member() / kWarpSize] = value;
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

// Dynamic shared memory holds some of these. One is enough for nine frames in ten of real speech, and fits in
// Turing's 64 KB.
struct Near {
  Group groups[1024];
  Candidate candidates[640];
  Token active[384];
  Token later[64];
  int32_t slots[2048];
  double row[256];
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads, 1) search_items(const __grid_constant__ Job job, int32_t copies) {
  __shared__ Uninitialized<Common> common;
  __shared__ typename Block<kThreads>::Storage storage;
  extern __shared__ Group memory[];
  auto* free = reinterpret_cast<char*>(memory);
  const auto take = [&]<class T>(Array<T>& buffer, size_t bytes) {
    buffer = {reinterpret_cast<T*>(free), static_cast<int32_t>(copies * bytes / sizeof(T))};
    free += copies * bytes;
  };
  Buffers near;
  take(near.groups, sizeof(Near::groups));
  take(near.candidates, sizeof(Near::candidates));
  take(near.active, sizeof(Near::active));
  take(near.later, sizeof(Near::later));
  take(near.slots, sizeof(Near::slots));
  take(near.row, sizeof(Near::row));
  Search<Block<kThreads>>(Block<kThreads>(storage), common.get(), job)
      .work(static_cast<int32_t>(blockIdx.x), near);
}

template <int kThreads>
void run_with(const Job& job, Queue queue) {
  const int32_t copies = clamped<int32_t>(limits_of(search_items<kThreads>).shared_bytes / sizeof(Near), 1,
                                          tuned("DECODE_COPIES", 2));
  launch(search_items<kThreads>, {job.workers.size, kThreads, copies * sizeof(Near)}, queue, job, copies);
}

}  // namespace

int64_t most_workers() { return current_device().multiprocessors; }

void run(const Job& job, Queue queue) {
  const int threads = tuned("DECODE_THREADS", 1024);
#ifndef ONE
  if (threads == 768) return run_with<768>(job, queue);
  if (threads == 512) return run_with<512>(job, queue);
#endif
  run_with<1024>(job, queue);
}

}  // namespace torchext::decode
