// The log partition and the losses, and the backward operator that they share with the best path.
#include "lattice/arguments.h"
#include "lattice/loss/loss.h"

namespace torchext::lattice {
namespace {

Batch fitting_numerators(const Call& call, const TensorList& numerators, const Batch& batch,
                         const Scoring& scoring) {
  if (numerators.empty()) return {};
  const Batch own = view_numerators(call, numerators, batch);
  require(scoring.scores.given, "scores: expected a [B, T, V] tensor, got None");
  if (!scoring.by_cell) require_fit(own, scoring.scores.sizes, "scores");
  return own;
}

Reals view_numerator_scores(const Call& call, const Batch& numerators, const OptionalTensor& edge_scores) {
  if (edge_scores) Call::require_shape(*edge_scores, "numerator_edge_scores", {numerators.totals[kEdges]});
  return call.reals(edge_scores, "numerator_edge_scores", 1, "[E]");
}

// Returns the result, the statistics [kStatCount, B] and what the backward operator needs.
std::tuple<Tensor, Tensor, Tensor> loss_forward(
    const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
    const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale, double word_penalty,
    const TensorList& numerators, const OptionalTensor& numerator_edge_scores,
    const OptionalTensor& target_pdfs, const OptionalTensor& target_phones, bool whole_targets,
    const OptionalTensor& pdf_classes, const std::vector<int64_t>& silence_phones, int64_t accuracy_unit,
    bool one_silence_class, int64_t boost_unit, double boost, double max_silence, int64_t num_pdfs,
    int64_t criterion_code, bool drop_frames, double drop_threshold, double ce_weight, int64_t reduction_code,
    bool zero_infinity) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  const Batch numerator_batch = fitting_numerators(call, numerators, batch, scoring);
  const Reference reference =
      view_reference(call, batch, scoring,
                     {target_pdfs, target_phones, whole_targets, pdf_classes, silence_phones, accuracy_unit,
                      one_silence_class, boost_unit, boost, max_silence, num_pdfs});
  const auto criterion = enum_argument(criterion_code, Criterion::kExpectedErrors, "criterion");
  const auto reduction = enum_argument(reduction_code, Reduction::kMean, "reduction");
  require(ce_weight >= 0 && ce_weight < kInfinity, "ce_weight: expected a finite number of 0 or more, got ",
          ce_weight);
  require(!std::isnan(drop_threshold), "drop_threshold: expected a number, got nan");
  require(target_pdfs || (ce_weight == 0 && !drop_frames), "ce_weight and drop_frames need an alignment");
  require(ce_weight == 0 || !scoring.by_cell, "ce_weight: needs scores of shape [B, T, V]");

  Scoring numerator_scoring = scoring;
  numerator_scoring.first_entry = batch.totals[kCells];
  numerator_scoring.edge_scores = view_numerator_scores(call, numerator_batch, numerator_edge_scores);

