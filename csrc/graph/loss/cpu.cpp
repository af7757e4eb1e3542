#include "graph/loss/loss.h"
#include "parallel/steps_cpu.h"

namespace torchext {

template void for_each(const graph::SettleItems&, int64_t, Queue);
template void for_each(const graph::ScaleSignal&, int64_t, Queue);

}  // namespace torchext
