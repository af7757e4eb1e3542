// Folds each route of frameless arcs into the arc or final weight after it. Nothing is merged.
//
// A state's entries are its own, then those of each frameless arc's target with that arc in front. States
// are taken targets first, so the work is proportional to the result, whose size is counted beforehand.
#include <numeric>
#include <utility>

#include "io/fst/graph.h"

namespace torchext::io {
namespace {

// Arcs, grouped by source.
class Leaving {
 public:
  Leaving(std::vector<FstArc> arcs, int32_t num_states) : arcs_(std::move(arcs)), firsts_(num_states + 1) {
    std::ranges::stable_sort(arcs_, {}, &FstArc::source);
    for (const FstArc& arc : arcs_) ++firsts_[arc.source + 1];
    std::partial_sum(firsts_.begin(), firsts_.end(), firsts_.begin());
  }

  std::span<const FstArc> operator[](int32_t state) const {
    return {arcs_.begin() + firsts_[state], arcs_.begin() + firsts_[state + 1]};
  }

 private:
  std::vector<FstArc> arcs_;
  std::vector<int32_t> firsts_;
};

// Every state, after the targets of its frameless arcs.
std::vector<int32_t> targets_first(const Leaving& frameless, int32_t num_states) {
  enum Mark : uint8_t { kNew, kOpen, kDone };
  std::vector<Mark> marks(num_states, kNew);
  std::vector<int32_t> order;
  std::vector<std::pair<int32_t, uint32_t>> route;  // each open state, and how many of its arcs are taken
  const auto visit = [&](int32_t state) {
    require(marks[state] != kOpen, "a cycle of frameless arcs (input label 0) passes through state ", state);
    if (marks[state] == kDone) return;
    marks[state] = kOpen;
    route.emplace_back(state, 0);
  };
  for (int32_t root = 0; root < num_states; ++root) {
    for (visit(root); !route.empty();) {
      auto& [state, taken] = route.back();
      if (taken < frameless[state].size()) {
        visit(frameless[state][taken++].target);
      } else {
        marks[state] = kDone;
        order.push_back(state);
        route.pop_back();
      }
    }
  }
  return order;
}

class Folder {
 public:
  // Counts. `ends` are the arcs or the final weights.
  Folder(Leaving ends, const Leaving& frameless, std::span<const int32_t> order, int64_t most)
      : ends_(std::move(ends)), frameless_(frameless), order_(order), firsts_(order.size() + 1) {
    Sizes total;
    for (const int32_t state : order) {
      Sizes& sizes = firsts_[state];
      const auto add = [&](int64_t entries, int64_t words) {
        sizes += {entries, words};
        total += {entries, words};
        require(total.entries <= most && total.words <= most, "too many routes of frameless arcs: folded, ",
                "the graph would have more than ", most, total.entries > most ? " arcs" : " words");
      };
      for (const FstArc& end : ends_[state]) add(1, end.word != 0 ? 1 : 0);
      for (const FstArc& arc : frameless_[state]) {
        const Sizes after = firsts_[arc.target];
        add(after.entries, after.words + (arc.word != 0 ? after.entries : 0));
      }
    }
    Sizes before;
    for (Sizes& sizes : firsts_) before += std::exchange(sizes, before);
  }

  Folded fold() const {
    Folded out;
    for (auto* ids : {&out.sources, &out.targets, &out.labels, &out.word_ends}) {
      ids->resize(firsts_.back().entries);
    }
    out.scores.resize(firsts_.back().entries);
    out.words.resize(firsts_.back().words);
    for (const int32_t state : order_) fold_state(state, out);
    return out;
  }

 private:
  struct Sizes {
    int64_t entries = 0;
    int64_t words = 0;

    void operator+=(const Sizes& other) {
      entries += other.entries;
      words += other.words;
    }
  };

  void fold_state(int32_t state, Folded& out) const {
    Sizes next = firsts_[state];
    const auto add = [&](const FstArc& arc, std::span<const int32_t> later_words) {
      if (arc.word != 0) out.words[next.words++] = arc.word;
      for (const int32_t word : later_words) out.words[next.words++] = word;
      out.sources[next.entries] = state;
      out.targets[next.entries] = arc.target;
      out.labels[next.entries] = arc.label;
      out.scores[next.entries] = arc.score;
      out.word_ends[next.entries++] = static_cast<int32_t>(next.words);
    };
    for (const FstArc& end : ends_[state]) add(end, {});
    for (const FstArc& arc : frameless_[state]) {
      auto words = out.words.cbegin() + firsts_[arc.target].words;
      for (int64_t entry = firsts_[arc.target].entries; entry < firsts_[arc.target + 1].entries; ++entry) {
        const auto words_end = out.words.cbegin() + out.word_ends[entry];
        const double score = arc.score + out.scores[entry];
        require(score < std::numeric_limits<double>::infinity(), "the costs of a frameless route overflow");
        add({.target = out.targets[entry], .label = out.labels[entry], .word = arc.word, .score = score},
            {words, words_end});
        words = words_end;
      }
    }
  }

  Leaving ends_;
  const Leaving& frameless_;
  std::span<const int32_t> order_;
  // Where each state's entries and words start. While they are counted, how many it has.
  std::vector<Sizes> firsts_;
};

}  // namespace

Graph fold(Fst fst) {
  const int64_t given = std::ssize(fst.arcs) + std::ssize(fst.frameless) + std::ssize(fst.finals);
  const int64_t most = std::min(kMostFoldedArcs, kFreeFoldedArcs + kMostFoldedGrowth * given);
  const Leaving frameless(std::move(fst.frameless), fst.num_states);
  const std::vector<int32_t> order = targets_first(frameless, fst.num_states);
  const Folder arcs({std::move(fst.arcs), fst.num_states}, frameless, order, most);
  const Folder finals({std::move(fst.finals), fst.num_states}, frameless, order, most);
  return {.num_states = fst.num_states, .start = fst.start, .arcs = arcs.fold(), .finals = finals.fold()};
}

}  // namespace torchext::io
