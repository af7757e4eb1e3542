// The tropical recursions of sweep/sweep.h, with the same bits, on the schedule of tiled/tiling.h.
//
// A NaN in the input becomes +inf here. Plain arithmetic then does what `extended` does: a sum with -inf
// gives NaN, which wins no comparison, and any other spoils the total.
#pragma once

#include "graph/tiled/tiling.h"

namespace torchext::graph::viterbi {

constexpr int kPair = 2;

template <class T>
struct alignas(kPair * sizeof(T)) Pair {
  T of[kPair];
};

struct Rows : Tiling {
  static constexpr double kNoArc = -kInfinity;

  int directions = 1;
  double* starts = nullptr;  // [direction, state]: the final and the initial scores
  Pair<double>* emissions = nullptr;
  Pair<double>* scores = nullptr;
  // Only with one direction. The scores are then just two rows, used in turn.
  Pair<int32_t>* best_arcs = nullptr;

  TORCHEXT_HD Pair<double>* scores_at(int direction, int32_t t, int32_t lane) const {
    return scores + row(direction, directions == 1 ? t % 2 : t, lane);
  }
};

// Offered in the order of the arcs, so that the earlier wins a tie.
struct Best {
  Pair<double> score{-kInfinity, -kInfinity};
  Pair<int32_t> arc{};

  TORCHEXT_HD void offer(int k, double path, int32_t its_arc) {
    const bool better = path > score.of[k];
    score.of[k] = better ? path : score.of[k];
    arc.of[k] = better ? its_arc : arc.of[k];
  }
};

class RowStep : public RowPlace<kPair> {
 public:
  TORCHEXT_HD RowStep(const Rows& rows, int which, int32_t step, int32_t own_lane)
      : RowPlace(rows, which, step, own_lane),
        rows_(rows),
        values_(is_first || is_idle ? nullptr : rows.scores_at(direction, from(), lane)),
        emissions_(is_first || is_idle ? nullptr : rows.emissions + rows.emission_row(frame(), lane)) {}

  // Loads kInFlight arcs' values before it uses any. `arcs` starts at the first of `own`, and is padded.
  template <int kInFlight>
  TORCHEXT_HD void offer(const Arc* arcs, const Range& own, Best& best) const {
    if (is_first) return;
    for (int32_t first = own.begin; first < own.end; first += kInFlight, arcs += kInFlight) {
      Pair<double> value[kInFlight];
      Pair<double> emission[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        value[i] = values_[arcs[i].state];
        emission[i] = emissions_[arcs[i].second];
      }
      issue_loads();
      for (int i = 0; i < kInFlight; ++i) {
        for (int k = 0; k < kPair; ++k)
          best.offer(k, value[i].of[k] + emission[i].of[k] + arcs[i].weight, first + i);
      }
    }
  }

  template <bool kWithArcs>
  TORCHEXT_HD void write(int32_t state, Best best) const {
    for (int k = 0; k < kPair; ++k) {
      if ((starting & (1U << k)) != 0) best.score.of[k] = rows_.starts[(direction * rows_.states) + state];
    }
    const int64_t own = int64_t{state} * rows_.lanes;
    rows_.scores_at(direction, to, lane)[own] = best.score;
    if constexpr (kWithArcs) rows_.best_arcs[rows_.row(direction, to, lane) + own] = best.arc;
  }

 private:
  const Rows& rows_;
  const Pair<double>* values_;
  const Pair<double>* emissions_;
};

void sweep_rows(const Rows& rows, Queue queue);

// Writes the trellis's totals, and gives it best arcs (with one direction) or else scores, from `work`.
void fill(Workspace& work, Trellis& trellis, const Plan& plan, int directions, FaultLog faults);

}  // namespace torchext::graph::viterbi
