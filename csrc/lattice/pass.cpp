// From the network's scores to the sweeps, and from the sweeps back to cells.
#include "lattice/passes.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

// On the CPU nearly every cell is a cache miss, so its score is asked for this many cells early.
[[maybe_unused]] constexpr int32_t kCellsAhead = 32;

constexpr auto kGraphScoreLow = static_cast<Name>(kGraphScore + 1);

// The place and the arc's node count within the item's sweep.
TORCHEXT_DEVICE void place_arc(const Lattice& lattice, Direction direction, Array<Arc> arcs, int32_t place,
                               Arc arc) {
  arc.node =
      static_cast<int32_t>(static_cast<uint32_t>(room_of(lattice, direction, kStates).begin) + arc.node);
  write_arc(share_of(lattice, direction, kEdges, arcs), place, arc);
}

// Empty when the stored scores stand in.
struct Pieces {
  Array<const Weight> cells;
  Array<const Weight> sums;

  TORCHEXT_HD Array<const Weight> of(const Lattice& lattice) const {
    return lattice.pieces_are_cells() ? lattice.part(cells, kCells) : lattice.part(sums, kPieces);
  }
};

Pieces gather_pieces(Workspace& work, const Batch& batch, const Scoring& scoring, const Reference& reference,
                     Array<const double> transitions) {
  if (!scoring.scores.given) return {};
  const Array<const Weight> cells = gather_cells(work, batch, scoring, reference);
  const Array<Weight> pieces = work.scratch<Weight>(batch.totals[kPieces]);
  const double scale = scoring.acoustic_scale;
  for_tiles(
      batch, kPieces, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        if (lattice.pieces_are_cells()) return;
        const Array<Weight> weights = lattice.part(pieces, kPieces);
        const Array<const double> moves = lattice.part(transitions, kPieces);
        tile.sum(lattice.piece_cells(), lattice.part(cells, kCells), [&](int32_t piece, const Weight& sum) {
          weights.set(piece, {sum.score + scaled(scale, moves[piece]), sum.cost});
        });
      });
  return {cells, pieces};
}

}  // namespace

Array<const Weight> gather_cells(Workspace& work, const Batch& batch, const Scoring& scoring,
                                 const Reference& reference) {
  const Array<Weight> cells = work.scratch<Weight>(batch.totals[kCells]);
  int64_t score_bytes = 0;
  dispatch_floating(scoring.scores.dtype, [&]<class T>() { score_bytes = sizeof(T); });
  for_tiles<kEveryThread>(
      batch, kCells, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const int32_t item = lattice.item();
        const int32_t length = lattice.rows(kFrames).size();
        const int32_t first_cell = lattice.rows(kCells).begin;
        tile.expect<kCellFrame, kCellPdf, kCellPhone>(lattice);
        const Array<Weight> weights = lattice.part(cells, kCells);
        [[maybe_unused]] const int64_t bytes = score_bytes;
        tile.each([&](int32_t cell) {
#ifndef __CUDACC__
          const int64_t later = scoring.scores.offset(item, lattice[kCellFrame][cell + kCellsAhead],
                                                      lattice[kCellPdf][cell + kCellsAhead]);
          __builtin_prefetch(static_cast<const char*>(scoring.scores.data) + (later * bytes));
#endif
          const auto [t, pdf, phone] =
              read_together(lattice, {{kCellFrame, cell}, {kCellPdf, cell}, {kCellPhone, cell}});
          const double score = scoring.acoustic(item, t, pdf, first_cell + cell);
          const auto verdict = reference.judge(item, t, length, pdf, phone);
          weights.set(cell,
                      {score + scaled(scoring.graph_scale, verdict.boost), verdict.correct ? 1.0 : 0.0});
        });
      });
  return cells;
}

