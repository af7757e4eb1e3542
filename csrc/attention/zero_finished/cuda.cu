#include <bit>

#include "attention/zero_finished/zero_finished.h"
#include "parallel/lanes.cuh"

namespace torchext::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kColumnsEach = 4;

// 2^shift neighbouring threads share a row.
template <class T>
__global__ void __launch_bounds__(kThreads)
    zero_finished_kernel(const __grid_constant__ ZeroFinished op, int shift) {
  const int64_t thread = (int64_t{blockIdx.x} * kThreads) + threadIdx.x;
  const int64_t sentence = thread >> shift;
  if (sentence < op.state.sizes[0]) op.copy<T>(sentence, thread - (sentence << shift), int64_t{1} << shift);
}

}  // namespace

void zero_finished(const ZeroFinished& op, Queue queue) {
  const auto shift =
      static_cast<int>(std::bit_width(static_cast<uint64_t>(op.state.sizes[1] / kColumnsEach / 2)));
  const Grid grid{all_blocks(divide_up(op.state.sizes[0] << shift, kThreads)), kThreads};
  dispatch_floating(op.state.dtype,
                    [&]<class T>() { launch(zero_finished_kernel<T>, grid, queue, op, shift); });
}

}  // namespace torchext::attention
