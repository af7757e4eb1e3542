// What a sweep leaves: a value for each direction, frame, item and state, and each item's total.
#pragma once

#include "graph/frames.h"
#include "math/semiring.h"
#include "structures/graph/layout.h"

namespace torchext::graph {

// One item's states at one frame.
struct Row {
  Array<double> scores;
  Array<double> costs;
  Array<int32_t> best_arcs;

  TORCHEXT_HD Weight operator[](int32_t state) const { return {scores.get(state, -kInfinity), costs[state]}; }

  template <class Semiring>
  TORCHEXT_HD void set(int32_t state, const Weight& weight) const {
    scores.set(state, weight.score);
    if constexpr (std::is_same_v<Semiring, TropicalSemiring>) {
      best_arcs.set(state, static_cast<int32_t>(weight.cost));
    } else if constexpr (std::is_same_v<typename Semiring::Share, Weight>) {
      costs.set(state, weight.cost);
    }
  }
};

struct Trellis {
  Graphs graphs;
  Frames frames;
  // By item: NaN for a bad one, whose rows may be unwritten, as may those of one without a path. The tropical
  // cost is the best first state.
  Array<Weight> totals;

  // [directions, T + 1, width], the backward direction first. An item's rows end at its length.
  double* scores = nullptr;
  double* costs = nullptr;       // in the expectation semiring
  int32_t* best_arcs = nullptr;  // in the tropical one, if the path is wanted: each state's arc onwards
  int64_t width = 0;
  int shift = 0;  // 2^shift items of a shared graph lie side by side, state by state

  const int32_t* path_arcs = nullptr;  // [item, T]: instead of best_arcs, the arcs of the best path alone

  // If there are any, only these items of a shared graph have rows, in this order. -1 stands for none.
  Array<const int32_t> chosen = {};
  Array<const int32_t> ranks = {};  // by item: its place in `chosen`, plus first_rank
  int32_t first_rank = 0;

  TORCHEXT_HD int32_t item_count() const { return chosen.size > 0 ? chosen.size : totals.size; }
  TORCHEXT_HD int32_t item_at(int32_t index) const { return chosen.get(index, index); }

  // Where state 0 is. State s is (s << shift) further on.
  TORCHEXT_HD int64_t place(int32_t item, bool forward, int32_t t) const {
    const int32_t beside = item & ((1 << shift) - 1);
    const int32_t index = ranks.get(item, item) - first_rank;
    const int64_t column = graphs.count() == 1 ? (int64_t{index - beside} * graphs.state_count()) + beside
                                               : graphs.states(item).begin;
    return (((forward ? frames.scores.sizes[1] + 1 : 0) + t) * width) + column;
  }

  // Only without a shift.
  TORCHEXT_HD Row row(int32_t item, bool forward, int32_t t) const {
    const int64_t first = place(item, forward, t);
    const int32_t size = graphs.states(item).size();
    return {{scores + first, size},
            {costs == nullptr ? nullptr : costs + first, costs == nullptr ? 0 : size},
            {best_arcs == nullptr ? nullptr : best_arcs + first, best_arcs == nullptr ? 0 : size}};
  }
};

// To rows[b, t, pdf] is added sign * P, where P is the pdf's posterior. If the trellis has costs, it is
// sign * P * (the expected cost given that pdf - the expected cost) instead.
struct Signal {
  Strided rows;  // contiguous, float32 or float64
  double sign = 1;
};

}  // namespace torchext::graph
