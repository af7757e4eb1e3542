// Writes the tables of CTC graphs. For L labels, states 0 .. 2L stand for blank, label 1, blank, ... blank.
//
// Every item gets the room of the longest: 2L + 1 states with three arcs each, L + 1 segments and two final
// entries. Arcs that it lacks score -inf.
#pragma once

#include "core/workspace.h"
#include "graph/frames.h"
#include "structures/graph/layout.h"

namespace torchext::graph {

constexpr int kCtcMoves = 3;  // stay, step, skip
constexpr int32_t kNoLabel = std::numeric_limits<int32_t>::max();

struct Transcripts {
  Indices labels;  // [B, L]
  Indices counts;
  int32_t blank = 0;

  TORCHEXT_HD int32_t most() const { return static_cast<int32_t>(labels.sizes[1]); }
  TORCHEXT_HD bool has_bad_count(int32_t item) const { return !in_range(counts(item), most() + 1); }
  TORCHEXT_HD int32_t count(int32_t item) const {
    return has_bad_count(item) ? 0 : static_cast<int32_t>(counts(item));
  }
  // The blank for a bad label.
  TORCHEXT_HD int32_t label(int32_t item, int32_t position) const {
    const int64_t value = labels(item, position);
    return in_range(value, kNoLabel) ? static_cast<int32_t>(value) : blank;
  }
};

// With a deterministic denominator, each state stands for one of its states, and scores as that does. Without
// one, `denominator` has no graph.
void write_ctc_graphs(Workspace& work, const Transcripts& transcripts, const Graphs& denominator,
                      const Tables<int32_t, double>& out, FaultLog faults);

}  // namespace torchext::graph
