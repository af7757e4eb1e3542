#include "io/kaldi/lattice.h"

#include <array>
#include <numeric>
#include <optional>

#include "io/fst/fst.h"

namespace torchext::io {
namespace {

constexpr const char* kLatticeKind = "a lattice";

struct Costs {
  double graph = 0;
  double acoustic = 0;
};

// Closes the edge whose labels have just been appended.
void add_edge(Edges& edges, int64_t source, int64_t target, int64_t word, Costs costs) {
  require(std::ssize(edges.sources) < kMostEdges, "more than ", kMostEdges, " edges");
  require(std::ssize(edges.labels) <= kMostEdgeFrames, "more than ", kMostEdgeFrames, " frames on edges");
  edges.sources.push_back(static_cast<int32_t>(source));
  edges.targets.push_back(static_cast<int32_t>(target));
  edges.words.push_back(static_cast<int32_t>(in_range(word, 0, kLargestId, "a word id")));
  // Subtraction, unlike negation, never gives -0.
  edges.graph_scores.push_back(0 - costs.graph);
  edges.acoustic_scores.push_back(0 - costs.acoustic);
  edges.frame_ends.push_back(static_cast<int32_t>(edges.labels.size()));
}

void clear(Lattice& lattice) {
  lattice.num_states = lattice.num_finals = 0;
  Edges& edges = lattice.edges;
  for (auto* ids : {&edges.sources, &edges.targets, &edges.words, &edges.frame_ends, &edges.labels}) {
    ids->clear();
  }
  edges.graph_scores.clear();
  edges.acoustic_scores.clear();
}

// Adds the end state and the edges into it, and makes state 0 the start.
void finish(Lattice& lattice, const Edges& finals, int64_t start, int64_t num_states) {
  Edges& edges = lattice.edges;
  std::vector<size_t> order(finals.sources.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t entry) { return std::pair(finals.sources[entry], entry); });
  for (size_t i = 0; i < order.size(); ++i) {
    const size_t entry = order[i];
    // As in Kaldi, the last of a state's final weights holds.
    if (i + 1 < order.size() && finals.sources[order[i + 1]] == finals.sources[entry]) continue;
    const Costs costs{-finals.graph_scores[entry], -finals.acoustic_scores[entry]};
    if (costs.graph == kInfinity || costs.acoustic == kInfinity) continue;
    edges.labels.insert(edges.labels.end(),
                        finals.labels.begin() + (entry == 0 ? 0 : finals.frame_ends[entry - 1]),
                        finals.labels.begin() + finals.frame_ends[entry]);
    add_edge(edges, finals.sources[entry], num_states, 0, costs);
    ++lattice.num_finals;
  }
  lattice.num_states = num_states + 1;
  if (start == 0) return;
  for (auto* states : {&edges.sources, &edges.targets}) {
    for (int32_t& state : *states) {
      if (state == 0 || state == start) state = static_cast<int32_t>(start) - state;
    }
  }
}

class BinaryLatticeReader {
 public:
  BinaryLatticeReader(Input& input, const Labels& labels)
      : input_(input),
        labels_(labels),
        header_(read_fst_header(input)),
        compact_(header_.arc_type == "compactlattice44" || header_.arc_type == "compactlattice84"),
        wide_(header_.arc_type == "lattice8" || header_.arc_type == "compactlattice84") {
    if (header_.fst_type != "vector" || !(compact_ || wide_ || header_.arc_type == "lattice4")) {
      wrong_type(header_, kLatticeKind);
    }
    check_vector_version(header_);
  }

  void read(Lattice& lattice) {
    Edges finals;
    for (int64_t state = 0; state < header_.num_states; ++state) {
      check_state_is_used(state, std::ssize(lattice.edges.sources));
      const size_t labels_before = finals.labels.size();
      const Costs costs = weight(finals.labels);
      if (costs.graph != kInfinity) add_edge(finals, state, 0, 0, costs);
      if (costs.graph == kInfinity) finals.labels.resize(labels_before);
      for (int64_t left = in_range(input_.read<int64_t>(), 0, kMostEdges, "a number of arcs"); left > 0;
           --left) {
        arc(state, lattice.edges);
      }
    }
    if (header_.start < 0) {
      clear(lattice);
    } else {
      finish(lattice, finals, header_.start, header_.num_states);
    }
  }

 private:
  double cost() { return checked_cost(wide_ ? input_.read<double>() : input_.read<float>()); }

