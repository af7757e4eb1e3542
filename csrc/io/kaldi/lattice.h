// Kaldi's Lattice and CompactLattice, binary and text.
#pragma once

#include "io/kaldi/objects.h"

namespace torchext::io {

struct Edges {
  std::vector<int32_t> sources;
  std::vector<int32_t> targets;
  std::vector<int32_t> words;
  std::vector<double> graph_scores;
  std::vector<double> acoustic_scores;
  // Edge e has the labels from frame_ends[e - 1] up to frame_ends[e].
  std::vector<int32_t> frame_ends;
  std::vector<int32_t> labels;
};

// The file's arcs in its order, then an edge for each final weight, in the order of the file's state
// numbers, into one added highest state. The start state has swapped numbers with state 0.
// Every state and label is in range; cycles and path lengths are not checked.
struct Lattice {
  int64_t num_states = 0;
  int64_t num_finals = 0;
  Edges edges;
};

// Reuses the memory of `lattice`.
void read_lattice(Input& input, const Labels& labels, Lattice& lattice);

}  // namespace torchext::io
