#include "math/loss_reduction.h"
#include "parallel/steps_cpu.h"

namespace torchext {

template void sum_groups(const ReduceLosses&, int64_t, Queue);

}  // namespace torchext
