// The hypotheses of each sentence, in their own order. Kernels that follow these lists read a sentence's
// states once for all its hypotheses, and add gradients in a fixed order without atomics.
#pragma once

#include "attention/positions.h"

namespace torchext::attention {

// Without an index, hypothesis n alone is group n. With one, the hypotheses whose entry is bad form one more
// group, number B, whose extent is bad.
struct Groups {
  Positions positions;
  int64_t hypotheses = 0;
  const int32_t* ends = nullptr;     // [B]
  const int32_t* members = nullptr;  // [N]

  // Of the one array that holds `ends` and then `members`.
  int64_t entries() const { return positions.index.given ? positions.sentences + hypotheses : 0; }
  void place(const int32_t* lists) {
    ends = lists;
    members = positions.index.given ? lists + positions.sentences : nullptr;
  }

  TORCHEXT_HD int64_t count() const { return positions.sentences + (positions.index.given ? 1 : 0); }
  // Group g holds member(start(g)) up to, not including, member(start(g + 1)).
  TORCHEXT_HD int64_t start(int64_t group) const {
    if (!positions.index.given || group == 0) return group;
    return group > positions.sentences ? hypotheses : clamped<int64_t>(ends[group - 1], 0, hypotheses);
  }
  TORCHEXT_HD int64_t member(int64_t rank) const {
    return positions.index.given ? clamped<int64_t>(members[rank], 0, hypotheses - 1) : rank;
  }
};

}  // namespace torchext::attention
