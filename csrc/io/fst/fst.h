// What lattices and graphs share: OpenFst's binary header, its costs, and the states of its text.
#pragma once

#include "io/input.h"

namespace torchext::io {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct FstHeader {
  std::string fst_type;
  std::string arc_type;
  int32_t version = 0;
  int32_t flags = 0;
  // -1 if there is none.
  int64_t start = -1;
  int64_t num_states = 0;
  // Vector FSTs leave this at 0.
  int64_t num_arcs = 0;
};

// Reads the header from its magic number on, and skips any symbol tables.
FstHeader read_fst_header(Input& input, int64_t most_states = kMostStates);
[[noreturn]] void wrong_type(const FstHeader& header, const char* expected);
void check_vector_version(const FstHeader& header);

// For each state of a binary FST, with the number of arcs before it.
inline void check_state_is_used(int64_t state, int64_t arcs) {
  require(state < 2 * arcs + kMostUnusedStates, "the first ", state, " states have ", arcs,
          " arcs: more than ", kMostUnusedStates, " states are unused");
}

inline double checked_cost(double cost) {
  require(cost > -kInfinity, "expected a cost that is a number or +infinity, got ", cost);
  return cost;
}

// Checks the state numbers on the lines of a text FST.
class TextStates {
 public:
  // `noun` names the object in messages.
  explicit TextStates(const char* noun, int64_t most = kMostStates) : noun_(noun), most_(most) {}

  // Each line has one source, and the first is the start.
  int32_t source(int64_t number);
  int32_t target(int64_t number);

  // -1 if there was no line.
  int32_t start() const { return start_; }
  // The highest state, plus one.
  int32_t count() const;
  // Refuses an archive's entry that seems to be cut off. `input` is at the end of its lines.
  void check_entry_end(Input& input, bool has_finals) const;
  // Refuses a whole file that seems to be cut off. It ends inside a line, which `source` has not seen.
  void check_unfinished_line() const;

 private:
  const char* noun_;
  int64_t most_;
  int64_t lines_ = 0;
  int32_t start_ = -1;
  int32_t highest_ = 0;
  int32_t highest_source_ = 0;
  // The runs of lines that share a source.
  int32_t last_source_ = -1;
  int64_t runs_ = 0;
};

}  // namespace torchext::io