void gather_edges(Workspace& work, const Batch& batch, const Scoring& scoring, bool transitions,
                  Array<double> sums) {
  const auto pieces =
      gather_pieces(work, batch, scoring, {}, transitions ? batch.piece_scores : Array<const double>{});
  for_tiles(
      batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Array<double> own = lattice.part(sums, kEdges);
        tile.sum(lattice.edge_pieces(), pieces.of(lattice),
                 [&](int32_t edge, const Weight& sum) { own.set(edge, sum.score); });
      });
  if (!transitions && batch.piece_scores.size > 0) mask_impossible(work, batch, sums, sums);
}

SweepParams sweep_batch(Workspace& work, const Batch& batch, const Scoring& scoring,
                        const Reference& reference, SemiringKind semiring, Array<const double> edge_costs) {
  const auto pieces = gather_pieces(work, batch, scoring, reference, batch.piece_scores);
  const Array<Arc> arcs = work.scratch<Arc>(2 * int64_t{batch.totals[kEdges]});
  const bool tag_with_edge = semiring == SemiringKind::kTropical || edge_costs.size > 0;
  // Each edge's whole score is written where the two sweeps will come across it.
  for_tiles<kEveryThread>(
      batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        tile.expect<kUsePiece, kSource, kTarget, kEdgeArc + kForward, kEdgeArc + kBackward, kGraphScore,
                    kGraphScoreLow>(lattice);
        const Links links = scoring.scores.given ? lattice.edge_pieces() : Links{};
        tile.sum(links, pieces.of(lattice), [&](int32_t edge, const Weight& sum) {
          const int32_t first_edge = lattice.rows(kEdges).begin;
          const auto [source, target, high, low] = read_together(
              lattice, {{kSource, edge}, {kTarget, edge}, {kGraphScore, edge}, {kGraphScoreLow, edge}});
          const auto [forward_node, backward_node, forward_arc, backward_arc] =
              read_together(lattice, {{kStateNode + kForward, source},
                                      {kStateNode + kBackward, target},
                                      {kEdgeArc + kForward, edge},
                                      {kEdgeArc + kBackward, edge}});
          double score = sum.score + scaled(scoring.graph_scale, ScoreColumn::whole(high, low));
          if (!scoring.scores.given)
            score += scaled(scoring.acoustic_scale, lattice.scores(kStoredScore)[edge]);
          if (scoring.word_penalty != 0 && lattice[kWord][edge] != 0) score += scoring.word_penalty;
          if (scoring.edge_scores.given) score += scoring.edge_scores(first_edge + edge);
          const int32_t tag = tag_with_edge ? first_edge + edge : static_cast<int32_t>(sum.cost);
          place_arc(lattice, kForward, arcs, forward_arc, {score, forward_node, tag});
          place_arc(lattice, kBackward, arcs, backward_arc, {score, backward_node, tag});
        });
      });
  const SweepParams params{.batch = batch,
                           .arcs = {arcs, edge_costs},
                           .nodes = work.scratch<Weight>(2 * int64_t{batch.totals[kStates]}),
                           .semiring = semiring,
                           .float64 = scoring.result_dtype() == DType::kFloat64};
  sweep(params, work.queue());
  return params;
}

