// From the sweeps' totals to each item's loss, and from the signal to the gradient.
#pragma once

#include "graph/sweep/sweep.h"
#include "math/loss_reduction.h"

namespace torchext::graph {

// The order of the criteria in torchext/graph/_total.py.
enum class Criterion : int8_t { kLogPartition, kMmi, kExpectedErrors };

struct SettleItems {
  Frames frames;
  Criterion criterion = Criterion::kLogPartition;
  Array<const Weight> totals;
  Array<const Weight> numerators;  // empty but for MMI
  Array<double> losses;
  Array<double> lengths;
  Array<double> weights;  // as in ItemFactors

  TORCHEXT_HD void operator()(int64_t index) const {
    const auto item = static_cast<int32_t>(index);
    const Weight total = totals[item];
    const double numerator = numerators[item].score;
    const int32_t length = larger(frames.length(item), 0);
    const Outcome outcome(total.score, numerator);
    const double loss = criterion == Criterion::kMmi ? total.score - numerator : length - total.cost;
    losses.set(item, criterion == Criterion::kLogPartition ? total.score : outcome.loss(loss));
    lengths.set(item, length);
    weights.set(item, outcome.weight());
  }
};

// An entry of the gradient. Both tensors are contiguous, and seen as flat.
struct ScaleSignal {
  Reals signal;
  int64_t item_size = 0;
  ItemFactors factors;
  double scale = 1;
  Reals result;

  TORCHEXT_HD void operator()(int64_t index) const {
    const double value = signal(index);
    const double factor = value == 0 ? 0.0 : factors(static_cast<int32_t>(index / item_size));
    result.set(index, factor == 0 ? 0.0 : factor * scale * value);
  }
};

}  // namespace torchext::graph
