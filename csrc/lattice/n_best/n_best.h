// Each item's n best distinct word sequences, and the best path of each.
#pragma once

#include "lattice/skeleton/skeleton.h"

namespace torchext::lattice {

// A word sequence that leads to a node.
struct alignas(16) Candidate {
  double score = -kInfinity;
  int32_t history = 0;  // equal within an item just if the words are
  int32_t origin = 0;   // twice its rank in the list that it came from, plus 1 for a merge's second link
};

// Each node's best candidates, best first.
struct Rankings {
  Skeleton skeleton;
  int32_t n = 0;
  Array<Candidate> candidates;
  Array<Range> lists;  // by node
};

// It waits.
Rankings rank_sequences(Workspace& work, const Skeleton& skeleton, int32_t n);

// Each has B * n entries.
struct Hypotheses {
  Array<double> scores;
  Array<int64_t> word_lengths;
  Array<int32_t> path_ends;  // of the lists of edges, which are empty unless paths are wanted
};

struct HypothesisSizes {
  int32_t most_words = 0;
  int32_t edges = 0;
};

// Fills in the hypotheses, and waits for what they need.
HypothesisSizes measure_hypotheses(Workspace& work, const Rankings& rankings, bool want_paths,
                                   const Hypotheses& out);

// `words` is [B * n, most_words], and starts as zeros.
void trace_hypotheses(Workspace& work, const Rankings& rankings, const Hypotheses& measured, int64_t* words,
                      int32_t most_words, Array<int32_t> path_edges);

// Adds grad[item, rank] to the edges of that path in `sums`, which starts as zeros. Those of an item whose
// score is NaN become NaN.
void spread_to_paths(Workspace& work, const Batch& batch, const Reals& grad, const Reals& scores,
                     const Lists& paths, Array<const int32_t> path_edges, Array<double> sums);

}  // namespace torchext::lattice
