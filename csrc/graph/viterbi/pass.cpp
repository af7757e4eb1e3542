#include "parallel/pass.h"

#include "graph/viterbi/viterbi.h"

namespace torchext::graph::viterbi {
namespace {

// A score and its state, whose sum is the better.
struct FirstState {
  Weight best{-kInfinity};

  TORCHEXT_HD friend FirstState operator+(const FirstState& a, const FirstState& b) {
    return {TropicalSemiring::better(a.best, b.best)};
  }
};

void prepare(const Rows& rows, const Trellis& trellis, Queue queue) {
  const Graphs& graphs = trellis.graphs;
  const Frames& frames = trellis.frames;
  const auto write_lists = TORCHEXT_LAMBDA(int32_t i) {
    if (i < 2 * rows.arcs) rows.arc_list[i].weight = without_nan(rows.arc_list[i].weight);
    if (i >= rows.states) return;
    rows.starts[i] = without_nan(graphs.final_best[i]);
    rows.starts[rows.states + i] = without_nan(graphs.initial[i]);
  };
  for_each(write_lists, larger(2 * rows.arcs, rows.states), queue);

  const auto write_emissions = TORCHEXT_LAMBDA(int64_t index) {
    const auto [t, segment, lane] = rows.cell(index);
    Pair<double> emission{-kInfinity, -kInfinity};
    for (int k = 0; k < kPair; ++k) {
      const int32_t item = (lane * kPair) + k;
      if (t < rows.lengths[item])
        emission.of[k] = without_nan(frames.score(item, t, graphs.segment_pdf[segment]));
    }
    rows.emissions[index] = emission;
  };
  for_each(write_emissions, rows.cells(), queue);
}

}  // namespace

void fill(Workspace& work, Trellis& trellis, const Plan& plan, int directions, FaultLog faults) {
  Workspace passing = work.nested();
  Rows rows{tile(passing, trellis, plan, kPair), directions};
  rows.starts = passing.allocate<double>(2 * int64_t{rows.states});
  rows.emissions = passing.allocate<Pair<double>>(rows.cells());
  if (directions == 1) {
    rows.scores = passing.allocate<Pair<double>>(rows.row(0, 2, 0));
    rows.best_arcs = work.allocate<Pair<int32_t>>(rows.row(1, 0, 0));
    trellis.best_arcs = reinterpret_cast<int32_t*>(rows.best_arcs);
  } else {
    rows.scores = work.allocate<Pair<double>>(rows.row(2, 0, 0));
    trellis.scores = reinterpret_cast<double*>(rows.scores);
  }
  trellis.width = int64_t{rows.items} * rows.states;
  trellis.shift = bits_for(int64_t{rows.lanes} * kPair);

  prepare(rows, trellis, work.queue());
  sweep_rows(rows, work.queue());

  const Frames& frames = trellis.frames;
  const Array<Weight> totals = trellis.totals;
  sum_groups(
      TORCHEXT_LAMBDA(int32_t) { return rows.states; },
      TORCHEXT_LAMBDA(int32_t item, int32_t state) {
        const double onward =
            rows.scores_at(kBackward, 0, item / kPair)[rows.state_index(state)].of[item % kPair];
        return FirstState{{extended(onward, rows.starts[rows.states + state]), static_cast<double>(state)}};
      },
      TORCHEXT_LAMBDA(int32_t item, const FirstState& first) {
        const bool bad = frames.length(item) < 0;
        if (bad) faults.report(kBadLength, item, 0, frames.lengths(item));
        totals.set(item, {bad ? kNaN : resolved(first.best.score), first.best.cost});
      },
      totals.size, work.queue());
}

}  // namespace torchext::graph::viterbi
