// The passes that the lattice operators are put together from. Their arrays have the rows of a whole batch.
#pragma once

#include "core/workspace.h"
#include "lattice/cell_values.h"
#include "lattice/reference.h"
#include "lattice/scoring.h"
#include "lattice/sweep/sweep.h"
#include "math/loss_reduction.h"

namespace torchext::lattice {

// Reads each cell's score once. A Weight's cost counts correct frames.
Array<const Weight> gather_cells(Workspace& work, const Batch& batch, const Scoring& scoring,
                                 const Reference& reference);

// Each edge's acoustic score alone.
void gather_edges(Workspace& work, const Batch& batch, const Scoring& scoring, bool transitions,
                  Array<double> sums);

// Gathers and sweeps. An arc is tagged with its correct frames, or with its edge if the semiring is tropical
// or `edge_costs` has entries.
SweepParams sweep_batch(Workspace& work, const Batch& batch, const Scoring& scoring,
                        const Reference& reference, SemiringKind semiring,
                        Array<const double> edge_costs = {});

// With P an edge's posterior, A the expected cost of all paths and Ae that of the paths through the edge.
enum class EdgeQuantity : int8_t {
  kPosterior,     // P: the derivative of the log partition by the edge's score
  kCovariance,    // P (Ae - A): the derivative of A
  kExpectedCost,  // Ae
};

// 0 for an edge that no path of finite score uses.
void evaluate_edges(Workspace& work, const SweepParams& swept, EdgeQuantity quantity, Array<double> values);

// Zeroes the values of a word lattice's edges that could not be aligned: those cover no cells.
void mask_impossible(Workspace& work, const Batch& batch, Array<const double> from, Array<double> to);

// Sums edge values over pieces, and those over cells. It fills in all of `cells`.
void spread_to_cells(Workspace& work, const Batch& batch, Array<const double> edges, const CellValues& cells);

// The gradient of edge scores: each value times its item's factor.
void scale_edges(Workspace& work, const Batch& batch, const ItemFactors& factors, double scale,
                 Array<const double> values, const Reals& result);

}  // namespace torchext::lattice
