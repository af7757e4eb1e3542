// A backoff language model, as a tree of its n-grams on the host.
//
// Node 0 is the empty history, and any other node is its parent's words and one more. Nodes are numbered
// breadth first, with siblings in the order of their words, so word w's unigram is node w + 1.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace torchext {

struct NGrams {
  // [N + 1]: node n has the children from entry n up to entry n + 1.
  std::span<const int32_t> offsets;
  // [N] each. Scores are natural logs.
  std::span<const int32_t> words;
  std::span<const float> scores;
  std::span<const float> backoffs;

  int32_t size() const { return static_cast<int32_t>(words.size()); }

  // 0 if there is none.
  int32_t child(int32_t node, int32_t word) const {
    const auto end = words.begin() + offsets[node + 1];
    const auto found = std::lower_bound(words.begin() + offsets[node], end, word);
    return found != end && *found == word ? static_cast<int32_t>(found - words.begin()) : 0;
  }

  // For each node, the longest of its proper suffixes that is a node too.
  std::vector<int32_t> suffixes() const {
    std::vector<int32_t> links(size());
    for (int32_t parent = 1; parent < size(); ++parent) {
      for (int32_t node = offsets[parent]; node < offsets[parent + 1]; ++node) {
        for (int32_t history = links[parent]; history != 0 && links[node] == 0; history = links[history]) {
          links[node] = child(history, words[node]);
        }
        if (links[node] == 0) links[node] = words[node] + 1;
      }
    }
    return links;
  }
};

}  // namespace torchext
