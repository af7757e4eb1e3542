#include "align/matrix.h"
#include "align/risk/risk.h"
#include "align/wavefront.cuh"
#include "parallel/steps.cuh"

namespace torchext {
namespace align {
namespace {

__global__ void clear_kernel(uint4* data, int64_t count, Gate gate) {
  if (gate.closed()) return;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t k = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; k < count; k += stride) data[k] = {};
}

}  // namespace

void clear(void* data, int64_t count, Gate gate, Queue queue) {
  launch(clear_kernel, {smaller(divide_up(count, kStepThreads), 2 * scheduler_count()), kStepThreads}, queue,
         static_cast<uint4*>(data), count, gate);
}

}  // namespace align

template void for_each(const align::RiskStep&, int64_t, Queue);
template void for_each(const align::Upload&, int64_t, Queue);
template void for_each(const align::Encode<uint8_t>&, int64_t, Queue);
template void for_each(const align::Encode<int32_t>&, int64_t, Queue);

}  // namespace torchext
