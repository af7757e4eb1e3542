// From tokens to CTC's frames.
//
// A state of the result is a state of the token graph, and the last frame's token, which the next token may
// not equal. Only resting states take a blank or a repeat. Frameless arcs lead to states that cannot rest, so
// they are taken just before the next token, and each reading of the frames stays one path.
//
// V last tokens that meet one state of V arcs would make V^2 arcs. There, a tree over the tokens holds each
// arc once, and frameless arcs lead to the few of its nodes that cover every token but the last.
#include "decode/ctc_graph/host/ctc_graph.h"
#include "structures/numbering.h"

namespace torchext::decode {
namespace {

using Arc = TokenGraph::Arc;
using Arcs = std::span<const Arc>;

// A state with more arcs is wide. Its first few last tokens get copies of them, and the others the tree.
constexpr size_t kMostNarrowArcs = 64;
constexpr uint8_t kMostCopies = 2;
// A leaf spans 8 tokens and a node 16 children. Each level costs the search two rounds of frameless arcs.
constexpr int kLeafBits = 3;
constexpr int kNodeBits = 4;

enum Kind : uint8_t {
  kResting,
  kLeaving,
  // Every token that a node of the tree spans, or every other one.
  kInside,
  kOutside,
  // After a last word that lacks its delimiter.
  kEnd,
};

struct Place {
  int32_t state;
  Kind kind;
  // The last token. A node of the tree spans the 2^bits tokens from this one on.
  int32_t token;
  int bits = 0;

  Place node(Kind side, int wider) const { return {state, side, token >> wider << wider, wider}; }

  // The low half has 24 bits for the token, 5 for `bits` and 3 for the kind.
  uint64_t key() const {
    return Numbering::pair(state, 0) | (static_cast<uint64_t>(token) << 8) |
           (static_cast<uint64_t>(bits) << 3) | kind;
  }
  static Place from_key(int32_t high, uint32_t low) {
    return {high, static_cast<Kind>(low & 7), static_cast<int32_t>(low >> 8),
            static_cast<int>((low >> 3) & 31)};
  }
};

class Framer {
 public:
  Framer(const TokenGraph& graph, int32_t blank, int32_t delimiter)
      : graph_(graph),
        blank_(blank),
        delimiter_(delimiter),
        is_fallback_(graph.states.size()),
        copies_(graph.states.size()) {
    for (int32_t state = 0; state < std::ssize(graph.states); ++state) {
      if (graph.states[state].fallback >= 0) is_fallback_[graph.states[state].fallback] = true;
      if (!graph.states[state].is_history) continue;
      for (const Arc& arc : graph.leaving(state)) {
        if (arc.token >= std::ssize(starts_word_)) starts_word_.resize(arc.token + 1);
        starts_word_[arc.token] = true;
      }
    }
  }

  FrameGraph run() {
    number({0, kResting, blank_});
    for (; source_ < places_.size(); ++source_) {
      const Place place = Place::from_key(places_.high(source_), places_.low(source_));
      result_.finals.push_back(place.kind == kEnd ? best_final(place.state) : kNever);
      if (place.kind == kResting) build_resting(place);
      if (place.kind == kLeaving) build_leaving(place);
      if (place.kind == kInside) build_inside(place);
      if (place.kind == kOutside) build_outside(place);
    }
    return std::move(result_);
  }

 private:
  int32_t number(const Place& place) {
    const int32_t known = places_.size();
    const int32_t found = places_.number(place.key());
    // The search mostly wants the state after a blank at the same time, so it lies next in memory.
    if (found == known && place.kind == kResting) places_.number(Place{place.state, kResting, blank_}.key());
    return found;
  }

  // An arc of the result. Its token is -1 if it takes no frame.
  void add(const Arc& arc, Role role = kNoNewToken) {
    require_room(places_.size(), std::ssize(result_.sources));
    if (arc.bonus != 0) {
      result_.bonus_arcs.push_back(static_cast<int32_t>(result_.sources.size()));
      result_.bonuses.push_back(arc.bonus);
    }
    result_.sources.push_back(source_);
    result_.targets.push_back(arc.target);
    result_.pdfs.push_back(arc.token);
    result_.scores.push_back(arc.score);
    result_.words.push_back(arc.word);
    result_.roles.push_back(role);
  }

  void add_frameless(const Place& target, float score = 0) { add({-1, number(target), 0, score}); }

