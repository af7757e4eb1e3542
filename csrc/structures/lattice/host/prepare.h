// Drafts one lattice on the host, where edges may have any number of frames.
#pragma once

#include <bit>
#include <span>
#include <vector>

#include "structures/lattice/draft.h"

namespace torchext::lattice {

using Span = std::span<const int32_t>;

// State 0 starts and the last state ends. Edge e covers frame_ends[e] - frame_ends[e - 1] frames.
struct Topology {
  int64_t states = 0;
  Span sources;
  Span targets;
  Span words;
  Span frame_ends;

  int32_t first_entry(size_t edge) const { return edge == 0 ? 0 : frame_ends[edge - 1]; }
  int32_t duration(size_t edge) const { return frame_ends[edge] - first_entry(edge); }
  void check() const;
};

struct Placement {
  std::span<int32_t> frames;  // by state; -1 where the start does not lead
  std::span<int32_t> levels;  // the most edges on a path from the start; -1 off the complete paths
};

// Raises for a cycle, or for paths of unequal length. Returns the most words on a path.
int32_t place_states(Workspace& work, const Topology& graph, const Placement& placed);

// A draft of one item, whose arrays the workspace holds.
struct HostDraft : Draft {
  Workspace& work;
  Facts own_facts;

  explicit HostDraft(Workspace& workspace) : work(workspace) { facts = {&own_facts, 1}; }

  int32_t rows(Table table) const { return tables[table].total; }
  void set_rows(Table table, int32_t count) { tables[table] = {{&ends_[table], 1}, ends_[table] = count}; }
  // Sets a column, and its table's rows.
  void put(Name name, Table table, Ints values) {
    set_rows(table, values.size);
    set(name, table, values);
  }
  void put(Name name, Table table, Span values) {
    put(name, table, Ints{values.data(), static_cast<int32_t>(values.size())});
  }
  Array<int32_t> add(Name name, Table table, int64_t count) {
    const Array<int32_t> values = work.scratch<int32_t>(count);
    put(name, table, values);
    return values;
  }

 private:
  int32_t ends_[kTableCount] = {};
};

// An entry for each frame of each edge. The last two may be empty.
struct FrameLists {
  Span pdfs;
  Span phones;
  Span labels;
};

// Cuts the edges into shared pieces, and links those to their cells.
void list_pieces(HostDraft& draft, const Topology& graph, const FrameLists& lists);

// A word lattice's edges as lists of units, and the HMMs that those name.
struct Units {
  Span ends;  // by edge
  Span names;
  Span frames;
  Span models;  // by name, like the next two
  Span phones;
  Span silent;      // not 0 if an edge that is this unit alone is never correct
  Span state_ends;  // by model, like matrix_starts
  Span matrix_starts;
  Span senones;

  // Checks the lists, and gives Topology::frame_ends.
  std::vector<int32_t> frame_ends() const;
};

// In place of list_pieces: each distinct unit becomes a piece, with every cell that it could use.
void list_units(HostDraft& draft, const Topology& graph, const Units& units);

// Derives each piece's edges from each edge's pieces.
void list_users(HostDraft& draft);

// Numbers distinct values in order of appearance.
template <class Value>
class Numbering {
 public:
  explicit Numbering(size_t most) : buckets_(std::bit_ceil(most + (most / 2) + 2), -1) {
    values_.reserve(most);
  }

  template <class Same>
  int32_t add(const Value& value, uint64_t hash, const Same& same) {
    constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
    const size_t mask = buckets_.size() - 1;
    for (size_t bucket = ((hash * kMultiplier) >> 32U) & mask;; bucket = (bucket + 1) & mask) {
      int32_t& number = buckets_[bucket];
      if (number < 0) {
        values_.push_back(value);
        return number = static_cast<int32_t>(values_.size()) - 1;
      }
      if (same(values_[number], value)) return number;
    }
  }

  const std::vector<Value>& values() const& { return values_; }
  std::vector<Value> values() && { return std::move(values_); }

 private:
  std::vector<int32_t> buckets_;
  std::vector<Value> values_;
};

}  // namespace torchext::lattice
