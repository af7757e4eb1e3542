// What CTC's loss and its alignment share. They need no graph's tables, since every CTC graph has one form.
//
// For U labels there are columns 0 .. U. Column u holds the blank before label u, and that label, which
// column U lacks. In a semiring, a frame with the scores x takes each column from
//
//   blank[u] to (blank[u] + label[u - 1]) * x[blank]
//   label[u] to (label[u] + blank[u] + label[u - 1], unless the two labels are equal) * x[label u]
//
// Before the first frame only blank[0] is possible, and after the last the total is blank[U] + label[U - 1].
#pragma once

#include "core/workspace.h"
#include "graph/frames.h"

namespace torchext::graph::ctc {

// A bad one has no frames and no labels.
struct Utterance {
  int32_t frames = 0;
  int32_t labels = 0;
  int32_t first = 0;  // its place among the entries of the targets
  bool is_bad = false;
};

// Its lengths and labels have been checked.
struct Problem {
  Reals scores;  // [B, T, V]
  int32_t blank = 0;
  Array<Utterance> items;
  Array<int32_t> labels;
  int32_t most_labels = 0;   // that an item could have
  int32_t usual_labels = 0;  // that few are likely to exceed

  TORCHEXT_HD int32_t frames() const { return static_cast<int32_t>(scores.sizes[1]); }

  // The blank stands for a label that the item lacks.
  TORCHEXT_HD int32_t label(const Utterance& item, int32_t u) const {
    return in_range(u, item.labels) ? labels.data[item.first + u] : blank;
  }
};

struct Given {
  Reals scores;
  Indices targets;  // [B, L], or one transcript after another
  bool padded = true;
  Indices input_lengths, target_lengths;
  int32_t blank = 0;
};

// The result belongs to `work`.
Problem checked(Workspace& work, const Given& given, FaultLog faults);

}  // namespace torchext::graph::ctc
