// What the GPU offers, how kernels are launched, and exchange between the lanes of a warp.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "core/portable.h"

namespace torchext {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;
constexpr int64_t kMostBlocks = std::numeric_limits<int32_t>::max();

// For __launch_bounds__: so many blocks, or as many as this GPU's multiprocessors have threads for.
constexpr int resident_at_most(int blocks, int threads) {
#if __CUDA_ARCH__ == 750
  return smaller(blocks, 1024 / threads);
#elif __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ / 100 == 10
  return smaller(blocks, 2048 / threads);
#else
  return smaller(blocks, 1536 / threads);
#endif
}

void check_cuda(cudaError_t status);

struct DeviceInfo {
  int multiprocessors = 0;
  int capability = 0;         // 90 for Hopper
  int most_shared_bytes = 0;  // for one block, static arrays included
};

const DeviceInfo& current_device();

// Whether Hopper-only code may run. TORCHEXT_PORTABLE=1 turns it off, so that tests reach both paths.
bool use_hopper_paths();

inline cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

// What a kernel may ask of the current device.
struct KernelLimits {
  int shared_bytes = 0;    // besides its static arrays
  int cluster_blocks = 1;  // however large the blocks; 1 for a device or a build without clusters
};

// The first call for a kernel and a device raises its limit on shared memory to the device's. Nothing lowers
// it.
KernelLimits limits_of(const void* kernel);

template <class... Parameters>
KernelLimits limits_of(void (*kernel)(Parameters...)) {
  return limits_of(reinterpret_cast<const void*>(kernel));
}

struct Grid {
  int64_t blocks = 0;  // cut to kMostBlocks: a kernel that may need more loops over its work
  int threads = 0;     // blockDim.x
  size_t shared_bytes = 0;
  int teams = 1;    // blockDim.y
  int cluster = 1;  // blocks
};

// For kernels that do not loop over their work: raises beyond kMostBlocks.
int64_t all_blocks(int64_t blocks);

void launch_kernel(const void* kernel, const Grid& grid, Queue queue, const void** arguments);

// Launches nothing for an empty grid, and throws if the launch fails.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, Queue queue,
            const std::type_identity_t<Parameters>&... arguments) {
  const void* addresses[] = {&arguments...};  // NOLINT(bugprone-multi-level-implicit-pointer-conversion)
  launch_kernel(reinterpret_cast<const void*>(kernel), grid, queue, addresses);
}

// In blocks whose rows are whole warps.
TORCHEXT_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// Applies a shuffle to each 32-bit word of a value. All lanes must call it, and the two below.
template <class T, class Shuffle>
TORCHEXT_DEVICE T shuffled(const T& value, const Shuffle& shuffle) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0);
  uint32_t words[sizeof(T) / sizeof(uint32_t)];  // NOLINT(bugprone-sizeof-expression)
  memcpy(words, static_cast<const void*>(&value), sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = shuffle(word);
  T result;
  memcpy(static_cast<void*>(&result), words, sizeof(T));
  return result;
}

// The value held by lane (own lane ^ distance).
template <class T>
TORCHEXT_DEVICE T exchange(const T& value, int distance) {
  return shuffled(value, [&](uint32_t word) { return __shfl_xor_sync(kAllLanes, word, distance); });
}

template <class T>
TORCHEXT_DEVICE T broadcast(const T& value, int lane) {
  return shuffled(value, [&](uint32_t word) { return __shfl_sync(kAllLanes, word, lane); });
}

// For a __shared__ variable of a type that has a constructor.
template <class T>
struct Uninitialized {
  alignas(T) unsigned char bytes[sizeof(T)];

  TORCHEXT_DEVICE T& get() { return *reinterpret_cast<T*>(bytes); }
};

}  // namespace torchext
