#include "io/fst/graph.h"

#include <array>
#include <utility>

#include "io/fst/fst.h"

namespace torchext::io {
namespace {

constexpr const char* kGraphKind = "a graph";

void add_arc(Fst& fst, const FstArc& arc, int64_t most) {
  require(std::ssize(fst.arcs) + std::ssize(fst.frameless) < most, "more than ", most, " arcs");
  require(arc.label != 0 || arc.source != arc.target, "a cycle of frameless arcs: state ", arc.source,
          " has a loop with input label 0");
  (arc.label == 0 ? fst.frameless : fst.arcs).push_back(arc);
}

int32_t checked_label(const Labels& labels, int64_t label) { return label == 0 ? 0 : labels.checked(label); }

int32_t checked_word(int64_t word) {
  return static_cast<int32_t>(in_range(word, 0, kLargestId, "a word id"));
}

// Subtraction, unlike negation, never gives -0.
double score_of(double cost) { return 0 - checked_cost(cost); }

bool is_impossible(const FstArc& arc) { return arc.score == -kInfinity; }

class BinaryGraphReader {
 public:
  BinaryGraphReader(Input& input, const Labels& labels, const FstOptions& options)
      : input_(input),
        labels_(labels),
        options_(options),
        header_(read_fst_header(input, options.most_states)) {}

  Fst read() {
    const bool constant = header_.fst_type == "const";
    if (!(constant || header_.fst_type == "vector") ||
        !(header_.arc_type == "standard" || header_.arc_type == "log")) {
      wrong_type(header_, "a vector or const FST with standard or log arcs");
    }
    fst_.num_states = static_cast<int32_t>(header_.num_states);
    fst_.start = static_cast<int32_t>(header_.start);
    if (constant) {
      read_const();
    } else {
      read_vector();
    }
    return header_.start < 0 ? Fst() : std::move(fst_);
  }

 private:
  void read_vector() {
    check_vector_version(header_);
    for (int32_t state = 0; state < fst_.num_states; ++state) {
      check_state_is_used(state, std::ssize(fst_.arcs) + std::ssize(fst_.frameless));
      final_weight(state);
      arcs(state, in_range(input_.read<int64_t>(), 0, options_.most_arcs, "a number of arcs"));
    }
  }

  void read_const() {
    in_range(header_.version, 1, 2, "a version of the const FST format");
    in_range(header_.num_arcs, 0, options_.most_arcs, "a number of arcs");
    skip_padding();
    std::vector<uint32_t> counts;
    int64_t total = 0;
    for (int32_t state = 0; state < fst_.num_states; ++state) {
      check_state_is_used(state, total);
      final_weight(state);
      const auto first = input_.read<uint32_t>();
      require(first == total, "expected the arcs of state ", state, " to start at ", total, ", got ", first);
      counts.push_back(input_.read<uint32_t>());
      total += in_range(counts.back(), 0, header_.num_arcs - total, "a number of arcs");
      input_.read<uint64_t>();  // how many of the labels are 0
    }
    require(total == header_.num_arcs, "the header promises ", header_.num_arcs,
            " arcs, and the states have ", total);
    skip_padding();
    for (int32_t state = 0; const uint32_t count : counts) arcs(state++, count);
  }

  void skip_padding() {
    constexpr int32_t kIsAligned = 4;
    constexpr int64_t kAlignment = 16;
    if ((header_.flags & kIsAligned) != 0 || header_.version == 1) {
      input_.skip((kAlignment - input_.position() % kAlignment) % kAlignment);
    }
  }

  void final_weight(int32_t state) {
    const FstArc weight{.source = state, .score = score_of(input_.read<float>())};
    if (!is_impossible(weight)) fst_.finals.push_back(weight);
  }

  void arcs(int32_t source, int64_t count) {
    for (; count > 0; --count) {
      FstArc arc{.source = source};
      arc.label = checked_label(labels_, input_.read<int32_t>());
      arc.word = checked_word(input_.read<int32_t>());
      arc.score = score_of(input_.read<float>());
      arc.target =
          static_cast<int32_t>(in_range(input_.read<int32_t>(), 0, fst_.num_states - 1, "a next state"));
      add_arc(fst_, arc, options_.most_arcs);
    }
  }

  Input& input_;
  const Labels& labels_;
  const FstOptions& options_;
  FstHeader header_;
  Fst fst_;
};

class TextGraphReader {
 public:
  TextGraphReader(Input& input, const Labels& labels, const FstOptions& options)
      : input_(input), labels_(labels), options_(options), acceptor_(options.acceptor) {}

  Fst read_file() {
    input_.skip_blank();
    require(input_.peek() != Input::kEnd, "expected a graph, got an empty file");
    if (input_.peek() < '0' || input_.peek() > '9') {
      fail("expected a binary FST or a state's number, got ", quoted(input_.word()),
           " (an archive, whose graphs have keys, is for read_graphs)");
    }
    for (; input_.peek() != Input::kEnd; input_.skip_blank()) line();
    return finish();
  }

