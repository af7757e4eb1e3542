// From n-grams to tokens.
//
// A history's words form a prefix tree. Each arc scores what the best word beyond it loses against the best
// before it, and a word is named on the arc where it parts from its last rival. The rest of it then depends
// only on its tokens and the next history, so all trees share those endings.
#include <numeric>

#include "decode/ctc_graph/host/ctc_graph.h"
#include "structures/numbering.h"

namespace torchext::decode {
namespace {

using Arc = TokenGraph::Arc;

struct Spelling {
  std::span<const int32_t> tokens;
  int32_t word = 0;
  // Its place in the dictionary's order.
  int32_t rank = 0;
  bool is_named_last = false;
};

// A spelling in one history.
struct Entry {
  const Spelling* spelling;
  int32_t target;
  float score;
};

// Entries that share `depth` tokens, and what a path has been paid on reaching their state.
struct Branch {
  std::span<const Entry> entries;
  size_t depth = 0;
  int32_t state = 0;
  float score = 0;
  float bonus = 0;
};

class Speller {
 public:
  Speller(const NGrams& model, const Vocabulary& vocabulary)
      : model_(model), words_(vocabulary), suffixes_(model.suffixes()), states_(model.size(), kUnseen) {
    list_spellings();
  }

  TokenGraph run() {
    // No arc could carry the backoff weight of <s>, so it has a state even if no word follows it.
    const int32_t start = words_.start_word + 1;
    if (model_.backoffs[start] != 0 || is_history(start)) {
      add_history(start);
    } else {
      add_history(0);
    }
    // Building one finds more.
    for (size_t done = 0; done < histories_.size();) build_history(histories_[done++]);
    return std::move(graph_);
  }

 private:
  static constexpr int32_t kUnseen = -1;
  static constexpr int32_t kNoHistory = -2;

  void list_spellings() {
    first_spelling_.assign(words_.bonuses.size() + 1, 0);
    for (int32_t begin = 0; const int32_t end : words_.spelling_ends) {
      const int32_t word = words_.spelling_words[spellings_.size()];
      spellings_.push_back({words_.tokens.subspan(begin, end - begin), word});
      ++first_spelling_[word + 1];
      begin = end;
    }
    std::partial_sum(first_spelling_.begin(), first_spelling_.end(), first_spelling_.begin());

    std::vector<Spelling*> sorted;
    sorted.reserve(spellings_.size());
    for (Spelling& spelling : spellings_) sorted.push_back(&spelling);
    std::ranges::stable_sort(sorted, std::ranges::lexicographical_compare, &Spelling::tokens);
    for (int32_t rank = 0; rank < std::ssize(sorted); ++rank) {
      sorted[rank]->rank = rank;
      if (words_.names_twins_last && rank > 0 &&
          std::ranges::equal(sorted[rank - 1]->tokens, sorted[rank]->tokens)) {
        sorted[rank - 1]->is_named_last = sorted[rank]->is_named_last = true;
      }
    }
  }

  int32_t add_state() {
    require_room(std::ssize(graph_.states), std::ssize(graph_.arcs));
    graph_.states.emplace_back();
    return static_cast<int32_t>(graph_.states.size() - 1);
  }

  void set_arcs(int32_t state, std::span<const Arc> arcs) {
    require_room(0, std::ssize(graph_.arcs) + std::ssize(arcs));
    graph_.states[state].begin = static_cast<int32_t>(graph_.arcs.size());
    graph_.arcs.insert(graph_.arcs.end(), arcs.begin(), arcs.end());
    graph_.states[state].end = static_cast<int32_t>(graph_.arcs.size());
  }

  bool is_history(int32_t node) const {
    for (int32_t next = model_.offsets[node]; next < model_.offsets[node + 1]; ++next) {
      if (model_.words[next] == words_.end_word || words_.graph_words[model_.words[next]] != 0) return true;
    }
    return node == 0;
  }

  void add_history(int32_t node) {
    states_[node] = add_state();
    graph_.states.back().is_history = true;
    histories_.push_back(node);
  }

  // The state after an n-gram. Where nothing follows it, backing off is certain and is added to `score`.
  int32_t state_after(int32_t node, float& score) {
    for (;; node = suffixes_[node]) {
      if (states_[node] == kUnseen) {
        states_[node] = kNoHistory;
        if (is_history(node)) add_history(node);
      }
      if (states_[node] != kNoHistory) return states_[node];
      score += model_.backoffs[node];
    }
  }

  void add_entries(int32_t word, int32_t node, float score) {
    if (word == 0 || score == kNever) return;
    const int32_t target = state_after(node, score);
    for (int32_t at = first_spelling_[word]; score > kNever && at < first_spelling_[word + 1]; ++at) {
      entries_.push_back({&spellings_[at], target, score});
    }
  }

