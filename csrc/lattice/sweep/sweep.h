// The forward and backward recursions: a node's weight is the semiring's sum, over its incoming arcs, of
// the arc's weight extending that of the node it comes from. The plan makes both directions alike.
#pragma once

#include "math/semiring.h"
#include "structures/lattice/layout.h"

namespace torchext::lattice {

struct alignas(16) Arc {
  double score = -kInfinity;
  int32_t node = -1;  // that it comes from, counted over the whole batch
  int32_t tag = -1;   // the edge's correct frames, or its index
};

// On the GPU these move an arc whole. The compiler would make two trips, for its members' two types.
TORCHEXT_HD Arc read_arc(Array<const Arc> arcs, int32_t index) {
#ifdef __CUDA_ARCH__
  auto bits = __builtin_bit_cast(uint4, Arc{});
  if (arcs.has(index)) bits = __ldg(reinterpret_cast<const uint4*>(arcs.data + index));
  return __builtin_bit_cast(Arc, bits);
#else
  return arcs[index];
#endif
}
TORCHEXT_HD void write_arc(Array<Arc> arcs, int32_t index, const Arc& arc) {
#ifdef __CUDA_ARCH__
  if (arcs.has(index)) __stwb(reinterpret_cast<uint4*>(arcs.data + index), __builtin_bit_cast(uint4, arc));
#else
  arcs.set(index, arc);
#endif
}

// An arc's cost is its tag, or with `edge_costs` the entry that the tag names.
struct Arcs {
  Array<const Arc> arcs;
  Array<const double> edge_costs;

  TORCHEXT_HD Weight weight(const Arc& arc) const {
    return {arc.score, edge_costs.size > 0 ? edge_costs[arc.tag] : arc.tag};
  }
};

// A batch has room for two nodes a state and two arcs an edge: an item's forward ones, then its backward
// ones.
TORCHEXT_HD Range room_of(const Lattice& lattice, Direction direction, Table table) {
  const Range own = lattice.rows(table);
  const int32_t begin = own.begin + (direction == kForward ? own.begin : own.end);
  return {begin, begin + own.size()};
}

template <class T>
TORCHEXT_HD Array<T> share_of(const Lattice& lattice, Direction direction, Table table, Array<T> all) {
  const Range room = room_of(lattice, direction, table);
  return {all.data + room.begin, room.size()};
}

// A sweep goes from the first of these to the last. There are none without a complete path.
TORCHEXT_HD Range nodes_of(const Lattice& lattice, Direction direction) {
  const Range room = room_of(lattice, direction, kStates);
  return {room.begin, room.begin + smaller(lattice[kNodeArcEnd + direction].size, room.size())};
}

// The weight of all complete paths, once the sweep has run.
TORCHEXT_HD Weight total_of(const Lattice& lattice, Direction direction, Array<const Weight> weights) {
  const Range nodes = nodes_of(lattice, direction);
  const Weight total = nodes.size() > 0 ? weights[nodes.end - 1] : Weight{-kInfinity};
  return {resolved(total.score), total.cost};
}

// Writes edges as the arcs of one sweep.
class ArcWriter {
 public:
  struct Place {
    int32_t arc;
    int32_t node;
  };

  TORCHEXT_HD ArcWriter(const Lattice& lattice, Direction direction, Array<Arc> arcs)
      : tails_(lattice[direction == kForward ? kSource : kTarget]),
        state_nodes_(lattice[kStateNode + direction]),
        edge_arcs_(lattice[kEdgeArc + direction]),
        arcs_(share_of(lattice, direction, kEdges, arcs)),
        first_node_(room_of(lattice, direction, kStates).begin) {}

  TORCHEXT_HD Place place(int32_t edge) const {
    return {edge_arcs_[edge], static_cast<int32_t>(first_node_ + state_nodes_[tails_[edge]])};
  }
  TORCHEXT_HD void write(const Place& at, double score, int32_t tag) const {
    write_arc(arcs_, at.arc, {score, at.node, tag});
  }

 private:
  Column tails_;
  Column state_nodes_;
  Column edge_arcs_;
  Array<Arc> arcs_;
  uint32_t first_node_;
};

// One direction of one item.
struct Sweep {
  Range nodes;
  Range arcs;
  Column arc_ends;  // like the rounds' nodes, within the sweep
  Array<const int32_t> round_first_nodes;
  Array<const int32_t> round_shapes;

  TORCHEXT_HD Sweep(const Lattice& lattice, Direction direction)
      : nodes(nodes_of(lattice, direction)),
        arcs(room_of(lattice, direction, kEdges)),
        arc_ends(lattice[kNodeArcEnd + direction]),
        round_first_nodes(lattice.plain(kRoundFirstNode + direction)),
        round_shapes(lattice.plain(kRoundShape + direction)) {}

  // From an entry of arc_ends to a position among the batch's arcs.
  TORCHEXT_HD int32_t arc_at(int32_t end) const { return arcs.begin + clamped(end, 0, arcs.size()); }
};

struct SweepParams {
  Batch batch;
  Arcs arcs;
  Array<Weight> nodes;
  SemiringKind semiring = SemiringKind::kLog;
  bool float64 = false;  // for exp and log

  // The best path needs the backward sweeps only.
  TORCHEXT_HD int32_t count() const { return (semiring == SemiringKind::kTropical ? 1 : 2) * batch.items; }
  TORCHEXT_HD Sweep operator[](int32_t task) const {
    const int32_t index = semiring == SemiringKind::kTropical ? (2 * task) + 1 : task;
    return {Lattice(batch, index / 2), index % 2 == 0 ? kForward : kBackward};
  }
};

void sweep(const SweepParams& params, Queue queue);

}  // namespace torchext::lattice
