#include "core/binding.h"
#include "core/constants.h"
#include "decode/ctc_graph/host/ctc_graph.h"

namespace torchext::decode {
namespace {

// Checks tensors, and views them.
struct Views {
  const Call& call;

  template <class T>
  std::span<const T> sized(const Tensor& tensor, const char* name, int64_t size) const {
    const auto values = call.array<const T>(tensor, name);
    require(values.size == size, name, ": expected ", size, " entries, got ", values.size);
    return {values.data, static_cast<size_t>(size)};
  }

  std::span<const int32_t> ids(const Tensor& tensor, const char* name, int64_t size, int64_t count) const {
    const auto values = sized<int32_t>(tensor, name, size);
    for (const int32_t id : values)
      require(in_range(id, count), name, ": expected 0 to ", count - 1, ", got ", id);
    return values;
  }

  std::span<const float> scores(const Tensor& tensor, const char* name, int64_t size) const {
    const auto values = sized<float>(tensor, name, size);
    for (const float score : values) require(score < -kNever, name, ": expected no NaN or +inf, got ", score);
    return values;
  }
};

NGrams view_model(const Views& view, const TensorList& tensors, int64_t words) {
  const int64_t nodes = tensors[1].numel();
  const auto offsets = view.sized<int32_t>(tensors[0], "model", nodes + 1);
  bool is_tree = nodes > 0 && offsets[0] == 1 && offsets[1] == words + 1 && offsets[nodes] == nodes;
  for (int64_t node = 0; node < nodes; ++node) {
    is_tree = is_tree && node < offsets[node] && offsets[node] <= offsets[node + 1];
  }
  require(is_tree, "model: expected a tree of n-grams over ", words, " words");
  return {offsets, view.ids(tensors[1], "model", nodes, words), view.scores(tensors[2], "model", nodes),
          view.scores(tensors[3], "model", nodes)};
}

int32_t id_or_none(int64_t id, int64_t count, const char* name) {
  require(id >= -1 && id < count, name, ": expected -1 to ", count - 1, ", got ", id);
  return static_cast<int32_t>(id);
}

void require_spellings(const Vocabulary& words) {
  require(std::ranges::is_sorted(words.spelling_words), "spelling_words: expected them in rising order");
  for (int32_t begin = 0; const int32_t end : words.spelling_ends) {
    require(begin < end, "spelling_ends: expected a token in each spelling");
    begin = end;
  }
  require(std::ranges::count(words.tokens, words.blank) == 0, "tokens: expected no blank in a spelling");
}

// Frees the vector, so that no more than one column is held twice.
template <class T>
Tensor take(const Call& call, std::vector<T>& values) {
  const Tensor tensor = call.empty({std::ssize(values)}, torchext::dtype_of<T>());
  std::ranges::copy(values, call.array<T>(tensor, "result").data);
  values = std::vector<T>();
  return tensor;
}

// The arguments are those of `Vocabulary`, and the results those of `FrameGraph`.
TensorList ctc_graph(const TensorList& model, const Tensor& graph_words, int64_t start_word, int64_t end_word,
                     const Tensor& tokens, const Tensor& spelling_ends, const Tensor& spelling_words,
                     const Tensor& own_scores, const Tensor& bonuses, bool names_twins_last, int64_t blank,
                     int64_t delimiter, int64_t unknown_word, const Tensor& first_scores,
                     const Tensor& later_scores, const Tensor& free_targets, const Tensor& free_ends) {
  const Call call(graph_words, "graph_words");
  const Views view{call};
  const int64_t known = graph_words.numel();
  const int64_t words = bonuses.numel();
  const int64_t spellings = spelling_ends.numel();
  const int64_t letters = first_scores.numel();
  const int64_t free_states = free_ends.numel();
  require(free_states > 0 && free_states < kMostStates, "free_ends: expected 1 to 2^29 - 1 states");
  require(model.size() == 4, "model: expected 4 tensors, got ", model.size());
  require(in_range(blank, kMostTokens) && letters <= kMostTokens, "expected tokens from 0 to 2^24 - 1");
  require(in_range(unknown_word, words), "unknown_word: expected a word or 0, got ", unknown_word);
  const Vocabulary vocabulary{
      .graph_words = view.ids(graph_words, "graph_words", known, words),
      .start_word = id_or_none(start_word, known, "start_word"),
      .end_word = id_or_none(end_word, known, "end_word"),
      .tokens = view.ids(tokens, "tokens", tokens.numel(), kMostTokens),
      .spelling_ends = view.ids(spelling_ends, "spelling_ends", spellings, tokens.numel() + 1),
      .spelling_words = view.ids(spelling_words, "spelling_words", spellings, words),
      .own_scores = view.scores(own_scores, "own_scores", words),
      .bonuses = view.scores(bonuses, "bonuses", words),
      .names_twins_last = names_twins_last,
      .blank = static_cast<int32_t>(blank),
      .delimiter = id_or_none(delimiter, kMostTokens, "delimiter"),
      .unknown_word = static_cast<int32_t>(unknown_word),
      .first_scores = view.scores(first_scores, "first_scores", letters),
      .later_scores = view.scores(later_scores, "later_scores", letters),
      .free_targets = view.ids(free_targets, "free_targets", free_states * letters, free_states),
      .free_ends = view.ids(free_ends, "free_ends", free_states, 2),
  };
  require_spellings(vocabulary);

  FrameGraph graph =
      add_frames(spell(view_model(view, model, known), vocabulary), vocabulary.blank, vocabulary.delimiter);
  return {take(call, graph.sources), take(call, graph.targets),    take(call, graph.pdfs),
          take(call, graph.scores),  take(call, graph.words),      take(call, graph.finals),
          take(call, graph.roles),   take(call, graph.bonus_arcs), take(call, graph.bonuses)};
}

}  // namespace
}  // namespace torchext::decode

TORCHEXT_CONSTANT(most_ctc_tokens, torchext::decode::kMostTokens);
TORCHEXT_CONSTANT(role_first_token, torchext::decode::kFirstToken);
TORCHEXT_CONSTANT(roles, torchext::decode::kRoles);

TORCHEXT_OPERATORS(
    {"_decode_ctc_graph(Tensor[] model, Tensor graph_words, int start_word, int end_word, Tensor tokens, "
     "Tensor spelling_ends, Tensor spelling_words, Tensor own_scores, Tensor bonuses, bool names_twins_last, "
     "int blank, int delimiter, int unknown_word, Tensor first_scores, Tensor later_scores, "
     "Tensor free_targets, Tensor free_ends) -> Tensor[]",
     TORCH_BOX(torchext::decode::ctc_graph)})
