// The log partition and the losses, and the backward operator that they share with the best path.
#include "lattice/loss/loss.h"
#include "lattice/passes.h"
#include "parallel/steps.h"

namespace torchext::lattice {
namespace {

Batch view_numerators(const Call& call, const TensorList& numerators, const Scoring& scoring) {
  if (numerators.empty()) return {};
  const Batch batch = view_batch(call, numerators, "targets");
  require(scoring.scores.given, "scores: expected a [B, T, V] tensor, got None");
  require(batch.items.count() == scoring.scores.sizes[0], "targets: expected ", scoring.scores.sizes[0],
          " numerators, one for each lattice, got ", batch.items.count());
  require_fit(batch, scoring.scores.sizes, "scores");
  return batch;
}

// Returns the result, the statistics [kStatCount, B] and what the backward operator needs.
std::tuple<Tensor, Tensor, Tensor> loss_forward(
    const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
    const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale, double word_penalty,
    const TensorList& numerators, const OptionalTensor& target_pdfs, const OptionalTensor& target_phones,
    const OptionalTensor& pdf_classes, const std::vector<int64_t>& silence_phones, int64_t accuracy_unit,
    bool one_silence_class, int64_t boost_unit, double boost, double max_silence, int64_t criterion_code,
    bool drop_frames, double drop_threshold, double ce_weight, int64_t reduction_code, bool zero_infinity) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  const Batch numerator_batch = view_numerators(call, numerators, scoring);
  const Reference reference =
      view_reference(call, batch, scoring,
                     {target_pdfs, target_phones, pdf_classes, silence_phones, accuracy_unit,
                      one_silence_class, boost_unit, boost, max_silence});
  const auto criterion = enum_argument(criterion_code, Criterion::kExpectedErrors, "criterion");
  const auto reduction = enum_argument(reduction_code, Reduction::kMean, "reduction");
  require(ce_weight >= 0 && ce_weight < kInfinity, "ce_weight: expected a finite number of 0 or more, got ",
          ce_weight);
  require(!std::isnan(drop_threshold), "drop_threshold: expected a number, got nan");
  require(target_pdfs || (ce_weight == 0 && !drop_frames), "ce_weight and drop_frames need an alignment");

  const int64_t items = batch.items.count();
  const Saved saved(call, batch, numerator_batch.cells.count());
  const Tensor stats = call.empty({kStatCount, items}, DType::kFloat64);
  const Tensor result = reduction == Reduction::kNone ? call.empty({items}, result_dtype(scoring))
                                                      : call.empty({}, result_dtype(scoring));
  SettleItems settle{.items = batch.items,
                     .nodes = {},
                     .has_numerators = !numerators.empty(),
                     .numerator_items = numerator_batch.items,
                     .numerator_nodes = {},
                     .criterion = criterion,
                     .scoring = scoring,
                     .targets = reference.targets,
                     .ce_weight = ce_weight,
                     .drop_frames = drop_frames,
                     .drop_threshold = drop_threshold,
                     .posteriors = cell_values(batch, saved.cells),
                     .notes = saved.notes,
                     .losses = call.scratch<double>(items),
                     .weights = saved.weights,
                     .stats = call.array<double>(stats, "stats")};

  const bool counts = reference.accuracy_unit != Unit::kNothing;
  const SweepParams swept =
      sweep_batch(call, batch, scoring, reference, counts ? SemiringKind::kExpectation : SemiringKind::kLog);
  settle.nodes = swept.nodes;
  const auto differentiate = [&](EdgeQuantity quantity) {
    evaluate_edges(call, batch, swept, quantity, saved.edges);
    if (scores) spread_to_cells(call, batch, saved.edges, saved.cells);
  };
  // Dropping looks at the posteriors, which the covariances then replace.
  const bool covariances = criterion == Criterion::kExpectedErrors;
  if (!covariances || drop_frames) differentiate(EdgeQuantity::kPosterior);
  if (settle.has_numerators) {
    Scoring own = scoring;
    own.edge_scores = {};
    const SweepParams numerator = sweep_batch(call, numerator_batch, own, {}, SemiringKind::kLog);
    const auto edges = call.scratch<double>(numerator_batch.edges.count());
    evaluate_edges(call, numerator_batch, numerator, EdgeQuantity::kPosterior, edges);
    spread_to_cells(call, numerator_batch, edges, saved.numerator_cells);
    settle.numerator_nodes = numerator.nodes;
  }
  if (ce_weight != 0) normalize_frames({batch.items.frames, scoring.scores, saved.notes}, call.queue());
  sum_groups(settle, items, call.queue());
  if (covariances) differentiate(EdgeQuantity::kCovariance);

