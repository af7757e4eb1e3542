// The forward and backward recursions: a node's weight is the semiring's sum, over its incoming arcs, of
// the arc's weight extending that of the node it comes from. The tables make both directions alike.
#pragma once

#include "lattice/batch/layout.h"
#include "math/semiring.h"

namespace torchext::lattice {

struct alignas(16) Arc {
  double score = -kInfinity;
  int32_t node = -1;
  int32_t tag = -1;  // the edge's correct frames, or its index
};

// An arc's cost is its tag, or with `edge_costs` the entry that the tag names.
struct Arcs {
  Array<const Arc> arcs;
  Array<const double> edge_costs;

  TORCHEXT_HD Weight weight(const Arc& arc) const {
    return {arc.score, edge_costs.size > 0 ? edge_costs[arc.tag] : arc.tag};
  }
};

// One direction of one item: sweep 2b is item b's forward one, and 2b + 1 its backward one.
struct Sweep {
  Range nodes;
  Range rounds;

  TORCHEXT_HD Sweep(const Items& items, int32_t index)
      : nodes(items.nodes[index / 2]), rounds(items.rounds[index / 2]) {
    const int32_t middle = nodes.begin + (nodes.size() / 2);
    const int32_t middle_round = clamped(items.forward_round_end[index / 2], rounds.begin, rounds.end);
    const bool forward = index % 2 == 0;
    nodes = forward ? Range{nodes.begin, middle} : Range{middle, nodes.end};
    rounds = forward ? Range{rounds.begin, middle_round} : Range{middle_round, rounds.end};
  }

  // The weight of all complete paths, once the sweep has run.
  TORCHEXT_HD Weight total(Array<const Weight> weights) const {
    return nodes.size() > 0 ? weights[nodes.end - 1] : Weight{-kInfinity};
  }
};

struct SweepParams {
  Items items;
  Rounds rounds;
  Lists node_arcs;
  Arcs arcs;
  Array<Weight> nodes;
  SemiringKind semiring = SemiringKind::kLog;
  bool float64 = false;  // for exp and log

  // The best path needs the backward sweeps only.
  TORCHEXT_HD int32_t count() const { return (semiring == SemiringKind::kTropical ? 1 : 2) * items.count(); }
  TORCHEXT_HD Sweep operator[](int32_t task) const {
    return {items, semiring == SemiringKind::kTropical ? (2 * task) + 1 : task};
  }
};

void sweep(const SweepParams& params, Queue queue);

}  // namespace torchext::lattice
