#include "lattice/arguments.h"
#include "lattice/path_sums/path_sums.h"

namespace torchext::lattice {
namespace {

// float64: the sums, [B, n], or with their `grad`, the gradient of the edges' whole scores.
Tensor path_sums(const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
                 const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale,
                 double word_penalty, const Tensor& words, const Tensor& word_lengths,
                 const OptionalTensor& grad) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  const Sequences sequences{call.indices(words, "words", 3, "[B, n, W]"),
                            call.indices(word_lengths, "word_lengths", 2, "[B, n]")};
  const int64_t n = sequences.words.sizes[1];
  const int64_t width = sequences.words.sizes[2];
  require(n <= kMostRows && width <= kMostRows, "words: expected n and W below 2^30, got ",
          shape_text(words));
  Call::require_shape(words, "words", {batch.items, n, width});
  Call::require_shape(word_lengths, "word_lengths", {batch.items, n});
  if (grad) Call::require_shape(*grad, "grad", {batch.items, n});
  const Reals incoming = call.reals(grad, "grad", 2, "[B, n]");

  const Tensor result = grad ? call.empty({batch.totals[kEdges]}, DType::kFloat64)
                             : call.empty({batch.items, n}, DType::kFloat64);
  const Array<double> values = call.array<double>(result, "sums");
  const Skeleton skeleton = scored_skeleton(call, batch, scoring);
  if (grad) {
    call.fill_bytes(result, 0);
    differentiate_sums(call, skeleton, sequences, incoming, batch.rows(kEdges), values);
  } else {
    sum_paths(call, skeleton, sequences, values);
  }
  return result;
}

Tensor path_sums_forward(const OptionalTensor& scores, const TensorList& lattices,
                         const OptionalTensor& log_prior, const OptionalTensor& edge_scores,
                         double acoustic_scale, double graph_scale, double word_penalty, const Tensor& words,
                         const Tensor& word_lengths) {
  return path_sums(scores, lattices, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty, words,
                   word_lengths, {});
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_path_sums_forward(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor words, Tensor word_lengths) -> "
     "Tensor",
     TORCH_BOX(torchext::lattice::path_sums_forward)},
    {"_lattice_path_sums_backward(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor words, Tensor word_lengths, "
     "Tensor? incoming) -> Tensor",
     TORCH_BOX(torchext::lattice::path_sums)})
