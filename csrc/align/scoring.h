// How alignments are scored, and how large a table's cells can become.
#pragma once

#include "core/views.h"

namespace torchext::align {

struct ScoreRange {
  int64_t lowest = 0;
  int64_t highest = 0;
};

// Scores are maximised; `open` and `extend` are costs.
struct Scoring {
  int64_t match = 0;
  int64_t mismatch = 0;
  int64_t open = 0;
  int64_t extend = 0;
  bool local = false;
  Indices matrix;  // by the row's symbol, then the column's
  ScoreRange range;
  bool range_known = true;  // false on the host while the matrix is only on the GPU

  TORCHEXT_HD int64_t substitution(int64_t row, int64_t column) const {
    if (matrix.given) return matrix(row, column);
    return row == column ? match : mismatch;
  }
  // The score of the cell `length` steps along the upper or the left edge.
  TORCHEXT_HD int64_t edge(int64_t length) const {
    return local || length == 0 ? 0 : -open - ((length - 1) * extend);
  }
};

// Cells hold score - floor, and never less than 0. No cell's best score is below the floor: in global
// alignment, two gaps reach any cell.
TORCHEXT_HD int64_t score_floor(const Scoring& scoring, int64_t height, int64_t width) {
  return scoring.local ? 0 : (-2 * scoring.open) - ((height + width) * scoring.extend);
}

// The largest cell plus the furthest that an intermediate value falls below 0 (docs/internals/align.md has
// the proof). It is a double so that it cannot overflow, and is exact wherever it is below 2^53.
TORCHEXT_HD double cell_span(const Scoring& scoring, int64_t height, int64_t width) {
  const auto open = static_cast<double>(scoring.open);
  const auto extend = static_cast<double>(scoring.extend);
  const double depth = scoring.local ? 0 : (2 * open) + (static_cast<double>(height + width) * extend);
  const double gain = larger(static_cast<double>(scoring.range.highest), 0.0);
  const double loss = larger(-static_cast<double>(scoring.range.lowest), 0.0);
  return depth + (gain * static_cast<double>(smaller(height, width) + 1)) + open + extend + loss;
}

// Wider spans are refused. The rest of 64 bits is room for the edges of the rows that fill a last strip.
constexpr double kWidestSpan = 0x1p55;

}  // namespace torchext::align
