// The log partition, the posteriors and the losses.
#include "graph/arguments.h"
#include "graph/loss/loss.h"
#include "parallel/steps.h"

namespace torchext::graph {
namespace {

// Returns the result, the signal [B, T, V] (the derivative by the scaled scores; empty unless wanted) and the
// weights of ItemFactors. With `costs`, the signal is their covariance with the pdfs.
std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& scores, const TensorList& graphs,
                                           const Tensor& lengths, const OptionalTensor& log_prior,
                                           const TensorList& numerators, const OptionalTensor& targets,
                                           const OptionalTensor& costs, double acoustic_scale,
                                           double leaky_hmm, bool want_signal, int64_t reduction_code,
                                           bool zero_infinity) {
  Call call(scores, "scores");
  Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const auto& sizes = frames.scores.sizes;
  const int64_t items = sizes[0];
  frames.targets = call.indices(targets, "targets", 2, "[B, T]");
  frames.costs = call.reals(costs, "costs", 3, "[B, T, V]");
  if (targets) Call::require_shape(*targets, "targets", {items, frames.targets.sizes[1]});
  if (costs) Call::require_shape(*costs, "costs", {items, sizes[1], sizes[2]});
  const auto reduction = enum_argument(reduction_code, Reduction::kMean, "reduction");
  const DType dtype = widened(frames.scores.dtype);

  const Tensor signal = call.empty({items, want_signal ? sizes[1] : 0, sizes[2]}, dtype);
  call.fill_bytes(signal, 0);
  // Only the totals outlive this, so the numerator's trellis takes the denominator's memory.
  const auto totals_of = [&](const TensorList& which, const char* name, double leak, double sign) {
    const auto semiring = targets || costs ? SemiringKind::kExpectation : SemiringKind::kLog;
    const Signal added{want_signal ? strided(signal) : Strided{}, sign};
    const Swept swept = sweep_graphs(call, frames, which, name, {semiring, want_signal, leak, added});
    return std::pair(swept.totals, swept.trellis.totals);
  };
  const bool mmi = !numerators.empty();
  const auto totals =
      totals_of(graphs, mmi || targets ? "denominator" : "graphs", leaky_hmm, targets ? -1 : 1);
  const auto subtracted =
      mmi ? totals_of(numerators, "numerators", 0, -1) : std::pair(totals.first, Array<Weight>{});

  const Tensor result = reduction == Reduction::kNone ? call.empty({items}, dtype) : call.empty({}, dtype);
  const Tensor weights = call.empty({items + 1}, DType::kFloat64);
  const Criterion unless_mmi = targets ? Criterion::kExpectedErrors : Criterion::kLogPartition;
  const SettleItems settle{frames,
                           mmi ? Criterion::kMmi : unless_mmi,
                           totals.second,
                           subtracted.second,
                           call.scratch<double>(items),
                           call.scratch<double>(items),
                           call.array<double>(weights, "weights")};
  for_each(settle, items, call.queue());
  sum_groups(ReduceLosses{settle.losses,
                          settle.lengths,
                          reduction,
                          zero_infinity,
                          {strided(result)},
                          settle.weights.data + items},
             1, call.queue());
  raise_fault(call, frames);
  return {result, signal, weights};
}

Tensor backward(const Tensor& grad, const Tensor& scores, const Tensor& signal, const Tensor& weights,
                double acoustic_scale) {
  const Call call(scores, "scores");
  const Reals like = call.reals(scores, "scores", 3, "[B, T, V]");
  call.require_floating(grad, "grad");
  if (grad.dim() != 0) Call::require_shape(grad, "grad", {like.sizes[0]});
  call.require_dtype(signal, "signal", widened(like.dtype));
  Call::require_shape(signal, "signal", {like.sizes[0], like.sizes[1], like.sizes[2]});
  require(signal.is_contiguous(), "signal: expected a contiguous tensor");
  const auto flat = [](const Tensor& tensor) {
    return Reals{{tensor.data_ptr(), dtype_of(tensor), true, {}, {1}}};
  };
  const Tensor result = call.empty(like.sizes, like.dtype);
  const ItemFactors factors{{strided(grad)}, call.array<const double>(weights, "weights")};
  for_each(ScaleSignal{flat(signal), like.sizes[1] * like.sizes[2], factors, acoustic_scale, flat(result)},
           result.numel(), call.queue());
  return result;
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS(
    {"_graph_forward(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, Tensor[] numerators, "
     "Tensor? targets, Tensor? costs, float acoustic_scale, float leaky_hmm, bool want_signal, int "
     "reduction, "
     "bool zero_infinity) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::graph::forward)},
    {"_graph_backward(Tensor grad, Tensor scores, Tensor signal, Tensor weights, float acoustic_scale) -> "
     "Tensor",
     TORCH_BOX(torchext::graph::backward)})
