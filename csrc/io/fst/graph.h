// OpenFst's graphs: vector and const, binary and text.
#pragma once

#include <optional>

#include "io/kaldi/objects.h"

namespace torchext::io {

// An arc as the file has it, or a final weight, which has only a source and a score.
struct FstArc {
  int32_t source = 0;
  int32_t target = 0;
  int32_t label = 0;
  int32_t word = 0;
  double score = 0;
};

// Every state and label is in range, and a state has at most one final weight.
struct Fst {
  int32_t num_states = 0;
  int32_t start = 0;
  // Those with a label, those without, and the final weights.
  std::vector<FstArc> arcs;
  std::vector<FstArc> frameless;
  std::vector<FstArc> finals;
};

// Arcs or final weights, each joined to a route of frameless arcs before it. They are in order of source.
struct Folded {
  std::vector<int32_t> sources;
  std::vector<int32_t> targets;
  std::vector<int32_t> labels;
  std::vector<double> scores;
  // Entry e has the words from word_ends[e - 1] up to word_ends[e].
  std::vector<int32_t> word_ends;
  std::vector<int32_t> words;
};

struct Graph {
  int32_t num_states = 0;
  int32_t start = 0;
  Folded arcs;
  Folded finals;
};

struct FstOptions {
  // Whether text has one label an arc. If this is not given, the lines must show it.
  std::optional<bool> acceptor;
  int64_t most_states = kMostStates;
  int64_t most_arcs = kMostEdges;
};

// At the start of a file it reads all of the file, and elsewhere one entry of an archive.
Fst read_fst(Input& input, const Labels& labels, const FstOptions& options);

// The same states and paths, without frameless arcs. Refuses a cycle of them, and too many routes.
Graph fold(Fst fst);

}  // namespace torchext::io
