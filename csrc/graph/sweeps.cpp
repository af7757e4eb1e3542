#include "graph/sweeps.h"

#include "graph/rescaled/rescaled.h"
#include "graph/resident/resident.h"
#include "graph/sweep/signal.h"
#include "graph/sweep/sweep.h"
#include "graph/viterbi/viterbi.h"
#include "parallel/algorithms.h"

namespace torchext::graph {
namespace {

// Up to this, sweep/small.cuh finds a frame's best arcs in less time than a launch takes.
constexpr int32_t kMostSmallArcs = 4096;

Trellis without_rows(Call& call, const Frames& frames, const Graphs& graphs) {
  const int64_t items = frames.scores.sizes[0];
  return {.graphs = graphs,
          .frames = frames,
          .totals = call.scratch<Weight>(items),
          .width = graphs.state_count() * (graphs.count() == 1 ? items : 1)};
}

int64_t cell_count(const Trellis& trellis, int directions) {
  return directions * (trellis.frames.scores.sizes[1] + 1) * trellis.width;
}

bool can_tile(const Frames& frames, const Plan& plan) {
  return plan.tasks.size > 0 && in_range(frames.scores.sizes[0] - 1, kMostTiledItems);
}

bool can_reside(const Frames& frames, const GivenGraphs& graphs) {
  return can_tile(frames, graphs.plan) && graphs.schedule.rows > 0 &&
         resident::block_items_for(graphs.schedule, 1) > 0;
}

// The host cannot know how many items a faster sweep will leave to the sweep of logs, and mostly there are
// none. So where rows for all would be large, they take up to three turns in less memory.
int64_t items_of_a_turn(int64_t items, int64_t item_cells) {
  constexpr int64_t kSmallCells = (int64_t{3} << 29) / sizeof(double);
  return clamped(kSmallCells / item_cells, divide_up(items, 3), items);
}

}  // namespace

Array<Weight> sum_paths(Call& call, const Frames& frames, const GivenGraphs& graphs, double leak,
                        const Signal& signal) {
  require(leak >= 0 && leak < kInfinity, "leaky_hmm: expected a finite number of 0 or more, got ", leak);
  const bool float64 = frames.scores.dtype == DType::kFloat64;
  const bool has_costs = frames.targets.given || frames.costs.given;
  const int directions = signal.rows.given ? 2 : 1;
  Trellis trellis = without_rows(call, frames, graphs.tables);
  Workspace rows = call.nested();
  const int32_t items = trellis.totals.size;
  const bool rescales =
      can_tile(frames, graphs.plan) && !float64 && !frames.costs.given && leak <= (has_costs ? 0 : 1);
  const bool resides = rescales && !has_costs && can_reside(frames, graphs);
  const auto turn =
      static_cast<int32_t>(resides ? items_of_a_turn(items, cell_count(trellis, directions) / items) : items);
  if (resides) trellis.width = int64_t{turn} * graphs.tables.state_count();
  const int64_t cells = cell_count(trellis, directions);
  trellis.scores = rows.allocate<double>(cells);
  if (has_costs) trellis.costs = rows.allocate<double>(cells);

  const auto sweep_logs = [&] {
    sweep({trellis, has_costs ? SemiringKind::kExpectation : SemiringKind::kLog, float64, directions,
           std::log(leak), call.fault_log()},
          call.queue());
    if (signal.rows.given) add_signal({trellis, signal}, call.queue());
  };
  if (!rescales) {
    sweep_logs();
    return trellis.totals;
  }
  const Kept left = compact_padded(
      rows, resides ? resident::finish_items(rows, trellis, cells, graphs.schedule, leak, signal)
                    : rescaled::finish_items(rows, trellis, cells, graphs.plan, leak, signal));
  trellis.ranks = left.new_of_old;
  for (int32_t& first = trellis.first_rank; first < items; first += turn) {
    trellis.chosen = {left.old_of_new.data + first, smaller(turn, items - first)};
    sweep_logs();
  }
  return trellis.totals;
}

Trellis best_paths(Call& call, const Frames& frames, const GivenGraphs& graphs, Wanted wanted) {
  const int directions = wanted == Wanted::kBestArcs ? 1 : 2;
  Trellis trellis = without_rows(call, frames, graphs.tables);
  if (can_tile(frames, graphs.plan) && graphs.tables.arc_count() > kMostSmallArcs) {
    if (wanted == Wanted::kBestArcs && can_reside(frames, graphs)) {
      resident::find_paths(call, trellis, graphs.schedule, call.fault_log());
    } else {
      viterbi::fill(call, trellis, graphs.plan, directions, call.fault_log());
    }
    return trellis;
  }
  trellis.scores = call.allocate<double>(cell_count(trellis, directions));
  if (wanted == Wanted::kBestArcs) trellis.best_arcs = call.allocate<int32_t>(cell_count(trellis, 1));
  sweep({trellis, SemiringKind::kTropical, true, directions, -kInfinity, call.fault_log()}, call.queue());
  return trellis;
}

}  // namespace torchext::graph
