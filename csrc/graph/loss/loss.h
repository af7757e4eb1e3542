// From the sweeps' totals to each item's loss, and from the signal to the gradient.
#pragma once

#include "core/workspace.h"
#include "graph/trellis.h"
#include "math/loss_reduction.h"

namespace torchext::graph {

enum class Criterion : int8_t { kLogPartition, kMmi, kExpectedErrors };

struct LossParams {
  Frames frames;
  Criterion criterion = Criterion::kLogPartition;
  Array<const Weight> totals;
  Array<const Weight> numerators;  // empty but for MMI
  Reduction reduction = Reduction::kNone;
  bool zero_infinity = false;
  Reals result;
  Array<double> weights;  // as in ItemFactors
};

void write_losses(Workspace& work, const LossParams& params);

// result = scale * factors(item) * signal. Both tensors are [B, T, V] and contiguous.
void scale_signal(const Strided& signal, const ItemFactors& factors, double scale, const Strided& result,
                  Queue queue);

}  // namespace torchext::graph
