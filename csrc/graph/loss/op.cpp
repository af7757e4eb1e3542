// The log partition, the posteriors and the losses. A signal [B, T, V] is a derivative by the scaled scores.
#include "graph/arguments.h"
#include "graph/loss/loss.h"
#include "graph/sweeps.h"

namespace torchext::graph {
namespace {

Tensor zero_signal(const Call& call, const Frames& frames, bool wanted = true) {
  const auto& sizes = frames.scores.sizes;
  const Tensor signal = call.empty({sizes[0], wanted ? sizes[1] : 0, sizes[2]}, widened(frames.scores.dtype));
  call.fill_bytes(signal, 0);
  return signal;
}

// Returns the result, the signal (empty unless wanted) and the weights of ItemFactors.
std::tuple<Tensor, Tensor, Tensor> total(const Tensor& scores, const TensorList& graphs,
                                         const Tensor& lengths, const OptionalTensor& log_prior,
                                         double acoustic_scale, double leaky_hmm,
                                         const TensorList& numerators, const OptionalTensor& targets,
                                         bool targets_must_end, bool with_signal, int64_t reduction_code,
                                         bool zero_infinity) {
  Call call(scores, "scores");
  Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const int64_t items = frames.scores.sizes[0];
  frames.targets = call.indices(targets, "targets", 2, "[B, T]");
  frames.targets_must_end = targets_must_end;
  if (targets) Call::require_shape(*targets, "targets", {items, frames.targets.sizes[1]});
  const auto reduction = enum_argument(reduction_code, Reduction::kMean, "reduction");

  const Tensor signal = zero_signal(call, frames, with_signal);
  const auto totals_of = [&](const TensorList& which, const char* name, double leak, double sign) {
    return sum_paths(call, frames, graphs_for(call, frames, which, name), leak,
                     {with_signal ? strided(signal) : Strided{}, sign});
  };
  const bool mmi = !numerators.empty();
  const auto totals =
      totals_of(graphs, mmi || targets ? "denominator" : "graphs", leaky_hmm, targets ? -1 : 1);
  const auto subtracted = mmi ? totals_of(numerators, "numerators", 0, -1) : Array<Weight>{};

  const DType dtype = widened(frames.scores.dtype);
  const Tensor result = reduction == Reduction::kNone ? call.empty({items}, dtype) : call.empty({}, dtype);
  const Tensor weights = call.empty({items + 1}, DType::kFloat64);
  const Criterion unless_mmi = targets ? Criterion::kExpectedErrors : Criterion::kLogPartition;
  write_losses(call, {frames,
                      mmi ? Criterion::kMmi : unless_mmi,
                      totals,
                      subtracted,
                      reduction,
                      zero_infinity,
                      {strided(result)},
                      call.array<double>(weights, "weights")});
  raise_fault(frames, call.fault());
  return {result, signal, weights};
}

Tensor total_backward(const Tensor& grad, const Tensor& scores, const Tensor& signal, const Tensor& weights,
                      double acoustic_scale) {
  const Call call(scores, "scores");
  const Reals like = call.reals(scores, "scores", 3, "[B, T, V]");
  call.require_floating(grad, "grad");
  if (grad.dim() != 0) Call::require_shape(grad, "grad", {like.sizes[0]});
  call.require_dtype(signal, "signal", widened(like.dtype));
  Call::require_shape(signal, "signal", {like.sizes[0], like.sizes[1], like.sizes[2]});
  require(signal.is_contiguous(), "signal: expected a contiguous tensor");
  const Tensor result = call.empty(like.sizes, like.dtype);
  scale_signal(strided(signal), {{strided(grad)}, call.array<const double>(weights, "weights")},
               acoustic_scale, strided(result), call.queue());
  return result;
}

// The sum of grad * posteriors is the expected cost of a path whose pdfs cost `grad`. This is its signal, or
// without `grad` the posteriors.
Tensor posteriors_backward(const OptionalTensor& grad, const Tensor& scores, const TensorList& graphs,
                           const Tensor& lengths, const OptionalTensor& log_prior, double acoustic_scale,
                           double leaky_hmm) {
  Call call(scores, "scores");
  Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const auto& sizes = frames.scores.sizes;
  frames.costs = call.reals(grad, "grad", 3, "[B, T, V]");
  if (grad) Call::require_shape(*grad, "grad", {sizes[0], sizes[1], sizes[2]});
  const Tensor signal = zero_signal(call, frames);
  sum_paths(call, frames, graphs_for(call, frames, graphs, "graphs"), leaky_hmm, {strided(signal)});
  raise_fault(frames, call.fault());
  return signal;
}

Tensor posteriors(const Tensor& scores, const TensorList& graphs, const Tensor& lengths,
                  const OptionalTensor& log_prior, double acoustic_scale, double leaky_hmm) {
  return posteriors_backward({}, scores, graphs, lengths, log_prior, acoustic_scale, leaky_hmm);
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS(
    {"_graph_total(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, float acoustic_scale, "
     "float leaky_hmm, Tensor[] numerators, Tensor? targets, bool targets_must_end, bool with_signal, "
     "int reduction, bool zero_infinity) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::graph::total)},
    {"_graph_total_backward(Tensor grad, Tensor scores, Tensor signal, Tensor weights, float acoustic_scale) "
     "-> Tensor",
     TORCH_BOX(torchext::graph::total_backward)},
    {"_graph_posteriors(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, "
     "float acoustic_scale, float leaky_hmm) -> Tensor",
     TORCH_BOX(torchext::graph::posteriors)},
    {"_graph_posteriors_backward(Tensor? grad, Tensor scores, Tensor[] graphs, Tensor lengths, "
     "Tensor? log_prior, float acoustic_scale, float leaky_hmm) -> Tensor",
     TORCH_BOX(torchext::graph::posteriors_backward)})
