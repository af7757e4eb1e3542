#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.h"
#include "core/cuda.cuh"

namespace torchext {

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());
  std::string message = std::string("CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall torchext with this GPU's compute capability in TORCH_CUDA_ARCH_LIST.";
  }
  throw std::runtime_error(message);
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
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  return devices.at(device);
}

bool use_hopper_paths() {
  const char* portable = std::getenv("TORCHEXT_PORTABLE");
  return current_device().capability >= 90 && (portable == nullptr || std::string_view(portable) != "1");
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

void backend::copy_to_host(void* host, const void* data, size_t count, Queue queue) {
  if (count > 0) check_cuda(cudaMemcpyAsync(host, data, count, cudaMemcpyDeviceToHost, stream_of(queue)));
  check_cuda(cudaStreamSynchronize(stream_of(queue)));
}

}  // namespace torchext
