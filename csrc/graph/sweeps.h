// Chooses among the sweeps, and gives them their memory: sweep/ can do everything, and resident/, rescaled/
// and viterbi/ are faster over one large graph that the batch shares.
#pragma once

#include "graph/trellis.h"
#include "structures/graph/tensors.h"

namespace torchext::graph {

// The items' totals, which belong to the call. They have costs if the frames do. The signal is added if its
// rows are given.
Array<Weight> sum_paths(Call& call, const Frames& frames, const GivenGraphs& graphs, double leak,
                        const Signal& signal);

enum class Wanted : int8_t { kBestArcs, kScoresBothWays };

// A tropical trellis, which belongs to the call.
Trellis best_paths(Call& call, const Frames& frames, const GivenGraphs& graphs, Wanted wanted);

}  // namespace torchext::graph
