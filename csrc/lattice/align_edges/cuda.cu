#include "lattice/align_edges/align_edges.h"
#include "parallel/steps.cuh"

namespace torchext {

template void for_each(const lattice::ReadOptions&, int64_t, Queue);
template void for_each(const lattice::AlignUnits&, int64_t, Queue);
template void for_each(const lattice::LinkPicks&, int64_t, Queue);

}  // namespace torchext
