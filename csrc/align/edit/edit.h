// Edit distance with unit costs, by Myers's bit-parallel recurrence.
//
// Neighbouring cells differ by -1, 0 or 1, so a bit a row in each of two words holds a column of the table.
// The distance is the upper right cell, which is the width, plus the differences down the last column.
#pragma once

#include "align/pairs.h"

namespace torchext::align {

struct EditParams : PairParams {
  int64_t scale = 1;

  TORCHEXT_HD void write(const Pair& pair, int64_t differences) const {
    results[pair.output] = pair.valid ? scale * (pair.width + differences) : kInvalidInteger;
  }
};

// A bit a row: whether its cell is 1 more, or 1 less, than the one above.
template <class Word>
struct Differences {
  Word more;
  Word less;
};

// 0 or 1: whether a cell is at most its left neighbour, and whether it is less. All along the upper edge,
// both are 0.
template <class Word>
struct Slope {
  Word not_more;
  Word less;

  static TORCHEXT_HD Slope unpacked(const Word& bits) { return {bits & 1, bits >> 1}; }
  TORCHEXT_HD Word packed() const { return not_more | (less << 1); }
};

// Moves kBits rows one column on. `equal` marks the rows whose symbol is the column's. It takes the slope of
// the cell above the rows, and returns that of the last row.
template <int kBits, class Word>
TORCHEXT_HD Slope<Word> advance(Differences<Word>& down, const Word& equal, const Slope<Word>& above) {
  const Word vertical = equal | down.less;
  const Word free = equal | above.less;
  const Word horizontal = (((free & down.more) + down.more) ^ down.more) | free;
  const Word not_more = ~down.less & (horizontal | down.more);
  const Word less = down.more & horizontal;
  const Word not_more_above = (not_more << 1) | above.not_more;
  const Word less_above = (less << 1) | above.less;
  down = {less_above | (~vertical & not_more_above), ~not_more_above & vertical};
  return {not_more >> (kBits - 1), less >> (kBits - 1)};
}

// The sum of the differences in the first `rows` bits.
TORCHEXT_HD int32_t sum_differences(uint64_t more, uint64_t less, int32_t rows) {
  if (rows <= 0) return 0;
  const uint64_t mask = ~uint64_t{0} >> larger(64 - rows, 0);
#ifdef __CUDA_ARCH__
  return __popcll(more & mask) - __popcll(less & mask);
#else
  return __builtin_popcountll(more & mask) - __builtin_popcountll(less & mask);
#endif
}

void edit_distances(const EditParams& params, Workspace& work);

}  // namespace torchext::align
