#include "graph/ctc/ctc.h"
#include "parallel/steps.cuh"

namespace torchext {

template void for_each(const graph::WriteCtc&, int64_t, Queue);

}  // namespace torchext