  void build_history(int32_t node) {
    const int32_t state = states_[node];
    entries_.clear();
    for (int32_t next = model_.offsets[node]; next < model_.offsets[node + 1]; ++next) {
      if (model_.words[next] == words_.end_word) graph_.states[state].final = model_.scores[next];
      add_entries(words_.graph_words[model_.words[next]], next, model_.scores[next]);
    }
    if (node == 0) {
      for (int32_t word = 1; word < std::ssize(words_.own_scores); ++word) {
        add_entries(word, 0, words_.own_scores[word]);
      }
    } else {
      float score = model_.backoffs[node];
      const int32_t shorter = state_after(suffixes_[node], score);
      graph_.states[state].fallback = score > kNever ? shorter : -1;
      graph_.states[state].fallback_score = score;
    }
    std::ranges::sort(entries_, {}, [](const Entry& entry) { return entry.spelling->rank; });

    for (branches_.push_back({.entries = entries_, .state = state}); !branches_.empty();) {
      const Branch branch = branches_.back();
      branches_.pop_back();
      split(branch);
      if (node == 0 && branch.depth == 0 && words_.unknown_word != 0) add_unknown_word(state);
      set_arcs(branch.state, arcs_);
    }
  }

  // A bonus is paid token by token, as a lump at the start would push the word's rivals out of the beam.
  float bonus_after(const Spelling& spelling, size_t tokens) const {
    const size_t paying = spelling.tokens.size() - (words_.delimiter >= 0 ? 1 : 0);
    const float bonus = words_.bonuses[spelling.word];
    return tokens >= paying ? bonus : bonus * static_cast<float>(tokens) / static_cast<float>(paying);
  }

  // Fills `arcs_` with those that leave the branch's state.
  void split(const Branch& from) {
    const size_t depth = from.depth + 1;
    arcs_.clear();
    for (std::span<const Entry> rest = from.entries; !rest.empty();) {
      const Entry& first = rest.front();
      const Spelling& spelling = *first.spelling;
      const int32_t token = spelling.tokens[from.depth];
      Branch to{{}, depth, 0, first.score, bonus_after(spelling, depth)};
      // A word that ends here sorts before those that go on, and takes an arc of its own.
      const bool ends = spelling.tokens.size() == depth;
      size_t count = 1;
      for (; !ends && count < rest.size() && rest[count].spelling->tokens[from.depth] == token; ++count) {
        to.score = std::max(to.score, rest[count].score);
        to.bonus = std::max(to.bonus, bonus_after(*rest[count].spelling, depth));
      }
      const bool is_named = ends || (count == 1 && !spelling.is_named_last);
      to.entries = rest.first(count);
      to.state = is_named ? ending(first, depth) : add_state();
      if (!is_named) branches_.push_back(to);
      arcs_.push_back(
          {token, to.state, is_named ? spelling.word : 0, to.score - from.score, to.bonus - from.bonus});
      rest = rest.subspan(count);
    }
  }

  // The state from which the entry's tokens after `depth` lead to its target.
  int32_t ending(const Entry& entry, size_t depth) {
    const Spelling& spelling = *entry.spelling;
    int32_t state = entry.target;
    for (size_t at = spelling.tokens.size(); at-- > depth;) {
      const Arc arc{spelling.tokens[at], state, 0, 0,
                    bonus_after(spelling, at + 1) - bonus_after(spelling, at)};
      if (arc.bonus == 0) {
        const int32_t number = endings_.number(Numbering::pair(state, arc.token));
        if (number < std::ssize(ending_states_)) {
          state = ending_states_[number];
          continue;
        }
        ending_states_.push_back(static_cast<int32_t>(graph_.states.size()));
      }
      state = add_state();
      set_arcs(state, {&arc, 1});
    }
    return state;
  }

  // Adds its first arcs to `arcs_`, which are the empty history's.
  void add_unknown_word(int32_t history) {
    std::vector<int32_t> states{history};
    while (states.size() < words_.free_ends.size()) states.push_back(add_state());
    const int64_t tokens = std::ssize(words_.first_scores);
    for (int32_t token = 0; token < tokens; ++token) {
      if (const float score = words_.first_scores[token]; score > kNever) {
        arcs_.push_back({token, states[words_.free_targets[token]], words_.unknown_word, score});
      }
    }
    std::ranges::stable_sort(arcs_, {}, &Arc::token);

    std::vector<Arc> later;
    for (int64_t inside = 1; inside < std::ssize(states); ++inside) {
      const bool may_end = words_.free_ends[inside] != 0;
      later.clear();
      for (int32_t token = 0; token < tokens; ++token) {
        if (token == words_.delimiter) {
          if (may_end) later.push_back({token, history});
        } else if (const float score = words_.later_scores[token]; score > kNever) {
          later.push_back({token, states[words_.free_targets[(inside * tokens) + token]], 0, score});
        }
      }
      set_arcs(states[inside], later);
      if (may_end && words_.delimiter < 0) graph_.states[states[inside]].fallback = history;
    }
  }

  const NGrams& model_;
  const Vocabulary& words_;
  const std::vector<int32_t> suffixes_;
  std::vector<Spelling> spellings_;
  std::vector<int32_t> first_spelling_;

  TokenGraph graph_;
  // Each node's state, and the nodes that have one.
  std::vector<int32_t> states_;
  std::vector<int32_t> histories_;
  // Pairs of a target and a token, and the state whose only arc that is.
  Numbering endings_;
  std::vector<int32_t> ending_states_;

  std::vector<Entry> entries_;
  std::vector<Branch> branches_;
  std::vector<Arc> arcs_;
};

}  // namespace

TokenGraph spell(const NGrams& model, const Vocabulary& vocabulary) {
  return Speller(model, vocabulary).run();
}

}  // namespace torchext::decode
