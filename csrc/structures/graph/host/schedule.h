// Works out the Schedule of one graph.
#pragma once

#include <vector>

#include "structures/graph/layout.h"
#include "structures/graph/schedule.h"

namespace torchext::graph {

struct NewSchedule {
  ScheduleSizes sizes;
  std::vector<int32_t> words;  // as Schedule::place lays them out
};

// Empty if the graph's classes have more than `most_arcs` arcs, or it does not suit in another way.
NewSchedule schedule_of(const Tables<int32_t, double>& graph, int64_t most_arcs);

}  // namespace torchext::graph