void evaluate_edges(Workspace& work, const SweepParams& swept, EdgeQuantity quantity, Array<double> values) {
  const Arcs arcs = swept.arcs;
  const Array<const Weight> nodes = swept.nodes;
  for_tiles<kEveryThread>(
      swept.batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Array<const Arc> own_arcs = share_of(lattice, kBackward, kEdges, arcs.arcs);
        const Array<const Weight> before = share_of(lattice, kForward, kStates, nodes);
        // Edges mostly come in the order of their sources, so only their targets' weights are scattered.
        tile.expect<kSource, kEdgeArc + kBackward>(lattice);
        const Weight total = total_of(lattice, kForward, nodes);
        const Array<double> own = lattice.part(values, kEdges);
        tile.each([&](int32_t edge) {
          const auto [state, place] = read_together(lattice, {{kSource, edge}, {kEdgeArc + kBackward, edge}});
          const Arc arc = read_arc(own_arcs, place);
          const int32_t source = lattice[kStateNode + kForward][state];
          const Weight through = before[source] + arcs.weight(arc) + nodes[arc.node];
          double value = 0;
          if (arc.node >= 0 && through.score != -kInfinity && total.score != -kInfinity) {
            // Rounding could put a huge score above the total.
            const double posterior = std::exp(smaller(through.score - total.score, 0.0));
            value = posterior;
            if (quantity == EdgeQuantity::kCovariance) value = posterior * (through.cost - total.cost);
            if (quantity == EdgeQuantity::kExpectedCost && !std::isnan(posterior)) value = through.cost;
          }
          own.set(edge, value);
        });
      });
}

void mask_impossible(Workspace& work, const Batch& batch, Array<const double> from, Array<double> to) {
  const Array<const double> transitions = batch.piece_scores;
  for_tiles(
      batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const int32_t first = lattice.rows(kEdges).begin;
        tile.sum(lattice.edge_pieces(), lattice.part(transitions, kPieces), [&](int32_t edge, double sum) {
          to.set(first + edge, sum == -kInfinity ? 0.0 : from[first + edge]);
        });
      });
}

void spread_to_cells(Workspace& work, const Batch& batch, Array<const double> edges,
                     const CellValues& cells) {
  const Array<double> pieces = work.scratch<double>(batch.totals[kPieces]);
  for_tiles<kEveryThread>(
      batch, kPieces, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        if (lattice.pieces_are_cells()) return;
        const Array<double> own = lattice.part(pieces, kPieces);
        tile.sum(lattice.piece_edges(), lattice.part(edges, kEdges),
                 [&](int32_t piece, double sum) { own.set(piece, sum); });
      });
  for_tiles<kEveryThread>(
      batch, kCells, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const bool direct = lattice.pieces_are_cells();
        tile.expect<kCellJoinsNext, kPieceUserEnd, kCellHolderEnd, kCellFrame, kCellPdf>(lattice);
        const Links holders = direct ? lattice.piece_edges() : lattice.cell_pieces();
        const Array<const double> values =
            direct ? lattice.part(edges, kEdges) : lattice.part<const double>(pieces, kPieces);
        const Column joins = lattice[kCellJoinsNext];
        const auto finish = [&](int32_t cell, double sum) {
          const int32_t first_cell = lattice.rows(kCells).begin;
          const Array<int32_t> frame_ends = lattice.part(cells.frame_ends, kFrames);
          const auto [frame, next_frame, pdf] =
              read_together(lattice, {{kCellFrame, cell}, {kCellFrame, cell + 1}, {kCellPdf, cell}});
          // Every frame has a cell, and its last knows where they end.
          if (next_frame != frame || !lattice[kCellFrame].has(cell + 1))
            frame_ends.set(frame, first_cell + cell + 1);
          cells.pdfs.set(first_cell + cell, pdf);
          cells.values.set(first_cell + cell, sum);
        };
        // Cells that differ only in their phone are one entry of the scores, so each gets their sum.
        const auto entries = [&](int32_t cell) {
          int32_t first = cell;
          int32_t last = cell;
          while (joins[first - 1] != 0) --first;
          while (joins[last] != 0) ++last;
          return holders.span(first, last);
        };
        tile.sum(entries, holders.entries, values, finish);
      });
}

void scale_edges(Workspace& work, const Batch& batch, const ItemFactors& factors, double scale,
                 Array<const double> values, const Reals& result) {
  const Lists item_edges = batch.rows(kEdges);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const double factor = factors(item_edges.find(edge));
        result.set(edge, factor == 0 || values[edge] == 0 ? 0.0 : factor * scale * values[edge]);
      },
      result.sizes[0], work.queue());
}

}  // namespace torchext::lattice