  Fst read_entry() {
    if (!input_.at_line_end()) {
      wrong_kind(input_, false,
                 "a graph, which starts on the line after its key (one with no key is for read_graph)");
    }
    if (input_.peek() == Input::kEnd) input_.cut_off();
    for (input_.end_line(); !input_.at_line_end(); input_.end_line()) line();
    states_.check_entry_end(input_, !fst_.finals.empty());
    return finish();
  }

 private:
  static int64_t label(std::string_view field, const char* what) {
    try {
      return to_integer(field, what);
    } catch (const std::invalid_argument& error) {
      fail(error.what(), " (use fstprint with --numeric)");
    }
  }

  // Three fields, or a fourth that is no label, show an acceptor, and five a transducer. Until then four
  // whole numbers are taken as a transducer's.
  void settle_kind(size_t count) {
    const bool has_word =
        count > 3 && std::ranges::all_of(fields_[3], [](char c) { return c >= '0' && c <= '9'; });
    const bool is_name = count == 4 && !has_word &&
                         fields_[3].find_first_of("0123456789") == std::string::npos &&
                         fields_[3] != "Infinity" && fields_[3] != "inf";
    if (count == 4 && (has_word || is_name)) return;
    const bool acceptor = count < 5;
    if (acceptor_) {
      require(*acceptor_ == acceptor, "expected ",
              *acceptor_ ? "`source target label [cost]`, as in an acceptor"
                         : "`source target input output [cost]`",
              ", got ", count, " fields", count == 4 ? ", of which the last is no label" : "");
      return;
    }
    acceptor_ = acceptor;
    if (!acceptor) return;
    // A transducer that is cut inside its last line looks the same.
    if (input_.peek() == Input::kEnd && count == 3 && !(fst_.arcs.empty() && fst_.frameless.empty()))
      input_.cut_off();
    for (auto* arcs : {&fst_.arcs, &fst_.frameless}) {
      for (FstArc& arc : *arcs) arc.score = score_of(std::exchange(arc.word, arc.label));
    }
  }

  // `state`, `source target label` or `source target input output`, then perhaps a cost.
  void line() {
    size_t count = 0;
    for (; !input_.at_line_end(); ++count) {
      if (count == fields_.size()) fail("expected the line to end after a cost, got ", quoted(input_.word()));
      fields_.at(count) = input_.word();
    }
    if (input_.peek() == Input::kEnd) states_.check_unfinished_line();
    FstArc arc{.source = states_.source(to_integer(fields_[0], "a state"))};
    if (count > 2) {
      arc.target = states_.target(to_integer(fields_[1], "a next state"));
      arc.label = checked_label(labels_, label(fields_[2], "an input label's number"));
      settle_kind(count);
    }
    const bool acceptor = acceptor_.value_or(false);
    if (count == 2 || count == (acceptor ? 4 : 5))
      arc.score = score_of(to_double(fields_.at(count - 1), "a cost"));
    if (count <= 2) {
      require(std::ssize(fst_.finals) < options_.most_states, "more than ", options_.most_states,
              " final weights");
      fst_.finals.push_back(arc);
      return;
    }
    arc.word =
        acceptor ? checked_word(arc.label) : checked_word(label(fields_[3], "an output label's number"));
    add_arc(fst_, arc, options_.most_arcs);
  }

  Fst finish() {
    if (states_.start() < 0) return {};
    fst_.start = states_.start();
    fst_.num_states = states_.count();
    // As in OpenFst, the last of a state's final weights holds.
    std::vector<FstArc>& finals = fst_.finals;
    std::ranges::reverse(finals);
    std::ranges::stable_sort(finals, {}, &FstArc::source);
    finals.erase(std::ranges::unique(finals, {}, &FstArc::source).begin(), finals.end());
    std::erase_if(finals, is_impossible);
    return std::move(fst_);
  }

  Input& input_;
  const Labels& labels_;
  const FstOptions& options_;
  std::optional<bool> acceptor_;
  TextStates states_{"graph", options_.most_states};
  std::array<std::string, 5> fields_;
  Fst fst_;
};

}  // namespace

Fst read_fst(Input& input, const Labels& labels, const FstOptions& options) {
  const bool whole_file = input.position() == 0;
  if (input.starts_with(kFstMagic)) {
    Fst fst = BinaryGraphReader(input, labels, options).read();
    if (whole_file) {
      input.skip_blank();
      require(input.peek() == Input::kEnd, "expected the file to end after its FST, got more data");
    }
    return fst;
  }
  if (open_object(input, kGraphKind)) wrong_kind(input, true, kGraphKind);
  TextGraphReader reader(input, labels, options);
  return whole_file ? reader.read_file() : reader.read_entry();
}

}  // namespace torchext::io
