// From the outputs of a search to the arrays that Python gets.
#pragma once

#include "decode/search/job.h"

namespace torchext::decode {

struct Paths {
  Reals scores;  // [B]
  bool* reached_final;
  int64_t* word_lengths;
  int64_t* words;  // [B, most_words], like the next
  int64_t* word_frames;
  int64_t most_words;
};

// Waits for the GPU.
std::vector<int64_t> read_lengths(Workspace& work, const Indices& lengths);
void pad_pdfs(int64_t* pdfs, int64_t count, Queue queue);
void write_paths(const Graph& graph, Array<const Outcome> outcomes, const Paths& paths, Queue queue);

// The edges of all lattices, sorted by item, frame, graph state and arc.
//
// Every state of a lattice but the last has an edge that leaves it, so the edges also number the states.
struct SortedEdges {
  Lists item_edges;
  // Rows number the (item, frame) pairs. An item has one more than its length.
  Lists item_rows;
  int exit_bits;
  // A row, then an exit: a graph state plus one of its arcs, which so rises with both.
  Array<const uint64_t> keys;
  Array<const int32_t> graph_states;
  // The states before the edge's source and that source, over the whole batch.
  Array<const int32_t> states_so_far;
};

SortedEdges sort_edges(Workspace& work, const Graph& graph, Array<const Outcome> outcomes, Lists item_edges,
                       Lists item_rows);

// The fields of FrameLattices in torchext/structures. Phones and labels may be empty.
struct Lattices {
  Array<int32_t> state_counts, edge_counts, state_frames, sources, targets, words;
  Array<double> graph_scores, acoustic_scores;
  Array<int32_t> pdfs, phones, labels;
};

void write_lattices(const Graph& graph, const Acoustics& acoustics, Array<const Outcome> outcomes,
                    const SortedEdges& edges, const Lattices& lattices, Queue queue);

}  // namespace torchext::decode