  void add_tokens(int32_t state, Arcs arcs, int32_t except) {
    const Role role = graph_.states[state].is_history ? kFirstToken : kLaterToken;
    for (Arc arc : arcs) {
      if (arc.token == except) continue;
      arc.target = number({arc.target, kResting, arc.token});
      add(arc, arc.token == delimiter_ ? kNoNewToken : role);
    }
  }

  // A last token that begins no word rules out nothing in a history.
  Place leaving(int32_t state, int32_t last) const {
    const bool matters =
        !graph_.states[state].is_history || (last < std::ssize(starts_word_) && starts_word_[last]);
    return {state, kLeaving, matters ? last : blank_};
  }

  Arcs spanned(const Place& node) const {
    const auto span_of = [&](const Arc& arc) { return arc.token >> node.bits; };
    return std::ranges::equal_range(graph_.leaving(node.state), node.token >> node.bits, {}, span_of);
  }

  void build_resting(const Place& place) {
    add({place.token, source_});
    if (place.token != blank_) add({blank_, number({place.state, kResting, blank_})});
    if (delimiter_ >= 0 && place.token != delimiter_ && graph_.states[place.state].is_history) {
      add({delimiter_, number({place.state, kResting, delimiter_})});
    }
    // Where a state that cannot rest is needed anyway, it alone holds the arcs.
    if (is_fallback_[place.state] || graph_.leaving(place.state).size() > kMostNarrowArcs) {
      add_frameless(leaving(place.state, place.token));
    } else {
      build_leaving(place);
    }
  }

  void build_leaving(const Place& place) {
    const TokenGraph::State& state = graph_.states[place.state];
    const Arcs arcs = graph_.leaving(place.state);
    if (arcs.size() <= kMostNarrowArcs || place.token == blank_) {
      add_tokens(place.state, arcs, place.token);
    } else if (copies_[place.state] < kMostCopies) {
      ++copies_[place.state];
      add_tokens(place.state, arcs, place.token);
    } else {
      const Place leaf = place.node(kOutside, kLeafBits);
      add_tokens(place.state, spanned(leaf), place.token);
      add_frameless(leaf);
    }
    if (state.fallback >= 0) add_frameless(leaving(state.fallback, place.token), state.fallback_score);
    result_.finals.back() = state.final;
    if (delimiter_ >= 0) end_without_delimiter(place.state);
  }

  void end_without_delimiter(int32_t state) {
    for (const Arc& arc : spanned({state, kInside, delimiter_})) {
      const float score = arc.score + best_final(arc.target);
      if (arc.word == 0 && arc.bonus == 0) {
        result_.finals.back() = score;
      } else if (score > kNever) {
        // The beam prunes arcs and not final scores, so the arc must not carry one.
        add({-1, number({arc.target, kEnd, 0}), arc.word, arc.score, arc.bonus});
      }
    }
  }

  float best_final(int32_t history) const {
    float best = kNever;
    for (float paid = 0; history >= 0; history = graph_.states[history].fallback) {
      best = std::max(best, paid + graph_.states[history].final);
      paid += graph_.states[history].fallback_score;
    }
    return best;
  }

  // Frameless arcs to the node's children, apart from the one that begins at `except`.
  void add_children(const Place& node, int32_t except) {
    const int bits = node.bits - kNodeBits;
    for (int32_t index = 0; index < 1 << kNodeBits; ++index) {
      const Place child{node.state, kInside, node.token + (index << bits), bits};
      if (child.token != except && !spanned(child).empty()) add_frameless(child);
    }
  }

  void build_inside(const Place& node) {
    if (node.bits == kLeafBits) {
      add_tokens(node.state, spanned(node), -1);
    } else {
      add_children(node, -1);
    }
  }

  void build_outside(const Place& node) {
    const Place parent = node.node(kOutside, node.bits + kNodeBits);
    add_children(parent, node.token);
    if (spanned(parent).size() < graph_.leaving(node.state).size()) add_frameless(parent);
  }

  const TokenGraph& graph_;
  const int32_t blank_;
  const int32_t delimiter_;
  std::vector<bool> starts_word_;
  std::vector<bool> is_fallback_;
  std::vector<uint8_t> copies_;
  Numbering places_;
  int32_t source_ = 0;
  FrameGraph result_;
};

}  // namespace

FrameGraph add_frames(const TokenGraph& graph, int32_t blank, int32_t delimiter) {
  return Framer(graph, blank, delimiter).run();
}

}  // namespace torchext::decode
