// Works out the Plan of one large graph.
#pragma once

#include <vector>

#include "core/workspace.h"
#include "structures/graph/layout.h"

namespace torchext::graph {

// The plan's three arrays, one after another. The graph has at least one arc.
std::vector<int32_t> plan_of(Workspace& work, const Tables<int32_t, double>& graph);

}  // namespace torchext::graph
