#include "parallel/pass.h"

#include <bit>

#include "graph/tiled/tiling.h"

namespace torchext::graph {

Tiling tile(Workspace& work, const Trellis& trellis, const Plan& plan, int lane_items) {
  const Graphs& graphs = trellis.graphs;
  const Frames& frames = trellis.frames;
  const int32_t items = trellis.totals.size;
  const auto wanted = static_cast<uint32_t>(smaller<int64_t>(divide_up(items, lane_items), kMostLanes));
  const auto lanes = static_cast<int32_t>(backend::is_cuda() ? std::bit_ceil(wanted) : 1);
  const int32_t slice_items = lanes * lane_items;
  const auto slices = static_cast<int32_t>(divide_up(items, slice_items));
  const int32_t tasks = plan.tasks.size / (2 * kTaskFields);
  const Tiling tiling{.frames = static_cast<int32_t>(frames.scores.sizes[1]),
                      .states = graphs.state_count(),
                      .arcs = graphs.arc_count(),
                      .segments = graphs.segment_pdf.size,
                      .tasks = tasks,
                      .slices = slices,
                      .lanes = lanes,
                      .items = slices * slice_items,
                      .task_list = work.allocate<Task>(2 * int64_t{tasks}),
                      .arc_list = work.allocate<Arc>(2 * int64_t{graphs.arc_count()}),
                      .lengths = work.allocate<int32_t>(int64_t{slices} * slice_items),
                      .longest = work.allocate<int32_t>(slices)};

  // One launch writes the entry with this index of every list.
  const auto write = TORCHEXT_LAMBDA(int32_t i) {
    const auto arc = [&](int32_t state, int32_t pdf, double score) {
      const int32_t segment = Lists{graphs.segment_pdf}.find(larger(pdf, 0) - 1);  // the pdfs ascend
      return Arc{tiling.state_index(state), static_cast<uint32_t>(segment) * lanes, score};
    };
    const auto length = [&](int32_t item) { return item < items ? larger(frames.length(item), 0) : 0; };
    if (i < tiling.arcs) {
      tiling.arc_list[i] = arc(graphs.leaving_target[i], graphs.leaving_pdf[i], graphs.leaving_score[i]);
      tiling.arc_list[tiling.arcs + i] =
          arc(graphs.entering_source[i], graphs.entering_pdf[i], graphs.entering_score[i]);
    }
    if (i < 2 * tasks) {
      const int32_t* fields = plan.tasks.data + (kTaskFields * int64_t{i});
      const int32_t begin = clamped(fields[0], 0, tiling.arcs);
      tiling.task_list[i] = {{begin, clamped(fields[1], begin, tiling.arcs)},
                             clamped(fields[2], -1, tiling.states - 1),
                             clamped(fields[3], 1, kTileTasks - (i % kTileTasks))};
    }
    if (i < tiling.items) tiling.lengths[i] = length(i);
    if (i < slices) {
      int32_t longest = 0;
      for (int32_t k = 0; k < slice_items; ++k) longest = larger(longest, length((i * slice_items) + k));
      tiling.longest[i] = longest;
    }
  };
  for_each(write, larger(tiling.arcs, larger(2 * tasks, tiling.items)), work.queue());
  return tiling;
}

}  // namespace torchext::graph
