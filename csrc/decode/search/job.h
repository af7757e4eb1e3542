// What one launch of the search reads and writes. docs/internals/decode.md explains the method.
//
// A worker, which is a CPU thread or a GPU block, takes an item through all its frames and back. Its buffers
// have fixed sizes. If one is too small it gives the item up and says so, and `search` runs that item again.
#pragma once

#include <vector>

#include "core/workspace.h"
#include "decode/graph.h"

namespace torchext::decode {

// As many as a Lattice can have. It also bounds a best path's words.
constexpr int32_t kMostOutputs = 1 << 26;

struct Options {
  double beam = 0;
  int32_t max_active = 0;
  int32_t min_active = 0;  // at most max_active
  bool allow_partial = false;
  double acoustic_scale = 0;
  double graph_scale = 0;
  double word_penalty = 0;
  bool lattices = false;  // or else best paths
  double lattice_beam = 0;
};

// A way into a state. Of a frame's candidates for one state, only the best stays alive.
struct Candidate {
  double score;
  int32_t state;
  int32_t alive;
  int32_t arc;
  int32_t source;  // inverted if the arc is frameless
};

// Consecutive arcs that one thread follows, from the state of an entry in some list. In a crew, the thread
// stops at the end of a quad, or after one frameless arc.
struct alignas(16) Group {
  int32_t entry;
  int32_t state;
  int32_t begin;
  int32_t end;
};

// An active state. Its slack is how far the best whole path through it falls short of the best of all.
struct Token {
  double score;
  double slack;
  int32_t state;
};

// A token of an earlier frame. Best paths need its arc and source. Lattices and checkpoints need its score.
struct Stored {
  int32_t state;
  int32_t arc;
  int32_t source;

  TORCHEXT_HD static Stored scored(int32_t state, double score) {
    const auto bits = __builtin_bit_cast(uint64_t, score);
    return {state, static_cast<int32_t>(bits), static_cast<int32_t>(bits >> 32U)};
  }
  TORCHEXT_HD double score() const {
    return __builtin_bit_cast(double, (static_cast<uint64_t>(source) << 32U) | static_cast<uint32_t>(arc));
  }
};

// An edge of a lattice, or an arc of a best path that has a word. Edges come in any order, and words from the
// last to the first.
struct Output {
  int32_t frame;  // how many were consumed before it
  int32_t state;
  int32_t arc;  // the end of the state's arcs stands for its final score
};

struct Task {
  int32_t item = 0;
  int32_t length = 0;
  Range* spans = nullptr;  // [length + 1]: where each frame's tokens lie in the history
  Array<Output> outputs;
};

enum class Status : int8_t {
  kDone,
  kNoPath,
  kNotANumber,
  kBadLength,
  kCycle,
  kTooManyOutputs,
  // A buffer was too small.
  kCandidatesFull,  // or the groups
  kTokensFull,
  kHistoryFull,
  kOutputsFull,
};

struct Outcome {
  Status status = Status::kDone;
  bool reached_final = false;
  double score = 0;
  // The outputs. After kCandidatesFull or kTokensFull, the size that was needed; after kHistoryFull, that of
  // the largest frame.
  int32_t count = 0;
  const Output* outputs = nullptr;
};

struct Buffers {
  Array<Candidate> candidates;
  Array<Group> groups;  // more than candidates, and those no fewer than tokens
  Array<Token> active;
  Array<Token> later;
  Array<Quad<int32_t>> slots;  // table_quads(candidates.size)
  Array<double> row;           // [V]
  // The history is a list of pages: those that are reserved for this worker, and then some from the pool.
  Array<int32_t> pages;
  Range reserved;
};

// Enough for a table that is at most half full.
TORCHEXT_HD int32_t table_quads(int32_t entries) { return (entries / 2) + 16; }

struct Pool {
  Stored* entries = nullptr;
  int32_t page_bits = 0;
  Range pages;
  int32_t* taken = nullptr;
};

struct Job {
  Graph graph;
  Acoustics acoustics;
  Options options;
  // Longest first. Worker w starts with task w, and `taken` counts those that were handed out since.
  Array<const Task> tasks;
  int32_t* taken = nullptr;
  Array<const Buffers> workers;
  Pool pool;
  Outcome* outcomes = nullptr;  // for each task
  // [B, T]: what `units` has for each arc of the best paths that takes a frame.
  int64_t* pdfs = nullptr;
  const int32_t* units = nullptr;
};

// These two differ by device.
int64_t most_workers();
void run(const Job& job, Queue queue);

// Searches every item, with larger buffers where needed. `job` gives the graph, the scores, the options,
// `pdfs` and `units`. The outputs belong to `work`. A length that does not fit the scores gives kBadLength.
// The buffers take `memory` bytes, or more if one item needs that.
std::vector<Outcome> search(Workspace& work, Job job, const std::vector<int64_t>& lengths, int64_t memory);

}  // namespace torchext::decode
