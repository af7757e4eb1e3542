// On the GPU a worker is a block, and one launch serves all frames of all items.
#include <cstdlib>

#include "decode/search/search.h"
#include "parallel/team.cuh"

namespace torchext::decode {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kNearPdfs = 256;

int tuned(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text == nullptr ? fallback : std::atoi(text);
}

class Block {
 public:
  static constexpr bool kAlone = false;
  static constexpr int32_t kMostMembers = kMostThreads;
  // Enough for nine frames in ten of real speech, within Turing's 64 KB.
  static constexpr int32_t kCandidates = 768;
  static constexpr int32_t kTokens = 512;

  // Two, used in turn, so that a reduction needs only one barrier.
  using Storage = uint64_t[2][kWarpSize];

  __device__ explicit Block(Storage& storage) : storage_(storage) {}

  __device__ static int32_t member() { return static_cast<int32_t>(threadIdx.x); }
  __device__ static int32_t size() { return static_cast<int32_t>(blockDim.x); }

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
    return lane_index() < size() / kWarpSize ? storage_[turn_][lane_index()] : 0;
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
    return (uint64_t{high} << 32U) | __reduce_max_sync(kAllLanes, own == high ? static_cast<uint32_t>(value) : 0);
#else
    return across_lanes(value, [](uint64_t a, uint64_t b) { return larger(a, b); });
#endif
  }

  Storage& storage_;
  int turn_ = 0;
};

// The table's slots follow it, as many as there is room for.
struct Shared {
  Common<Block> common;
  Block::Storage storage;
  double row[kNearPdfs];
};

__global__ void __launch_bounds__(kMostThreads, 1) search_items(const __grid_constant__ Job job, int32_t slots) {
  extern __shared__ double memory[];
  auto* shared = reinterpret_cast<Shared*>(memory);
  Search<Block>(Block(shared->storage), shared->common, job)
      .work(static_cast<int32_t>(blockIdx.x), {shared->row, kNearPdfs}, {reinterpret_cast<int32_t*>(shared + 1), slots});
}

}  // namespace

int64_t most_workers() { return current_device().multiprocessors * tuned("DECODE_BLOCKS", 1); }

void run(const Job& job, Queue queue) {
  const auto room = static_cast<int32_t>((limits_of(search_items).shared_bytes - sizeof(Shared)) / sizeof(int32_t));
  const int32_t slots = smaller(room, tuned("DECODE_SLOTS", 8192));
  launch(search_items, {job.workers.size, tuned("DECODE_THREADS", kMostThreads), sizeof(Shared) + (slots * sizeof(int32_t))}, queue,
         job, slots);
}

}  // namespace torchext::decode