  const Array<const double> frames{settle.stats.data + (kStatFrames * items), batch.items.count()};
  sum_groups(
      ReduceLosses{
          settle.losses, frames, reduction, zero_infinity, {strided(result)}, saved.weights.data + items},
      1, call.queue());
  raise_fault(call, reference.targets);
  return {result, stats, saved.tensor};
}

// Returns the gradients of `scores` and `edge_scores`; one that is not wanted is empty.
std::tuple<Tensor, Tensor> backward(const Tensor& grad, const OptionalTensor& scores,
                                    const OptionalTensor& edge_scores, const TensorList& lattices,
                                    const TensorList& numerators, const OptionalTensor& target_pdfs,
                                    const Tensor& saved_tensor, int64_t criterion_code, double acoustic_scale,
                                    double ce_weight, bool want_scores, bool want_edges) {
  const Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring = view_scoring(call, batch, scores, {}, edge_scores, acoustic_scale, 1, 0);
  const Batch numerator_batch = view_numerators(call, numerators, scoring);
  const auto criterion = enum_argument(criterion_code, Criterion::kExpectedErrors, "criterion");
  const Saved saved(call, batch, numerator_batch.cells.count(), saved_tensor);
  call.require_floating(grad, "grad");
  if (grad.dim() != 0) Call::require_shape(grad, "grad", {batch.items.count()});
  require((scores || !want_scores) && (edge_scores || !want_edges), "a missing argument has no gradient");

  const ItemFactors factors{{strided(grad)}, saved.weights};
  const double sign = criterion == Criterion::kExpectedErrors ? -1 : 1;
  const Tensor grad_scores =
      want_scores ? call.empty(scoring.scores.sizes, scoring.scores.dtype) : call.empty({0}, DType::kFloat32);
  if (want_scores) {
    write_rows({.result = strided(grad_scores),
                .cells = cell_values(batch, saved.cells),
                .numerator = cell_values(numerator_batch, saved.numerator_cells),
                .factors = factors,
                .scale = sign * acoustic_scale,
                .targets = view_targets(call, batch, scoring, target_pdfs),
                .target_weight = criterion == Criterion::kMmi ? 1.0 : 0.0,
                .notes = target_pdfs ? saved.notes : Array<FrameNote>{},
                .scores = scoring.scores,
                .ce_weight = ce_weight},
               call.queue());
  }
  const int64_t edges = want_edges ? batch.edges.count() : 0;
  const Tensor grad_edges = call.empty({edges}, want_edges ? scoring.edge_scores.dtype : DType::kFloat32);
  for_each(ScaleEdges{batch.items.edges, factors, sign, saved.edges, {strided(grad_edges)}}, edges,
           call.queue());
  return {grad_scores, grad_edges};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_loss_forward(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor[] numerators, Tensor? target_pdfs, "
     "Tensor? target_phones, Tensor? pdf_classes, int[] silence_phones, int accuracy_unit, "
     "bool one_silence_class, int boost_unit, float boost, float max_silence, int criterion, bool "
     "drop_frames, "
     "float drop_threshold, float ce_weight, int reduction, bool zero_infinity) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::loss_forward)},
    {"_lattice_backward(Tensor grad, Tensor? scores, Tensor? edge_scores, Tensor[] lattices, "
     "Tensor[] numerators, Tensor? target_pdfs, Tensor saved, int criterion, float acoustic_scale, "
     "float ce_weight, bool want_scores, bool want_edges) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::backward)})
