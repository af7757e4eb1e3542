#include "lattice/best_path/best_path.h"
#include "parallel/steps.cuh"

namespace torchext {

template void for_each(const lattice::TracePaths&, int64_t, Queue);
template void for_each(const lattice::WritePathPdfs&, int64_t, Queue);

}  // namespace torchext
