#include "graph/ctc/ctc.h"
#include "parallel/steps_cpu.h"

namespace torchext {

template void for_each(const graph::WriteCtc&, int64_t, Queue);

}  // namespace torchext
