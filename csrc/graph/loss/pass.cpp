#include "parallel/pass.h"

#include "graph/loss/loss.h"
#include "graph/warps.h"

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

template <class T>
void scale_signal_as(const Strided& signal, const ItemFactors& factors, double scale, T* to, Queue queue) {
  const auto* from = static_cast<const Wide<T>*>(signal.data);
  const int64_t item_size = signal.sizes[1] * signal.sizes[2];
  // A warp takes a stretch of one item, and loads it all before it stores any.
  constexpr int kEach = 8;
  constexpr int64_t kStretch = int64_t{kEach} * kWarpLanes;
  const int64_t stretches = divide_up(item_size, kStretch);
  const auto write = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t item = index / kWarpLanes / stretches;
    const int64_t first = (((index / kWarpLanes) - (item * stretches)) * kStretch) + (index % kWarpLanes);
    const int64_t left = item_size - first;
    const int64_t place = (item * item_size) + first;
    Wide<T> values[kEach];
    TORCHEXT_UNROLL
    for (int64_t i = 0; i < kEach; ++i)
      values[i] = i * kWarpLanes < left ? from[place + (i * kWarpLanes)] : 0;
    const double factor = factors(static_cast<int32_t>(item));
    TORCHEXT_UNROLL
    for (int64_t i = 0; i < kEach; ++i) {
      if (i * kWarpLanes < left)
        to[place + (i * kWarpLanes)] =
            static_cast<Wide<T>>(factor == 0 || values[i] == 0 ? 0.0 : factor * scale * values[i]);
    }
  };
  for_each(write, signal.sizes[0] * stretches * kWarpLanes, queue, kEach);
}

void scale_signal(const Strided& signal, const ItemFactors& factors, double scale, const Strided& result,
                  Queue queue) {
  dispatch_floating(result.dtype,
                    [&]<class T>() { scale_signal_as(signal, factors, scale, result.at<T>(0), queue); });
}

}  // namespace torchext::graph
