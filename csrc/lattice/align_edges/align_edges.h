// Aligns the units of word lattices, which links their pieces to cells.
#pragma once

#include "lattice/passes.h"

namespace torchext::lattice {

// Batch's arrays of the same names, to be filled in.
struct Aligned {
  Array<int32_t> slot_cells;
  Array<int32_t> holder_pieces;
  Array<double> piece_scores;
};

void align_units(Workspace& work, const Batch& batch, const Scoring& scoring, Array<const double> transitions,
                 const Aligned& out);

}  // namespace torchext::lattice
