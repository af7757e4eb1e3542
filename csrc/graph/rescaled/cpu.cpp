// A thread takes one direction of one quad, through all frames.
#include "graph/rescaled/rows.h"
#include "graph/rescaled/steps.h"
#include "parallel/steps_cpu.h"

namespace torchext::graph::rescaled {
namespace {

struct Summary {
  Quad<Code> peak{};
  Sums sum{};

  void raise(int k, Code code) { peak.of[k] = larger(peak.of[k], code); }
  void add(int k, const Weight& weight) { sum.of[k] = sum.of[k] + weight; }
};

template <Mode kMode>
void write_row(const Workspace& work, int direction, int32_t step, int32_t quad) {
  RowStep<kMode> row(work, direction, step, quad);
  if (row.is_idle()) return;
  row.begin();
  const Task* tasks = work.task_list + (int64_t{direction} * work.tasks);
  Summary summary;
  for (int32_t first = 0; first < work.tasks; first += tasks[first].count) {
    if (tasks[first].state < 0) continue;
    Sums sums{};
    for (int32_t i = 0; i < tasks[first].count; ++i) {
      const Range arcs = tasks[first + i].arcs;
      const int64_t place = (int64_t{direction} * work.arcs) + arcs.begin;
      row.template add<1>(work.arc_list + place, kMode == Mode::kLeaky ? work.arc_leaks + place : nullptr,
                          arcs.size(), sums);
    }
    row.write(tasks[first].state, sums, work.has_sums(step), summary);
  }
  for (int k = 0; k < kQuad; ++k) {
    const int64_t place = work.at(direction, work.frame_of(direction, step), (quad * kQuad) + k);
    work.peaks[place] = summary.peak.of[k];
    work.sums[place] = summary.sum.of[k];
  }
}

}  // namespace

int32_t quads_for(int64_t /*items*/) { return 1; }

int64_t partial_sum_count(const Workspace& /*work*/) { return 0; }

void sweep_rows(const Workspace& work, Weight* /*partial_sums*/, Queue /*queue*/) {
  dispatch_mode(work.mode, [&]<Mode kMode>() {
    parallel_tasks(2 * int64_t{work.slices}, [&](int64_t task) {
      for (int32_t step = 0; step <= work.frames; ++step)
        write_row<kMode>(work, static_cast<int>(task % 2), step, static_cast<int32_t>(task / 2));
    });
  });
}

}  // namespace torchext::graph::rescaled
