// Each item's best path: its score, pdfs and words, and a 1 on each of its edges and cells.
#pragma once

#include "lattice/passes.h"

namespace torchext::lattice {

// The words, their frames and the marks start as zeros.
struct BestPaths {
  Reals scores;
  int64_t frames = 0;
  int64_t* pdfs = nullptr;   // [B, frames]
  int64_t* words = nullptr;  // [B, most_words], like the next
  int64_t* word_frames = nullptr;
  int64_t* word_lengths = nullptr;
  Array<double> edge_marks;
  CellValues cell_marks;
  Array<double> weights;  // as in ItemFactors
};

void find_best_paths(Workspace& work, const Batch& batch, const Scoring& scoring, const BestPaths& out);

}  // namespace torchext::lattice
