#include "core/constants.h"
#include "core/path_results.h"
#include "lattice/arguments.h"
#include "lattice/n_best/n_best.h"

namespace torchext::lattice {
namespace {

constexpr int64_t kMostHypotheses = int64_t{1} << 24;

// `size` is [n, 0]. Returns the fields of NBest, with float64 scores. Then come the edges of all paths, if
// they are wanted, and [B, n]: where each path's end.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> n_best_forward(
    const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
    const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale, double word_penalty,
    const Tensor& size, bool want_paths) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  Call::require_rank(size, "size", 2, "[n, 0]");
  const int64_t n = size.size(0);
  require(n >= 1 && n <= kMostHypotheses, "n: expected 1 to 2^24, got ", n);
  require(n * batch.items <= kMostRows, "n: expected B * n below 2^30, got ", batch.items, " * ", n);

  const Tensor score = call.empty({batch.items, n}, DType::kFloat64);
  const Tensor word_lengths = call.empty({batch.items, n}, DType::kInt64);
  const Tensor path_ends = call.empty({batch.items, n}, DType::kInt32);
  const Hypotheses hypotheses{call.array<double>(score, "score"),
                              call.array<int64_t>(word_lengths, "word_lengths"),
                              call.array<int32_t>(path_ends, "path_ends")};
  const Rankings rankings =
      rank_sequences(call, scored_skeleton(call, batch, scoring), static_cast<int32_t>(n));
  const auto [most_words, edges] = measure_hypotheses(call, rankings, want_paths, hypotheses);
  const Tensor words = call.empty({batch.items, n, most_words}, DType::kInt64);
  call.fill_bytes(words, 0);
  const Tensor path_edges = call.empty({edges}, DType::kInt32);
  trace_hypotheses(call, rankings, hypotheses, longs(words), most_words,
                   call.array<int32_t>(path_edges, "path_edges"));
  return {score, words, word_lengths, path_edges, path_ends};
}

// The gradient of the edges' whole scores, in float64.
Tensor n_best_backward(const Tensor& grad, const TensorList& lattices, const Tensor& score,
                       const Tensor& path_edges, const Tensor& path_ends) {
  Call call = begin_call({}, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Reals incoming = call.reals(grad, "grad", 2, "[B, n]");
  const std::initializer_list<int64_t> shape{batch.items, incoming.sizes[1]};
  Call::require_shape(grad, "grad", shape);
  Call::require_shape(score, "score", shape);
  Call::require_shape(path_ends, "path_ends", shape);
  const auto edges = call.array<const int32_t>(path_edges, "path_edges");
  const Lists paths{call.array<const int32_t>(path_ends, "path_ends"), edges.size};
  const Tensor sums = call.empty({batch.totals[kEdges]}, DType::kFloat64);
  call.fill_bytes(sums, 0);
  spread_to_paths(call, batch, incoming, call.reals(score, "score", 2, "[B, n]"), paths, edges,
                  call.array<double>(sums, "sums"));
  return sums;
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_CONSTANT(most_hypotheses, torchext::lattice::kMostHypotheses);

TORCHEXT_OPERATORS(
    {"_lattice_n_best_forward(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor size, bool want_paths) "
     "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::n_best_forward)},
    {"_lattice_n_best_backward(Tensor grad, Tensor[] lattices, Tensor score, Tensor path_edges, "
     "Tensor path_ends) -> Tensor",
     TORCH_BOX(torchext::lattice::n_best_backward)})
