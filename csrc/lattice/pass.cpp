// From the network's scores to the sweeps, and from the sweeps back to cells.
#include "lattice/passes.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

// On the CPU nearly every cell is a cache miss, so its score is asked for this many cells early.
[[maybe_unused]] constexpr int32_t kCellsAhead = 32;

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
  for_tiles(
      batch, kCells, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const int32_t item = lattice.item();
        const int32_t length = lattice.rows(kFrames).size();
        const int32_t first_cell = lattice.rows(kCells).begin;
        const Column frames = lattice[kCellFrame];
        const Column pdfs = lattice[kCellPdf];
        const Column phones = lattice[kCellPhone];
        const Array<Weight> weights = lattice.part(cells, kCells);
        [[maybe_unused]] const int64_t bytes = score_bytes;
        tile.each([&](int32_t cell) {
#ifndef __CUDACC__
          const int64_t later =
              scoring.scores.offset(item, frames[cell + kCellsAhead], pdfs[cell + kCellsAhead]);
          __builtin_prefetch(static_cast<const char*>(scoring.scores.data) + (later * bytes));
#endif
          const int32_t t = frames[cell];
          const int32_t pdf = pdfs[cell];
          const double score = scoring.acoustic(item, t, pdf, first_cell + cell);
          const auto verdict = reference.judge(item, t, length, pdf, phones[cell]);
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
  for_tiles(
      batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Links links = scoring.scores.given ? lattice.edge_pieces() : Links{};
        tile.sum(links, pieces.of(lattice), [&](int32_t edge, const Weight& sum) {
          const int32_t first_edge = lattice.rows(kEdges).begin;
          const ArcWriter forward(lattice, kForward, arcs);
          const ArcWriter backward(lattice, kBackward, arcs);
          const ScoreColumn graph_scores = lattice.scores(kGraphScore);
          const ArcWriter::Place onward = forward.place(edge);
          const ArcWriter::Place back = backward.place(edge);
          double score = sum.score + scaled(scoring.graph_scale, graph_scores[edge]);
          if (!scoring.scores.given)
            score += scaled(scoring.acoustic_scale, lattice.scores(kStoredScore)[edge]);
          if (scoring.word_penalty != 0 && lattice[kWord][edge] != 0) score += scoring.word_penalty;
          if (scoring.edge_scores.given) score += scoring.edge_scores(first_edge + edge);
          const int32_t tag = tag_with_edge ? first_edge + edge : static_cast<int32_t>(sum.cost);
          forward.write(onward, score, tag);
          backward.write(back, score, tag);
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
  for_tiles(
      swept.batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Array<const Arc> own_arcs = share_of(lattice, kForward, kEdges, arcs.arcs);
        const Array<const Weight> onward = share_of(lattice, kBackward, kStates, nodes);
        const Column edge_arcs = lattice[kEdgeArc + kForward];
        const Column targets = lattice[kTarget];
        const Column state_nodes = lattice[kStateNode + kBackward];
        const Weight total = total_of(lattice, kForward, nodes);
        const Array<double> own = lattice.part(values, kEdges);
        tile.each([&](int32_t edge) {
          const int32_t target = state_nodes[targets[edge]];
          const Arc arc = own_arcs[edge_arcs[edge]];
          const Weight through = nodes[arc.node] + arcs.weight(arc) + onward[target];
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
  for_tiles(
      batch, kPieces, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        if (lattice.pieces_are_cells()) return;
        const Array<double> own = lattice.part(pieces, kPieces);
        tile.sum(lattice.piece_edges(), lattice.part(edges, kEdges),
                 [&](int32_t piece, double sum) { own.set(piece, sum); });
      });
  for_tiles(
      batch, kCells, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const bool direct = lattice.pieces_are_cells();
        const Links holders = direct ? lattice.piece_edges() : lattice.cell_pieces();
        const Array<const double> values =
            direct ? lattice.part(edges, kEdges) : lattice.part<const double>(pieces, kPieces);
        const Column joins = lattice[kCellJoinsNext];
        const auto finish = [&](int32_t cell, double sum) {
          const Column frames = lattice[kCellFrame];
          const int32_t first_cell = lattice.rows(kCells).begin;
          const Array<int32_t> frame_ends = lattice.part(cells.frame_ends, kFrames);
          const int32_t frame = frames[cell];
          // Every frame has a cell, and its last knows where they end.
          if (frames.get(cell + 1, -1) != frame) frame_ends.set(frame, first_cell + cell + 1);
          cells.pdfs.set(first_cell + cell, lattice[kCellPdf][cell]);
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
