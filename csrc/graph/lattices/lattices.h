// From the best scores up to each state and onwards from it, to the edges of a whole batch's lattices.
//
// A node is a (frame, state) on a path within the beam. An item's lattice has these states: the start, the
// nodes by frame, the links, and the end. A link lies between two words of one arc or final entry. Its edges
// are those from the start, those from each node in turn, and one from each link.
#pragma once

#include <optional>

#include "core/workspace.h"
#include "graph/trellis.h"

namespace torchext::graph {

struct Node {
  int32_t item, t, state;
};

// Running totals by node, of what leaves the nodes.
struct Tallies {
  Array<int32_t> edges, links;
};

struct Beam {
  Trellis trellis;
  Array<double> floors;  // by item: the lowest score of a path that is kept

  // A bit for each state, in 32-bit words by item, then frame. With the running total of the bits that are
  // set, that gives a node's place in `nodes`.
  Array<uint32_t> marks;
  Array<int32_t> node_ends;
  Array<Node> nodes = {};
  Tallies tallies = {};
};

// Waits for the GPU. Gives the first item whose length or best score is bad, if there is one.
std::optional<Fault> first_bad_item(Workspace& work, const Trellis& trellis);

// Returns the number of nodes, or 2^31 - 1 if there are more, for which it waits.
int32_t mark_nodes(Workspace& work, const Trellis& trellis, double width, Beam& beam);

// Lists the nodes, and writes each item's counts. A count of 2^31 - 1 may stand for more.
void count_edges(Workspace& work, int32_t nodes, Beam& beam, Array<int32_t> state_counts,
                 Array<int32_t> edge_counts);

// The fields of FrameLattices, in torchext/structures/_build.py. The last two may be empty.
struct Lattices {
  Array<int32_t> state_counts, edge_counts, state_frames, sources, targets, words;
  Array<double> graph_scores, acoustic_scores;
  Array<int32_t> pdfs, phones, labels;
};

void write_edges(Workspace& work, const Beam& beam, const Lattices& out);

}  // namespace torchext::graph
