#include "math/loss_reduction.h"
#include "parallel/steps.cuh"

namespace torchext {

template void sum_groups(const ReduceLosses&, int64_t, Queue);

}  // namespace torchext
