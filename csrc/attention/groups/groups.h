// The hypotheses of each sentence, in their own order. Kernels that follow these lists read a sentence's
// states once for all its hypotheses, and add gradients in a fixed order without atomics.
#pragma once

#include "attention/positions.h"
#include "parallel/partial_sums.h"

namespace torchext::attention {

// Hypotheses with a bad index form one more group, number B, whose extent is bad.
struct Groups {
  Positions positions;
  int64_t hypotheses = 0;
  const int32_t* starts = nullptr;  // [B + 2]; without an index, hypothesis n alone is group n
  const int32_t* order = nullptr;   // [N]

  TORCHEXT_HD int64_t count() const { return positions.sentences + (starts == nullptr ? 0 : 1); }
  // Group g holds member(start(g)) up to, not including, member(start(g + 1)).
  TORCHEXT_HD int64_t start(int64_t group) const { return starts == nullptr ? group : starts[group]; }
  TORCHEXT_HD int64_t member(int64_t rank) const { return starts == nullptr ? rank : order[rank]; }
};

void sort_hypotheses(const Positions& positions, int32_t hypotheses, int32_t* starts, int32_t* order,
                     Workspace& work);

}  // namespace torchext::attention
