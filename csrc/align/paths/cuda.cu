#include "align/paths/counts.h"
#include "align/paths/paths.h"
#include "align/wavefront.cuh"
#include "parallel/steps.cuh"

namespace torchext::align {

void count_errors(const PairParams& params, const Context& context) {
  run_wavefront<CountStrip>(params, context);
}

void find_paths(Task task, const PathParams& params, const Context& context) {
  if (task == Task::kLocate) {
    run_wavefront<PathStrip<Task::kLocate>>(params, context);
  } else if (task == Task::kSplit) {
    run_wavefront<PathStrip<Task::kSplit>>(params, context);
  } else {
    run_wavefront<PathStrip<Task::kTrace>>(params, context);
    for_each(Walk{params}, params.count(), context.queue);
  }
}

}  // namespace torchext::align
