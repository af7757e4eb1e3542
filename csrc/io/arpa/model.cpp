#include "io/arpa/model.h"

#include <cmath>
#include <numeric>

#include "io/input.h"
#include "structures/language_model.h"

namespace torchext::io {
namespace {

bool is_missing(float score) { return std::isnan(score); }

// Shorter n-grams come first, so each one backs off to a score that is known.
void back_off_missing(NGramTree& tree) {
  const NGrams model{tree.offsets, tree.words, tree.scores, tree.backoffs};
  const std::vector<int32_t> suffixes = model.suffixes();
  for (int32_t parent = 1; parent < model.size(); ++parent) {
    for (int32_t node = tree.offsets[parent]; node < tree.offsets[parent + 1]; ++node) {
      if (!is_missing(tree.scores[node])) continue;
      float score = tree.scores[suffixes[node]];
      for (int32_t history = parent; tree.offsets[history] > suffixes[node]; history = suffixes[history]) {
        score += tree.backoffs[history];
      }
      tree.scores[node] = score;
    }
  }
}

}  // namespace

int32_t NGramCollector::child(int32_t parent, std::string_view word) {
  const auto id = ids_.find(word);
  if (id == ids_.end()) fail("the word ", quoted(word), " is not among the 1-grams");
  const int32_t node = nodes_.number(Numbering::pair(parent, id->second)) + 1;
  if (node == std::ssize(scores_)) {
    require(node <= kMostNGrams, "more than ", kMostNGrams, " n-grams");
    scores_.push_back(NAN);
    backoffs_.push_back(0);
  }
  return node;
}

void NGramCollector::add(std::span<const std::string_view> words, float score, float backoff) {
  if (words.size() == 1 && ids_.emplace(words[0], static_cast<int32_t>(ids_.size())).second) {
    require(std::ssize(ids_) <= kMostSymbols, "more than ", kMostSymbols, " words");
    spellings_.append(words[0]) += '\n';
  }
  int32_t node = 0;
  for (size_t depth = 0; depth + 1 < words.size(); ++depth) {
    if (depth == route_.size() || route_[depth].word != words[depth]) {
      route_.resize(depth);
      route_.push_back({std::string(words[depth]), child(node, words[depth])});
    }
    node = route_[depth].node;
  }
  node = child(node, words.back());
  if (!is_missing(scores_[node]) && (scores_[node] != score || backoffs_[node] != backoff)) {
    fail("the ", words.size(), "-gram ", quoted({words.front().begin(), words.back().end()}),
         " came before, with other values: remove one of its lines");
  }
  scores_[node] = score;
  backoffs_[node] = backoff;
}

NGramTree NGramCollector::arranged() const {
  const int32_t count = nodes_.size() + 1;
  // Each parent's children, by counting. Filling a list from the back turns its end into its beginning.
  std::vector<int32_t> bounds(count + 1);
  std::vector<int32_t> children(count - 1);
  for (int32_t node = 1; node < count; ++node) ++bounds[nodes_.high(node - 1)];
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
  for (int32_t node = count - 1; node > 0; --node) children[--bounds[nodes_.high(node - 1)]] = node;

  const auto word_of = [&](int32_t node) { return node == 0 ? 0 : nodes_.low(node - 1); };
  NGramTree tree{std::vector<int32_t>(count + 1, count), std::vector<int32_t>(count),
                 std::vector<float>(count), std::vector<float>(count)};
  std::vector<int32_t> order{0};
  order.reserve(count);
  for (int32_t at = 0; at < count; ++at) {
    const int32_t node = order[at];
    tree.offsets[at] = static_cast<int32_t>(order.size());
    tree.words[at] = word_of(node);
    tree.scores[at] = scores_[node];
    tree.backoffs[at] = backoffs_[node];
    const auto own = std::span(children).subspan(bounds[node], bounds[node + 1] - bounds[node]);
    std::ranges::sort(own, {}, word_of);
    order.insert(order.end(), own.begin(), own.end());
  }
  return tree;
}

NGramTree NGramCollector::finish() {
  NGramTree tree = arranged();
  nodes_ = {};
  scores_ = backoffs_ = std::vector<float>{0};
  if (std::ranges::any_of(tree.scores, is_missing)) back_off_missing(tree);
  return tree;
}

}  // namespace torchext::io
