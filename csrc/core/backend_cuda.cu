#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.h"
#include "core/cuda.cuh"
#include "core/errors.h"

namespace torchext {
namespace {

// What to do about an error that comes from the installation, not from the call.
std::string advice_on(cudaError_t status) {
  const std::string toolkit =
      "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
  const std::string rebuild =
      "reinstall torchext with this GPU's compute capability in TORCH_CUDA_ARCH_LIST.";
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return "This build has no code for this GPU: " + rebuild;
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorInvalidPtx:
      return "This build has no machine code for this GPU, and the driver cannot compile the PTX of " +
             toolkit + ": update the driver, or " + rebuild;
    case cudaErrorJitCompilerNotFound:
    case cudaErrorJitCompilationDisabled:
      return "This build has no machine code for this GPU, and the driver's PTX compiler is missing or "
             "turned off: " +
             rebuild;
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
      return "torchext was built with " + toolkit +
             ": update the driver, or reinstall torchext with the nvcc of PyTorch's CUDA version.";
    default:
      return "";
  }
}

int device_number() {
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  return device;
}

KernelLimits find_limits(const void* kernel) {
  constexpr int kPortableCluster = 8;
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  KernelLimits limits{current_device().most_shared_bytes - static_cast<int>(attributes.sharedSizeBytes)};
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limits.shared_bytes));

  int clusters = 0;
  check_cuda(cudaDeviceGetAttribute(&clusters, cudaDevAttrClusterLaunch, device_number()));
  if (clusters == 0 || attributes.ptxVersion < 90) return limits;  // older PTX has no code for clusters
  const cudaLaunchConfig_t largest{.gridDim = dim3(kPortableCluster),
                                   .blockDim = dim3(attributes.maxThreadsPerBlock),
                                   .dynamicSmemBytes = static_cast<size_t>(limits.shared_bytes),
                                   .stream = nullptr,
                                   .attrs = nullptr,
                                   .numAttrs = 0};
  int blocks = 0;
  if (cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &largest) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return limits;
  }
  limits.cluster_blocks = clamped(blocks, 1, kPortableCluster);
  return limits;
}

}  // namespace

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  const std::string advice = advice_on(status);
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) +
                           (advice.empty() ? "" : ". " + advice));
}

const DeviceInfo& current_device() {
  static const std::vector<DeviceInfo> devices = [] {
    int count = 0;
    check_cuda(cudaGetDeviceCount(&count));
    std::vector<DeviceInfo> found;
    for (int device = 0; device < count; ++device) {
      const auto attribute = [&](cudaDeviceAttr name) {
        int value = 0;
        check_cuda(cudaDeviceGetAttribute(&value, name, device));
        return value;
      };
      found.push_back(
          {attribute(cudaDevAttrMultiProcessorCount),
           (10 * attribute(cudaDevAttrComputeCapabilityMajor)) + attribute(cudaDevAttrComputeCapabilityMinor),
           attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
    }
    return found;
  }();
  return devices.at(device_number());
}

bool use_hopper_paths() {
  const char* portable = std::getenv("TORCHEXT_PORTABLE");
  return current_device().capability >= 90 && (portable == nullptr || std::string_view(portable) != "1");
}

KernelLimits limits_of(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, KernelLimits> known;
  const std::pair key(kernel, device_number());
  const std::scoped_lock lock(mutex);
  if (!known.contains(key)) known.emplace(key, find_limits(kernel));
  return known.at(key);
}

int64_t all_blocks(int64_t blocks) {
  require(blocks <= kMostBlocks, "the batch is too large: it needs ", blocks,
          " thread blocks, and the limit is 2^31 - 1");
  return blocks;
}

void launch_kernel(const void* kernel, const Grid& grid, Queue queue, const void** arguments) {
  if (grid.blocks <= 0) return;
  if (grid.shared_bytes > 0) limits_of(kernel);
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(smaller(grid.blocks, kMostBlocks))),
                                  .blockDim = dim3(grid.threads, grid.teams),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream_of(queue),
                                  .attrs = &cluster,
                                  .numAttrs = grid.cluster > 1 ? 1U : 0U};
  check_cuda(cudaLaunchKernelExC(&config, kernel, const_cast<void**>(arguments)));
}

bool backend::is_cuda() { return true; }

Queue backend::current_queue(int32_t device) {
  Queue queue;
  if (aoti_torch_get_current_cuda_stream(device, &queue.stream) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("PyTorch has no current CUDA stream");
  }
  return queue;
}

void backend::fill_bytes(void* data, int byte, size_t count, Queue queue) {
  if (count > 0) check_cuda(cudaMemsetAsync(data, byte, count, stream_of(queue)));
}

void backend::copy_bytes(void* to, const void* from, size_t count, Queue queue) {
  if (count > 0) check_cuda(cudaMemcpyAsync(to, from, count, cudaMemcpyDefault, stream_of(queue)));
}

void backend::copy_to_host(void* host, const void* data, size_t count, Queue queue) {
  if (count > 0) check_cuda(cudaMemcpyAsync(host, data, count, cudaMemcpyDeviceToHost, stream_of(queue)));
  check_cuda(cudaStreamSynchronize(stream_of(queue)));
}

}  // namespace torchext
