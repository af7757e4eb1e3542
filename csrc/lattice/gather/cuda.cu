#include "lattice/gather/gather.h"
#include "parallel/steps.cuh"

namespace torchext {

template void for_each(const lattice::ReadCells&, int64_t, Queue);
template void sum_lists(const lattice::SumPieces&, int64_t, Queue);
template void sum_lists(const lattice::SumEdges&, int64_t, Queue);
template void sum_lists(const lattice::MakeArcs&, int64_t, Queue);

}  // namespace torchext