  const Saved saved(call, batch, numerator_batch);
  const Tensor stats = call.empty({kStatCount, batch.items}, DType::kFloat64);
  const Tensor result = reduction == Reduction::kNone ? call.empty({batch.items}, scoring.result_dtype())
                                                      : call.empty({}, scoring.result_dtype());
  const auto differentiate = [&](const SweepParams& swept, EdgeQuantity quantity, const Saved::Marks& marks) {
    evaluate_edges(call, swept, quantity, marks.edges);
    if (scores) spread_to_cells(call, swept.batch, marks.edges, marks.cells);
  };
  const bool counts = reference.accuracy_unit != Unit::kNothing;
  const SweepParams swept =
      sweep_batch(call, batch, scoring, reference, counts ? SemiringKind::kExpectation : SemiringKind::kLog);
  // Dropping looks at the posteriors, which the covariances then replace.
  const bool covariances = criterion == Criterion::kExpectedErrors;
  if (!covariances || drop_frames) differentiate(swept, EdgeQuantity::kPosterior, saved.lattices);
  SweepParams numerator;
  if (!numerators.empty()) {
    numerator = sweep_batch(call, numerator_batch, numerator_scoring, {}, SemiringKind::kLog);
    differentiate(numerator, EdgeQuantity::kPosterior, saved.numerators);
  }
  settle_losses(call, {.batch = batch,
                       .nodes = swept.nodes,
                       .numerators = numerator_batch,
                       .numerator_nodes = numerator.nodes,
                       .criterion = criterion,
                       .scoring = scoring,
                       .targets = reference.targets,
                       .ce_weight = ce_weight,
                       .drop_frames = drop_frames,
                       .drop_threshold = drop_threshold,
                       .posteriors = saved.lattices.cells,
                       .reduction = reduction,
                       .zero_infinity = zero_infinity,
                       .result = {strided(result)},
                       .notes = saved.notes,
                       .weights = saved.weights,
                       .stats = call.array<double>(stats, "stats")});
  if (covariances) differentiate(swept, EdgeQuantity::kCovariance, saved.lattices);
  raise_fault(call, reference.targets);
  return {result, stats, saved.tensor};
}

// Returns the gradients of the first three tensors after `grad`; one that is not wanted is empty.
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const OptionalTensor& scores,
                                            const OptionalTensor& edge_scores,
                                            const OptionalTensor& numerator_edge_scores,
                                            const TensorList& lattices, const TensorList& numerators,
                                            const OptionalTensor& target_pdfs, const Tensor& saved_tensor,
                                            int64_t criterion_code, double acoustic_scale, double ce_weight,
                                            bool want_scores, bool want_edges, bool want_numerator_edges) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring = view_scoring(call, batch, scores, {}, edge_scores, acoustic_scale, 1, 0);
  const Batch numerator_batch = fitting_numerators(call, numerators, batch, scoring);
  const auto criterion = enum_argument(criterion_code, Criterion::kExpectedErrors, "criterion");
  const Saved saved(call, batch, numerator_batch, saved_tensor);
  call.require_floating(grad, "grad");
  if (grad.dim() != 0) Call::require_shape(grad, "grad", {batch.items});
  require((scores || !want_scores) && (edge_scores || !want_edges) &&
              (numerator_edge_scores || !want_numerator_edges),
          "a missing argument has no gradient");

  const ItemFactors factors{{strided(grad)}, saved.weights};
  const double sign = criterion == Criterion::kExpectedErrors ? -1 : 1;
  const Tensor grad_scores =
      want_scores ? call.empty(std::span(scoring.scores.sizes, scoring.by_cell ? 1 : 3), scoring.scores.dtype)
                  : call.empty({0}, DType::kFloat32);
  if (want_scores) {
    // By cell, a target is only compared: a bad one has made its item's weight NaN.
    constexpr int64_t kAnyPdf = std::numeric_limits<int32_t>::max();
    const RowsParams rows{.result = strided(grad_scores),
                          .cells = saved.lattices.cells,
                          .numerator = saved.numerators.cells,
                          .factors = factors,
                          .scale = sign * acoustic_scale,
                          .targets = view_targets(call, batch, scoring, target_pdfs, kAnyPdf),
                          .target_weight = criterion == Criterion::kMmi ? 1.0 : 0.0,
                          .notes = target_pdfs ? saved.notes : Array<FrameNote>{},
                          .scores = scoring.scores,
                          .ce_weight = ce_weight};
    scoring.by_cell ? write_entries(rows, batch, numerator_batch, call.queue())
                    : write_rows(rows, call.queue());
  }
  const auto edge_gradient = [&](bool wanted, const Batch& of, const Reals& given, double scale,
                                 Array<const double> values) {
    const Tensor result =
        call.empty({wanted ? of.totals[kEdges] : 0}, wanted ? given.dtype : DType::kFloat32);
    scale_edges(call, of, factors, scale, values, {strided(result)});
    return result;
  };
  const Reals numerator_scores = view_numerator_scores(call, numerator_batch, numerator_edge_scores);
  return {
      grad_scores, edge_gradient(want_edges, batch, scoring.edge_scores, sign, saved.lattices.edges),
      edge_gradient(want_numerator_edges, numerator_batch, numerator_scores, -sign, saved.numerators.edges)};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_loss_forward(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor[] numerators, "
     "Tensor? numerator_edge_scores, Tensor? target_pdfs, Tensor? target_phones, bool whole_targets, "
     "Tensor? pdf_classes, int[] silence_phones, int accuracy_unit, bool one_silence_class, int boost_unit, "
     "float boost, float max_silence, int num_pdfs, int criterion, bool drop_frames, float drop_threshold, "
     "float ce_weight, int reduction, bool zero_infinity) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::loss_forward)},
    {"_lattice_backward(Tensor grad, Tensor? scores, Tensor? edge_scores, Tensor? numerator_edge_scores, "
     "Tensor[] lattices, Tensor[] numerators, Tensor? target_pdfs, Tensor saved, int criterion, "
     "float acoustic_scale, float ce_weight, bool want_scores, bool want_edges, bool want_numerator_edges) "
     "-> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::backward)})