  Costs weight(std::vector<int32_t>& labels) {
    const Costs costs{.graph = cost(), .acoustic = cost()};
    if (compact_) {
      const auto count = in_range(input_.read<int32_t>(), 0, kMostAlignmentFrames, "a number of frames");
      input_.append(labels, count);
      labels_.check(std::span(labels).last(static_cast<size_t>(count)));
    }
    return costs;
  }

  void arc(int64_t source, Edges& edges) {
    const auto label = input_.read<int32_t>();
    if (!compact_ && label != 0) edges.labels.push_back(labels_.checked(label));
    const auto word = input_.read<int32_t>();
    require(!compact_ || label == word, "expected a compact lattice's arc to have one word, got ", label,
            " and ", word);
    const Costs costs = weight(edges.labels);
    const int64_t target = in_range(input_.read<int32_t>(), 0, header_.num_states - 1, "a next state");
    // Longer cycles are found later. This one is what zero bytes read as.
    require(target != source, "the lattice has a cycle through state ", source);
    add_edge(edges, source, target, word, costs);
  }

  Input& input_;
  const Labels& labels_;
  FstHeader header_;
  bool compact_;
  bool wide_;
};

class TextLatticeReader {
 public:
  TextLatticeReader(Input& input, const Labels& labels) : input_(input), labels_(labels) {
    if (!input.at_line_end()) wrong_kind(input, false, "a lattice, which starts on the line after its key");
    input.end_line();
  }

  void read(Lattice& lattice) {
    for (; !input_.at_line_end(); input_.end_line()) line(lattice.edges);
    if (states_.start() < 0) return;
    states_.check_entry_end(input_, !finals_.sources.empty());
    finish(lattice, finals_, states_.start(), states_.count());
  }

 private:
  // `state`, `source target word` or `source target label word`, then perhaps a weight.
  void line(Edges& edges) {
    std::array<int64_t, 4> numbers{};
    size_t count = 0;
    Costs costs;
    while (!input_.at_line_end()) {
      const std::string_view field = input_.word(",");
      if (input_.peek() == ',') {
        costs = weight(field, count == 1 ? finals_.labels : edges.labels);
        if (!input_.at_line_end())
          fail("expected the line to end after a weight, got ", quoted(input_.word()));
      } else {
        if (count == numbers.size()) fail("expected a weight such as 1.5,20, got ", quoted(field));
        numbers.at(count++) = to_integer(field, "a state, a label or a weight such as 1.5,20");
      }
    }
    require(count == 1 || count >= 3, "expected 1, 3 or 4 integers before the weight, got ", count);
    const int64_t source = states_.source(numbers[0]);
    if (count == 1) {
      add_edge(finals_, source, 0, 0, costs);
      return;
    }
    settle_kind(count == 3);
    if (count == 4 && numbers[2] != 0) edges.labels.push_back(labels_.checked(numbers[2]));
    add_edge(edges, source, states_.target(numbers[1]), numbers.at(count - 1), costs);
  }

  Costs weight(std::string_view graph, std::vector<int32_t>& labels) {
    Costs costs{.graph = checked_cost(to_double(graph, "a graph cost"))};
    input_.accept(",");
    costs.acoustic = checked_cost(to_double(input_.word(","), "an acoustic cost"));
    if (!input_.accept(",")) return costs;
    settle_kind(true);
    if (input_.at_line_end()) return costs;
    for (bool more = true; more; more = input_.accept("_")) {
      require(std::ssize(labels) < kMostEdgeFrames, "more than ", kMostEdgeFrames, " frames on edges");
      labels.push_back(labels_.checked(to_integer(input_.word("_"), "a transition-id")));
    }
    return costs;
  }

  void settle_kind(bool compact) {
    require(compact_.value_or(compact) == compact, "the lattice mixes Lattice and CompactLattice lines");
    compact_ = compact;
  }

  Input& input_;
  const Labels& labels_;
  Edges finals_;
  std::optional<bool> compact_;
  TextStates states_{"lattice"};
};

}  // namespace

void read_lattice(Input& input, const Labels& labels, Lattice& lattice) {
  clear(lattice);
  if (input.starts_with(kFstMagic)) {
    BinaryLatticeReader(input, labels).read(lattice);
  } else if (open_object(input, kLatticeKind)) {
    wrong_kind(input, true, kLatticeKind);
  } else {
    TextLatticeReader(input, labels).read(lattice);
  }
}

}  // namespace torchext::io
