// A batch of lattices, reduced to the places where a path's words can change.
//
// A node is an item's start, a word, or the merge of two links. A link stands for a run of edges into states
// that have no other way in. Nodes are sorted into levels, and a link comes from an earlier level of its own
// item, even if the batch is damaged. docs/internals/words.md has the reasons.
#pragma once

#include "lattice/passes.h"

namespace torchext::lattice {

struct Link {
  double score = 0;
  int32_t node = -1;  // that it comes from
  int32_t edge = -1;  // the last of its edges, counted over the batch
  int32_t edges = 0;
  int32_t word = 0;  // of that edge. The others have none

  TORCHEXT_HD int32_t wordless_edges() const { return word != 0 ? edges - 1 : edges; }
};

struct Node {
  Link first;
  Link second;  // of a merge

  TORCHEXT_HD bool is_start() const { return first.node < 0; }
  TORCHEXT_HD bool is_merge() const { return second.node >= 0; }
};

struct Skeleton {
  Lists item_levels;
  Lists item_nodes;
  Lists levels;  // their nodes
  Array<const Node> nodes;
  Array<const Link> ends;            // by item: from node -1 if it has no path, or if its best score is NaN
  Array<const double> best_scores;   // by item
  Array<const int32_t> edge_before;  // within a link

  TORCHEXT_HD int32_t items() const { return ends.size; }
  TORCHEXT_HD bool has_path(int32_t item) const { return ends[item].node >= 0; }
  TORCHEXT_HD bool is_nan(int32_t item) const { return std::isnan(best_scores[item]); }

  // visit(a level's nodes), from the start on or from the end back.
  template <class Visit>
  TORCHEXT_DEVICE void each_level(int32_t item, Direction direction, const Visit& visit) const {
    const Range own = item_levels[item];
    for (int32_t step = 0; step < own.size(); ++step) {
      visit(levels[direction == kForward ? own.begin + step : own.end - 1 - step]);
    }
  }

  // From the last back.
  template <class Visit>
  TORCHEXT_DEVICE void each_edge(const Link& link, const Visit& visit) const {
    for (int32_t left = link.edges, edge = link.edge; left > 0; --left, edge = edge_before[edge]) visit(edge);
  }
};

// It waits for the number of nodes.
Skeleton scored_skeleton(Workspace& work, const Batch& batch, const Scoring& scoring);

// With scores of 0. It does not wait, so on the GPU `nodes` has spare entries at its end.
Skeleton bare_skeleton(Workspace& work, const Batch& batch);

// Probability flows back through a skeleton in whole units, this many to 1. Doubles add those without
// rounding, so that the order of atomic additions does not show.
constexpr double kWholeFlow = 0x1p52;

// Of two alternatives' log probabilities: the log of their sum, and the first one's share of it.
TORCHEXT_HD double log_sum(double a, double b) {
  const double peak = larger(a, b);
  return peak == -kInfinity ? peak : peak + std::log1p(std::exp(smaller(a, b) - peak));
}
TORCHEXT_HD double first_share(double a, double b) { return b == -kInfinity ? 1 : 1 / (1 + std::exp(b - a)); }

}  // namespace torchext::lattice
