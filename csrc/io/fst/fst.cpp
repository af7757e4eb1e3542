#include "io/fst/fst.h"

#include "io/kaldi/objects.h"

namespace torchext::io {
namespace {

constexpr int32_t kSymbolTableMagic = 2125658996;
constexpr int32_t kHasInputSymbols = 1;
constexpr int32_t kHasOutputSymbols = 2;

std::string read_string(Input& input) {
  std::vector<char> letters;
  input.append(letters, in_range(input.read<int32_t>(), 0, kMostLineBytes, "the length of a name"));
  return {letters.begin(), letters.end()};
}

void skip_symbol_table(Input& input) {
  require(input.read<int32_t>() == kSymbolTableMagic, "the header promises a symbol table, and none follows");
  read_string(input);
  input.read<int64_t>();  // the next free id
  for (int64_t left = in_range(input.read<int64_t>(), 0, kMostSymbols, "a number of symbols"); left > 0;
       --left) {
    require(!read_string(input).empty(), "an empty symbol");
    input.read<int64_t>();
  }
}

}  // namespace

FstHeader read_fst_header(Input& input, int64_t most_states) {
  input.forget_lines();
  require(input.accept(kFstMagic), "expected a binary FST");
  FstHeader header;
  header.fst_type = read_string(input);
  header.arc_type = read_string(input);
  header.version = input.read<int32_t>();
  header.flags = input.read<int32_t>();
  input.read<uint64_t>();  // properties
  header.start = input.read<int64_t>();
  header.num_states = in_range(input.read<int64_t>(), 0, most_states - 1, "a number of states");
  in_range(header.start, -1, header.num_states - 1, "a start state");
  header.num_arcs = input.read<int64_t>();
  if ((header.flags & kHasInputSymbols) != 0) skip_symbol_table(input);
  if ((header.flags & kHasOutputSymbols) != 0) skip_symbol_table(input);
  return header;
}

void wrong_type(const FstHeader& header, const char* expected) {
  const char* hint = "";
  if (header.fst_type == "vector") {
    if (header.arc_type == "standard" || header.arc_type == "log") hint = " (graphs are for read_graphs)";
    if (header.arc_type.find("lattice") != std::string::npos) hint = " (lattices are for read_lattices)";
  }
  fail("expected ", expected, ", got an FST of type ", quoted(header.fst_type), " with ",
       quoted(header.arc_type), " arcs", hint);
}

void check_vector_version(const FstHeader& header) {
  require(header.version == 2, "expected version 2 of the vector FST format, got ", header.version);
}

int32_t TextStates::source(int64_t number) {
  const int32_t state = target(number);
  if (lines_++ == 0) start_ = state;
  highest_source_ = std::max(highest_source_, state);
  if (state != last_source_) ++runs_;
  last_source_ = state;
  return state;
}

int32_t TextStates::target(int64_t number) {
  const auto state = static_cast<int32_t>(in_range(number, 0, most_ - 2, "a state"));
  highest_ = std::max(highest_, state);
  return state;
}

int32_t TextStates::count() const {
  require(highest_ < 2 * lines_ + kMostUnusedStates, "a ", noun_, " of ", lines_, " lines has the state ",
          highest_, ": more than ", kMostUnusedStates, " state numbers are unused");
  return highest_ + 1;
}

void TextStates::check_entry_end(Input& input, bool has_finals) const {
  // The closing empty line may be missing. But Kaldi gives every state a line, in order, so a file that
  // stops before the highest one has lost its end.
  require(lines_ == 0 || input.peek() != Input::kEnd || (highest_source_ == highest_ && has_finals),
          "the file ends before the ", noun_, "'s last state and its closing empty line: it is cut off");
}

// fstprint gives every state its lines, in order. A graph that was typed may lack its last line ending too,
// and have dead ends, but not so many after so long a run.
void TextStates::check_unfinished_line() const {
  constexpr int64_t kLeastRuns = 64;
  constexpr int64_t kMostDeadEnds = 16;
  const bool is_printed = runs_ >= kLeastRuns && runs_ == highest_source_ + 1;
  require(!is_printed || highest_ - highest_source_ <= kMostDeadEnds,
          "the file ends inside a line, after state ", highest_source_,
          ", but its arcs lead as far as state ", highest_, ": it is cut off");
}

}  // namespace torchext::io
