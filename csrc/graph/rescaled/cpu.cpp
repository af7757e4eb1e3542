// A thread takes one direction of one lane, through all frames.
#include "graph/rescaled/rows.h"
#include "parallel/threads.h"

namespace torchext::graph::rescaled {
namespace {

struct Summary {
  Quad<Code> peak{};
  Sums sum{};

  void raise(int k, Code code) { peak.of[k] = larger(peak.of[k], code); }
  void add(int k, const Weight& weight) { sum.of[k] = sum.of[k] + weight; }
};

template <Mode kMode>
void write_row(const Rows& rows, int direction, int32_t step, int32_t lane) {
  RowStep<kMode> row(rows, direction, step, lane);
  if (row.is_idle) return;
  row.begin();
  const Task* tasks = rows.task_list + (int64_t{direction} * rows.tasks);
  Summary summary;
  for (int32_t first = 0; first < rows.tasks; first += tasks[first].count) {
    if (tasks[first].state < 0) continue;
    Sums sums{};
    for (int32_t i = 0; i < tasks[first].count; ++i) {
      const Range arcs = tasks[first + i].arcs;
      const int64_t place = (int64_t{direction} * rows.arcs) + arcs.begin;
      row.template add<1>(rows.arc_list + place, kMode == Mode::kLeaky ? rows.arc_leaks + place : nullptr,
                          arcs.size(), sums);
    }
    row.write(tasks[first].state, sums, rows.has_sums(step), summary);
  }
  for (int k = 0; k < kQuad; ++k) {
    const int64_t place = rows.at(direction, rows.frame_of(direction, step), (lane * kQuad) + k);
    rows.peaks[place] = summary.peak.of[k];
    rows.sums[place] = summary.sum.of[k];
  }
}

}  // namespace

void sweep_rows(Workspace& /*work*/, const Rows& rows) {
  dispatch_mode(rows.mode, [&]<Mode kMode>() {
    parallel_tasks(2 * int64_t{rows.slices}, [&](int64_t task) {
      for (int32_t step = 0; step <= rows.frames; ++step)
        write_row<kMode>(rows, static_cast<int>(task % 2), step, static_cast<int32_t>(task / 2));
    });
  });
}

}  // namespace torchext::graph::rescaled
