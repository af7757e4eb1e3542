// The recurrence of score/score.h with sums of weights exp(score / temperature) in place of maxima.
//
// The gradient of a pair's similarity is the weight of the paths through that pair over the weight of all.
// A path's cost reads the same backwards, so the same sweep on the reversed sequences gives what follows a
// pair.
#pragma once

#include "align/pairs.h"

namespace torchext::align {

enum class Sweep : int8_t {
  kScore,
  kPrefixes,  // keeps the weight of the paths that end in each pair
  kSuffixes,  // runs backwards, and writes the gradient
};

struct SoftPair {
  int64_t item = 0;
  int32_t height = 0;
  int32_t width = 0;
  bool valid = false;
};

struct SoftParams {
  Reals similarity;
  Indices a_lengths;
  Indices b_lengths;
  FaultLog faults;
  bool local = false;
  double scale = 1;  // from scores to log2 weights
  double open = 0;   // log2 weights
  double extend = 0;
  Sweep sweep = Sweep::kScore;
  Reals scores;
  double* prefixes = nullptr;  // [B, La, Lb], as log2 weights
  double* totals = nullptr;
  Reals score_gradients;
  Reals gradient;  // flat

  TORCHEXT_HD int64_t count() const { return similarity.sizes[0]; }
  TORCHEXT_HD int32_t height() const { return static_cast<int32_t>(similarity.sizes[1]); }
  TORCHEXT_HD int32_t width() const { return static_cast<int32_t>(similarity.sizes[2]); }
  TORCHEXT_HD SoftPair pair(int64_t item) const {
    const int32_t down = checked_length(a_lengths, item, height(), 0, faults);
    const int32_t across = checked_length(b_lengths, item, width(), 1, faults);
    if (down < 0 || across < 0) return {item};
    return {item, down, across, true};
  }
  TORCHEXT_HD double edge(int32_t length) const {
    if (local) return -kInfinity;
    if (length <= 1) return length == 0 ? 0 : open;
    return open + ((length - 1) * extend);
  }
};

void soft_sweep(const SoftParams& params, Workspace& work);

}  // namespace torchext::align
