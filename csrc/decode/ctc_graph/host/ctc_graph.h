// Builds a CTC model's decoding graph from a language model, in two steps.
//
// `spell` gives each history a prefix tree of its words' spellings, with one token an arc. `add_frames` then
// lets tokens repeat and blanks come between them. docs/internals/ctc-graph.md has the reasons.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "core/errors.h"
#include "decode/graph.h"
#include "structures/language_model.h"

namespace torchext::decode {

constexpr int64_t kMostTokens = 1 << 24;
constexpr float kNever = -std::numeric_limits<float>::infinity();

// The graph's words count from 1.
struct Vocabulary {
  // For each of the language model's words, the graph's, or 0.
  std::span<const int32_t> graph_words;
  // The language model's <s>, or -1, and its </s>.
  int32_t start_word;
  int32_t end_word;

  // Distinct spellings of each word: their tokens, joined, the end of each, and its word, in rising order.
  std::span<const int32_t> tokens;
  std::span<const int32_t> spelling_ends;
  std::span<const int32_t> spelling_words;
  // For each word: a score in the empty history beside the language model's, or -inf, and a bonus.
  std::span<const float> own_scores;
  std::span<const float> bonuses;
  // Whether words that share a spelling are always named on its last token.
  bool names_twins_last;

  int32_t blank;
  // The last token of every spelling, which may also be spare or missing at the end; or -1.
  int32_t delimiter;

  // The word that is spelt freely, or 0. For each token, its score as the first of that word and as a later
  // one.
  int32_t unknown_word;
  std::span<const float> first_scores;
  std::span<const float> later_scores;
  // Its states, of which 0 comes before its first token: each one's next state for each token, and whether
  // the word may end there.
  std::span<const int32_t> free_targets;
  std::span<const int32_t> free_ends;
};

struct TokenGraph {
  struct Arc {
    int32_t token;
    int32_t target;
    int32_t word = 0;
    float score = 0;
    float bonus = 0;
  };
  struct State {
    // Its arcs, in the order of their tokens.
    int32_t begin = 0;
    int32_t end = 0;
    // The one arc that takes no token, if its target is not -1. It leads to a history.
    int32_t fallback = -1;
    float fallback_score = 0;
    float final = kNever;
    // A history is a state between words.
    bool is_history = false;
  };

  std::span<const Arc> leaving(int32_t state) const {
    return std::span(arcs).subspan(states[state].begin, states[state].end - states[state].begin);
  }

  // State 0 starts.
  std::vector<State> states;
  std::vector<Arc> arcs;
};

// What an arc's frame is to the text. Delimiters bring no new token.
enum Role : int8_t { kNoNewToken, kLaterToken, kFirstToken, kRoles };

// Arcs in the order of decode/graph.h.
struct FrameGraph {
  std::vector<int32_t> sources;
  std::vector<int32_t> targets;
  std::vector<int32_t> pdfs;
  std::vector<float> scores;
  std::vector<int32_t> words;
  std::vector<float> finals;
  std::vector<int32_t> roles;
  // The few arcs that have a bonus.
  std::vector<int32_t> bonus_arcs;
  std::vector<float> bonuses;
};

inline void require_room(int64_t states, int64_t arcs) {
  require(states < kMostStates && arcs < kMostArcs,
          "the graph would have more than 2^29 states or 2^30 arcs: prune the language model");
}

TokenGraph spell(const NGrams& model, const Vocabulary& vocabulary);
FrameGraph add_frames(const TokenGraph& graph, int32_t blank, int32_t delimiter);

}  // namespace torchext::decode
