// Collects n-grams in any order, and arranges them as structures/language_model.h describes.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "structures/numbering.h"

namespace torchext::io {

// docs/language-models.md lists the same figures.
constexpr int64_t kMostOrder = 64;
constexpr int64_t kMostNGrams = 1 << 30;

struct NGramTree {
  std::vector<int32_t> offsets;
  std::vector<int32_t> words;
  std::vector<float> scores;
  std::vector<float> backoffs;
};

class NGramCollector {
 public:
  // Unigrams come first. The words are parts of one line.
  void add(std::span<const std::string_view> words, float score, float backoff);
  bool has_word(std::string_view word) const { return ids_.contains(word); }
  // Each word, and a line feed.
  const std::string& spellings() const { return spellings_; }
  // Gives missing histories their backed-off probability, and forgets the n-grams.
  NGramTree finish();

 private:
  struct Hash {
    using is_transparent = void;
    size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
  };
  struct Step {
    std::string word;
    int32_t node;
  };

  int32_t child(int32_t parent, std::string_view word);
  NGramTree arranged() const;

  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::string spellings_;
  // Node n + 1 is the pair of a parent and a word that has number n.
  Numbering nodes_;
  // NaN for a history that has no line of its own.
  std::vector<float> scores_{0};
  std::vector<float> backoffs_{0};
  // The last line's history, which the next one mostly shares.
  std::vector<Step> route_;
};

}  // namespace torchext::io
