// Checks the arguments that the graph operators share.
#pragma once

#include "graph/frames.h"
#include "structures/graph/tensors.h"

namespace torchext::graph {

Frames view_frames(const Call& call, const Tensor& scores, const Tensor& lengths,
                   const OptionalTensor& log_prior, double acoustic_scale);

// One graph, or one for each item of the frames.
GivenGraphs graphs_for(const Call& call, const Frames& frames, const TensorList& graphs, const char* name);

// Raises what the kernels reported, if anything.
void raise_fault(const Frames& frames, const std::optional<Fault>& fault);

}  // namespace torchext::graph
