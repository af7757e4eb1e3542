// Global and local scores, by Gotoh's recurrence with a state for each way of entering a cell:
//
//   pair(i, j)       = best(i - 1, j - 1) + substitution(i, j)
//   across(i, j + 1) = max(across(i, j) - extend, max(pair, down)(i, j) - open)
//   down(i + 1, j)   = max(down(i, j) - extend, max(pair, across)(i, j) - open)
//   best(i, j)       = max(pair, across, down)(i, j)
//
// A gap opens only from the other two states, so a run is never split. Cells hold score - floor and are cut
// off at 0 (score_floor), which makes local alignment the same recurrence with other edges.
//
// Where opening a gap costs at least as much as extending one, splitting a run never pays, and both gaps may
// open from best(i, j). That is the short form.
#pragma once

#include "align/pairs.h"
#include "align/scoring.h"

namespace torchext::align {

struct ScoreParams : PairParams {
  Scoring scoring;
  int64_t sign = 1;           // -1 turns scores back into costs
  int32_t* chosen = nullptr;  // where the GPU notes its choice of cells, if the range of scores is not known

  // The cell `length` steps along an edge.
  TORCHEXT_HD int64_t edge(int64_t length, int64_t floor) const {
    return larger<int64_t>(scoring.edge(length) - floor, 0);
  }
  // `cell` is the last one, or in local alignment the largest.
  TORCHEXT_HD void write(const Pair& pair, int64_t cell, int64_t floor) const {
    const bool empty = pair.height == 0 || pair.width == 0;
    const int64_t score = empty ? scoring.edge(pair.height + pair.width) : cell + floor;
    results[pair.output] = pair.valid ? sign * score : kInvalidInteger;
  }
};

// Returns a cell's best, and moves `across` one column on and `down` one row. Cell may be a vector.
template <class Cell>
TORCHEXT_HD Cell gotoh(const Cell& pair, Cell& across, Cell& down, const Cell& open, const Cell& extend) {
  const Cell not_down = larger(pair, across);
  const Cell not_across = larger(pair, down);
  const Cell best = larger(not_down, down);
  across = larger<Cell>(across - extend, not_across - open);
  down = larger<Cell>(down - extend, not_down - open);
  return best;
}

template <class Cell>
struct alignas(2 * sizeof(Cell)) ScoreCarry {
  Cell best;
  Cell down;
};

void alignment_scores(const ScoreParams& params, Workspace& work);

}  // namespace torchext::align
