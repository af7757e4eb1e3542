#include "align/paths/counts.h"
#include "align/paths/paths.h"
#include "align/relay.h"

namespace torchext::align {

void count_errors(const PairParams& params, Workspace& /*work*/) { run_strips<CountStrip>(params, 2); }

void find_paths(Task task, const PathParams& params, Workspace& /*work*/) {
  constexpr double kCellCost = 6;
  if (task == Task::kLocate) {
    run_strips<PathStrip<Task::kLocate>>(params, kCellCost);
  } else if (task == Task::kSplit) {
    run_strips<PathStrip<Task::kSplit>>(params, kCellCost);
  } else {
    run_strips<PathStrip<Task::kTrace>>(params, kCellCost);
    parallel_tasks(params.count(), Walk{params});
  }
}

}  // namespace torchext::align
