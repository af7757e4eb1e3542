#include "graph/rescaled/passes.h"

#include <functional>

#include "graph/rescaled/prepare.h"
#include "graph/rescaled/results.h"
#include "parallel/steps.h"

namespace torchext::graph::rescaled {
namespace {

// Memory for many arrays, in one allocation.
class Arena {
 public:
  template <class T>
  void want(T*& array, int64_t count) {
    constexpr int64_t kLine = 128;
    placers_.emplace_back(
        [&array, offset = bytes_](char* base) { array = reinterpret_cast<T*>(base + offset); });
    bytes_ += divide_up(count * static_cast<int64_t>(sizeof(T)), kLine) * kLine;
  }

  // Takes the tensor's memory instead, if that is enough.
  template <class T>
  void want(T*& array, int64_t count, const Tensor& spare) {
    if (count * sizeof(T) > spare.numel() * sizeof(double)) {
      want(array, count);
    } else {
      array = static_cast<T*>(spare.data_ptr());
    }
  }

  Tensor allocate(const Call& call) const {
    const Tensor memory = call.empty({bytes_}, DType::kUInt8);
    for (const auto& place : placers_) place(static_cast<char*>(memory.data_ptr()));
    return memory;
  }

 private:
  int64_t bytes_ = 0;
  std::vector<std::function<void(char*)>> placers_;
};

Plan view_plan(const Array<const int32_t>& table, const Graphs& graphs, const char* name) {
  const int32_t lists = 2 * graphs.segment_pdf.size;
  const int32_t fields = table.size - lists - graphs.arc_count();
  require_intact(fields > 0 && fields % (2 * 4 * kTileTasks) == 0 && graphs.count() == 1 && lists > 0 &&
                     graphs.arc_count() > 0 && graphs.state_count() > 0,
                 name);
  return {{table.data, fields},
          {{table.data + fields, lists}, graphs.arc_count()},
          {table.data + fields + lists, graphs.arc_count()}};
}

}  // namespace

void finish_items(Call& call, Swept& swept, const TensorList& graphs, const char* name, double leak,
                  const Signal& signal) {
  Trellis& trellis = swept.trellis;
  const Frames& frames = trellis.frames;
  const int64_t items = frames.scores.sizes[0];
  // Beyond this, the launches' counts of blocks could overflow.
  constexpr int64_t kMostItems = int64_t{1} << 20;
  const auto table = call.array<const int32_t>(graphs[kPlan], name);
  if (table.size <= kSizeBias || items == 0 || items > kMostItems || frames.scores.dtype == DType::kFloat64 ||
      frames.costs.given || leak > 1 || (leak > 0 && frames.targets.given))
    return;

  const Plan plan = view_plan(table, trellis.graphs, name);
  const auto pdfs = trellis.graphs.segment_pdf;
  const int32_t quads = quads_for(items);
  const Mode without_costs = leak > 0 ? Mode::kLeaky : Mode::kPlain;
  Workspace work{{.frames = static_cast<int32_t>(frames.scores.sizes[1]),
                  .states = trellis.graphs.state_count(),
                  .arcs = trellis.graphs.arc_count(),
                  .segments = pdfs.size,
                  .tasks = plan.tasks.size / (2 * 4),
                  .slices = static_cast<int32_t>(divide_up(items, int64_t{quads} * kQuad)),
                  .quads = quads},
                 frames.targets.given ? Mode::kCosts : without_costs,
                 leak};
  constexpr int32_t kMostLanes = 128;
  PartialMaxima partial{pdfs, frames, clamped(pdfs.size / 8, 1, kMostLanes)};
  const int64_t partial_maxima = items * work.frames * partial.lanes;
  const int64_t by_frame = work.at(0, work.frames, 0);
  const int64_t by_row = work.at(2, 0, 0);
  Weight* partial_sums = nullptr;

  Arena arena;
  arena.want(work.task_list, 2 * int64_t{work.tasks});
  arena.want(work.arc_list, 3 * int64_t{work.arcs});
  if (work.mode == Mode::kLeaky) arena.want(work.arc_leaks, 3 * int64_t{work.arcs});
  arena.want(work.starts, 2 * int64_t{work.states});
  arena.want(work.lengths, work.items());
  arena.want(work.longest, work.slices);
  arena.want(work.shifts, by_frame);
  arena.want(work.emissions, work.cells());
  arena.want(work.rows, work.row(2, 0, 0), swept.scores);
  if (swept.costs) {
    arena.want(work.wanted, by_frame);
    arena.want(work.costs, work.row(2, 0, 0), *swept.costs);
  }
  arena.want(work.peaks, by_row);
  arena.want(work.sums, by_row);
  arena.want(work.inverse_overlaps, by_row / 2);
  arena.want(partial.maxima, by_frame * partial.lanes);  // and then the sums of posteriors
  arena.want(partial_sums, partial_sum_count(work));
  const Tensor memory = arena.allocate(call);
  const auto done = call.scratch<int32_t>(items);

  const Queue queue = call.queue();
  backend::fill_bytes(work.peaks, 0, by_row * sizeof(Code), queue);
  const PrepareLists lists{work, trellis.graphs, plan, frames};
  for_each(lists, lists.count(), queue);
  for_each(partial, partial_maxima, queue);
  for_each(PrepareFrames{work, partial}, by_frame, queue);
  for_each(PrepareEmissions{work, pdfs, frames}, work.cells(), queue);
  sweep_rows(work, partial_sums, queue);
  for_each(Settle{work, frames, trellis.totals, done}, items, queue);
  if (signal.rows.given) {
    const Counted counts{done, work.lengths};
    dispatch_mode(work.mode, [&]<Mode kMode>() {
      for_each(CellValues<kMode>{work, plan, trellis.totals, counts}, work.cells(), queue);
    });
    const PartialSums sums{work, partial.lanes, partial.maxima};
    if (work.mode != Mode::kCosts) for_each(sums, by_frame * sums.lanes, queue);
    for_each(FrameFactors{sums, signal.sign}, by_frame, queue);
    for_each(AddSignal{work, pdfs, counts, signal.rows}, work.cells(), queue);
  }
  trellis.done = done;
}

}  // namespace torchext::graph::rescaled
