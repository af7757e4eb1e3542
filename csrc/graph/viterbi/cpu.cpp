// A thread takes one direction of one lane, through all frames.
#include "graph/viterbi/viterbi.h"
#include "parallel/threads.h"

namespace torchext::graph::viterbi {
namespace {

template <bool kWithArcs>
void write_row(const Rows& rows, const RowStep& row) {
  const Task* tasks = rows.task_list + (int64_t{row.direction} * rows.tasks);
  const Arc* arcs = rows.arc_list + (int64_t{row.direction} * rows.arcs);
  for (int32_t first = 0; !row.is_idle && first < rows.tasks; first += tasks[first].count) {
    if (tasks[first].state < 0) continue;
    Best best;
    for (const Task& task : std::span(tasks + first, tasks[first].count))
      row.offer<1>(arcs + task.arcs.begin, task.arcs, best);
    row.write<kWithArcs>(tasks[first].state, best);
  }
}

}  // namespace

void sweep_rows(const Rows& rows, Queue /*queue*/) {
  const auto write = rows.directions == 1 ? write_row<true> : write_row<false>;
  parallel_tasks(int64_t{rows.directions} * rows.slices, [&](int64_t task) {
    for (int32_t step = 0; step <= rows.frames; ++step)
      write(rows,
            {rows, static_cast<int>(task / rows.slices), step, static_cast<int32_t>(task % rows.slices)});
  });
}

}  // namespace torchext::graph::viterbi
