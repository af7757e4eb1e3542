#include "parallel/pass.h"

#include "graph/loss/loss.h"

namespace torchext::graph {

void write_losses(Workspace& work, const LossParams& params) {
  const int32_t items = params.totals.size;
  const Array<double> losses = work.scratch<double>(items);
  const Array<double> lengths = work.scratch<double>(items);
  const auto settle = TORCHEXT_LAMBDA(int32_t item) {
    const Weight total = params.totals[item];
    const double numerator = params.numerators[item].score;
    const int32_t length = larger(params.frames.length(item), 0);
    const Outcome outcome(total.score, numerator);
    const double loss = params.criterion == Criterion::kMmi ? total.score - numerator : length - total.cost;
    losses.set(item, params.criterion == Criterion::kLogPartition ? total.score : outcome.loss(loss));
    lengths.set(item, length);
    params.weights.set(item, outcome.weight());
  };
  for_each(settle, items, work.queue());
  sum_groups(ReduceLosses{losses, lengths, params.reduction, params.zero_infinity, params.result,
                          params.weights.data + items},
             1, work.queue());
}

void scale_signal(const Strided& signal, const ItemFactors& factors, double scale, const Strided& result,
                  Queue queue) {
  const Reals from{{signal.data, signal.dtype, true, {}, {1}}};
  const Reals to{{result.data, result.dtype, true, {}, {1}}};
  const int64_t item_size = signal.sizes[1] * signal.sizes[2];
  const auto write = TORCHEXT_LAMBDA(int64_t index) {
    const double value = from(index);
    const double factor = value == 0 ? 0.0 : factors(static_cast<int32_t>(index / item_size));
    to.set(index, factor == 0 ? 0.0 : factor * scale * value);
  };
  for_each(write, signal.sizes[0] * item_size, queue);
}

}  // namespace torchext::graph
