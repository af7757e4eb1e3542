#include "align/paths/counts.h"
#include "align/paths/paths.h"
#include "align/wavefront.cuh"
#include "parallel/steps.cuh"

namespace torchext::align {

void count_errors(const PairParams& params, Workspace& work) { run_wavefront<CountStrip>(params, work); }

void find_paths(Task task, const PathParams& params, Workspace& work) {
  if (task == Task::kLocate) {
    run_wavefront<PathStrip<Task::kLocate>>(params, work);
  } else if (task == Task::kSplit) {
    run_wavefront<PathStrip<Task::kSplit>>(params, work);
  } else {
    run_wavefront<PathStrip<Task::kTrace>>(params, work);
    for_each(Walk{params}, params.count(), work.queue());
  }
}

}  // namespace torchext::align
