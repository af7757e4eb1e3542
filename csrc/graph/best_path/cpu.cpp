#include "graph/best_path/best_path.h"
#include "parallel/steps_cpu.h"

namespace torchext {

template void for_each(const graph::TracePaths&, int64_t, Queue);

}  // namespace torchext
