#include "lattice/passes.h"

#include <utility>

#include "parallel/steps.h"

namespace torchext::lattice {
namespace {

constexpr int64_t kNoteSize = sizeof(FrameNote) / sizeof(double);

int64_t saved_size(const Batch& batch, int64_t numerator_cells) {
  return int64_t{batch.items.count()} + 1 + batch.edges.count() + batch.cells.count() + numerator_cells +
         (kNoteSize * batch.frame_cells.ends.size);
}

}  // namespace

Array<const Weight> gather_cells(Call& call, const Batch& batch, const Scoring& scoring,
                                 const Reference& reference) {
  const auto cells = call.scratch<Weight>(batch.cells.count());
  for_each(ReadCells{batch.items.frames, batch.cells, scoring, reference, cells}, cells.size, call.queue());
  return cells;
}

Array<const Weight> gather_pieces(Call& call, const Batch& batch, const Scoring& scoring,
                                  const Reference& reference) {
  if (!scoring.scores.given) return {};
  const auto cells = gather_cells(call, batch, scoring, reference);
  const auto pieces = call.scratch<Weight>(batch.piece_cells.count());
  sum_lists(SumPieces{{batch.piece_cells, cells}, batch.piece_scores, scoring.acoustic_scale, pieces},
            pieces.size, call.queue());
  return pieces;
}

SweepParams sweep_batch(Call& call, const Batch& batch, const Scoring& scoring, const Reference& reference,
                        SemiringKind semiring, Array<const double> edge_costs) {
  const auto pieces = gather_pieces(call, batch, scoring, reference);
  const auto arcs = call.scratch<Arc>(batch.node_arcs.total);
  const bool tag_with_edge = semiring == SemiringKind::kTropical || edge_costs.size > 0;
  const Links links = scoring.scores.given ? batch.edge_pieces : Links{};
  sum_lists(MakeArcs{{links, pieces}, batch.edges, scoring, tag_with_edge, arcs}, batch.edges.count(),
            call.queue());
  const SweepParams params{.items = batch.items,
                           .rounds = batch.rounds,
                           .node_arcs = batch.node_arcs,
                           .arcs = {arcs, edge_costs},
                           .nodes = call.scratch<Weight>(batch.node_arcs.ends.size),
                           .semiring = semiring,
                           .float64 = result_dtype(scoring) == DType::kFloat64};
  sweep(params, call.queue());
  return params;
}

void evaluate_edges(const Call& call, const Batch& batch, const SweepParams& swept, EdgeQuantity quantity,
                    Array<double> values) {
  for_each(EvaluateEdges{batch.items, batch.edges, swept.arcs, swept.nodes, quantity, values},
           batch.edges.count(), call.queue());
}

CellValues cell_values(const Batch& batch, Array<const double> values) {
  return {batch.items.frames, batch.frame_cells, batch.cells.pdf, values};
}

CellValues spread_to_cells(Call& call, const Batch& batch, Array<const double> edges, Array<double> cells) {
  const auto pieces = call.scratch<double>(batch.piece_edges.count());
  sum_lists(SpreadToPieces{{batch.piece_edges, edges}, pieces}, pieces.size, call.queue());
  sum_lists(SpreadToCells{{{batch.cell_pieces, pieces}, cells}, batch.cells}, batch.cells.count(),
            call.queue());
  return cell_values(batch, cells);
}

Saved::Saved(const Call& call, const Batch& batch, int32_t numerator_cell_count, const OptionalTensor& given)
    : tensor(given ? *given : call.empty({saved_size(batch, numerator_cell_count)}, DType::kFloat64)) {
  Call::require_shape(tensor, "saved", {saved_size(batch, numerator_cell_count)});
  double* next = call.array<double>(tensor, "saved").data;
  const auto take = [&](int32_t count) { return Array<double>{std::exchange(next, next + count), count}; };
  weights = take(batch.items.count() + 1);
  edges = take(batch.edges.count());
  cells = take(batch.cells.count());
  numerator_cells = take(numerator_cell_count);
  notes = {reinterpret_cast<FrameNote*>(next), batch.frame_cells.ends.size};
}

}  // namespace torchext::lattice
