// The operators that give or take a float64 value for each edge.
#include "lattice/arguments.h"

namespace torchext::lattice {
namespace {

// Posteriors; with `costs`, their covariances with the paths' costs; with targets, expected correct frames.
Tensor edge_values(const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
                   const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale,
                   double word_penalty, const OptionalTensor& costs, const OptionalTensor& target_pdfs,
                   const OptionalTensor& target_phones, bool whole_targets, const OptionalTensor& pdf_classes,
                   const std::vector<int64_t>& silence_phones, int64_t accuracy_unit, bool one_silence_class,
                   int64_t boost_unit, double boost, double max_silence, int64_t num_pdfs) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  const Reference reference =
      view_reference(call, batch, scoring,
                     {target_pdfs, target_phones, whole_targets, pdf_classes, silence_phones, accuracy_unit,
                      one_silence_class, boost_unit, boost, max_silence, num_pdfs});
  EdgeQuantity quantity = target_pdfs ? EdgeQuantity::kExpectedCost : EdgeQuantity::kPosterior;
  Array<const double> edge_costs;
  if (costs) {
    Call::require_shape(*costs, "costs", {batch.totals[kEdges]});
    edge_costs = call.array<const double>(*costs, "costs");
    quantity = EdgeQuantity::kCovariance;
  }
  const Tensor values = call.empty({batch.totals[kEdges]}, DType::kFloat64);
  const auto semiring =
      quantity == EdgeQuantity::kPosterior ? SemiringKind::kLog : SemiringKind::kExpectation;
  evaluate_edges(call, sweep_batch(call, batch, scoring, reference, semiring, edge_costs), quantity,
                 call.array<double>(values, "values"));
  raise_fault(call, reference.targets);
  return values;
}

// The sum of each edge's cells. Without the prior and the transitions it is the transpose of scatter.
Tensor gather(const Tensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
              bool transitions) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring = view_scoring(call, batch, scores, log_prior, {}, 1, 1, 0);
  const Tensor result = call.empty({batch.totals[kEdges]}, DType::kFloat64);
  gather_edges(call, batch, scoring, transitions, call.array<double>(result, "sums"));
  return result;
}

// `like` has the result's dtype. It is [T, V, 0], or [cells, 0] for a result that is kept by cell.
Tensor scatter(const Tensor& values, const TensorList& lattices, const Tensor& like) {
  Call call(values, "values");
  const Batch batch = view_batch(call, lattices, "lattices");
  Call::require_shape(values, "values", {batch.totals[kEdges]});
  const bool by_cell = like.dim() == 2;
  const Reals size = call.reals(like, "like", by_cell ? 2 : 3, "[T, V, 0]");
  const int64_t sizes[3] = {batch.items, size.sizes[0], size.sizes[1]};
  if (!by_cell) require_fit(batch, sizes, "num_pdfs");
  auto edges = call.array<const double>(values, "values");
  if (batch.piece_scores.size > 0) {
    const auto masked = call.scratch<double>(edges.size);
    mask_impossible(call, batch, edges, masked);
    edges = masked;
  }
  RowsParams rows;
  rows.cells = {batch.rows(kFrames), call.scratch<int32_t>(batch.totals[kFrames]),
                call.scratch<int32_t>(batch.totals[kCells]), call.scratch<double>(batch.totals[kCells])};
  spread_to_cells(call, batch, edges, rows.cells);
  const Tensor result =
      by_cell ? call.empty({batch.totals[kCells]}, size.dtype) : call.empty(sizes, size.dtype);
  rows.result = strided(result);
  by_cell ? write_entries(rows, batch, {}, call.queue()) : write_rows(rows, call.queue());
  return result;
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_edge_values(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor? costs, Tensor? target_pdfs, "
     "Tensor? target_phones, bool whole_targets, Tensor? pdf_classes, int[] silence_phones, int "
     "accuracy_unit, "
     "bool one_silence_class, int boost_unit, float boost, float max_silence, int num_pdfs) -> Tensor",
     TORCH_BOX(torchext::lattice::edge_values)},
    {"_lattice_gather(Tensor scores, Tensor[] lattices, Tensor? log_prior, bool transitions) -> Tensor",
     TORCH_BOX(torchext::lattice::gather)},
    {"_lattice_scatter(Tensor values, Tensor[] lattices, Tensor like) -> Tensor",
     TORCH_BOX(torchext::lattice::scatter)})
