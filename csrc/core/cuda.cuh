// Launch helpers and warp-level exchange.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "core/portable.h"

namespace torchext {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;
constexpr int64_t kMostBlocks = std::numeric_limits<int32_t>::max();

void check_cuda(cudaError_t status);

struct DeviceInfo {
  int multiprocessors = 0;
  int capability = 0;         // 90 for Hopper
  int most_shared_bytes = 0;  // for one block
};

const DeviceInfo& current_device();

// Whether Hopper-only code may run. TORCHEXT_PORTABLE=1 turns it off, so that tests reach both paths.
bool use_hopper_paths();

inline cudaStream_t stream_of(Queue queue) { return static_cast<cudaStream_t>(queue.stream); }

struct Grid {
  int64_t blocks = 0;  // cut to kMostBlocks: a kernel that may need more loops over its work
  int threads = 0;
  size_t shared_bytes = 0;
};

// Launches nothing for an empty grid, and throws if the launch fails.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Queue queue, const Arguments&... arguments) {
  if (grid.blocks <= 0) return;
  constexpr size_t kDefaultSharedBytes = size_t{40} * 1024;  // of 48 KB, which static arrays share
  if (grid.shared_bytes > kDefaultSharedBytes) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(grid.shared_bytes)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(smaller(grid.blocks, kMostBlocks)));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream_of(queue);
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The value held by lane (own lane ^ distance), for any type made of 32-bit words. All lanes must call it.
template <class T>
__device__ __forceinline__ T exchange(const T& value, int distance) {
  static_assert(sizeof(T) % sizeof(uint32_t) == 0);
  uint32_t words[sizeof(T) / sizeof(uint32_t)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, distance);
  T result;
  memcpy(&result, words, sizeof(T));
  return result;
}

}  // namespace torchext
