#include <torch/csrc/stable/c/shim.h>

#include <exception>
#include <mutex>
#include <stdexcept>

#include "core/portable.h"
#include "parallel/threads.h"

namespace torchext {

int64_t thread_count() {
  uint32_t count = 1;
  return torch_get_num_threads(&count) == AOTI_TORCH_SUCCESS ? count : 1;
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  if (count <= grain) {
    body(0, count);
    return;
  }
  // An exception that crosses PyTorch's C interface loses its type and text, so it is carried around it.
  struct Job {
    const std::function<void(int64_t, int64_t)>* body;
    std::exception_ptr error;
    std::once_flag failed;
  } job{&body, nullptr, {}};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    auto& shared = *static_cast<Job*>(context);
    try {
      (*shared.body)(begin, end);
    } catch (...) {
      std::call_once(shared.failed, [&] { shared.error = std::current_exception(); });
    }
  };
  const auto status = torch_parallel_for(0, count, larger<int64_t>(grain, 1), run, &job);
  if (job.error) std::rethrow_exception(job.error);
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error("PyTorch's thread pool failed");
}

}  // namespace torchext
