#include "core/path_results.h"
#include "lattice/arguments.h"
#include "lattice/mbr/mbr.h"

namespace torchext::lattice {
namespace {

// Returns the fields of MbrResult. Unless it is to `improve` the given words, they keep their width.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> mbr(
    const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
    const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale, double word_penalty,
    const Tensor& words, const Tensor& word_lengths, bool improve) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  const Indices given = call.indices(words, "words", 2, "[B, W]");
  const Indices lengths = call.indices(word_lengths, "word_lengths", 1, "[B]");
  Call::require_shape(words, "words", {batch.items, given.sizes[1]});
  Call::require_shape(word_lengths, "word_lengths", {batch.items});

  const Transcripts found =
      minimize_risk(call, batch, scored_skeleton(call, batch, scoring), given, lengths, improve);
  const int64_t width = improve ? found.longest : given.sizes[1];
  const Tensor best = call.empty({batch.items, width}, DType::kInt64);
  const Tensor confidences = call.empty({batch.items, width}, scoring.result_dtype());
  const Tensor frames = call.empty({batch.items, width}, DType::kInt64);
  const Tensor best_lengths = call.empty({batch.items}, DType::kInt64);
  const Tensor errors = call.empty({batch.items}, scoring.result_dtype());
  Reals flat{strided(confidences)};
  flat.strides[0] = 1;
  write_transcripts(call, found,
                    {width, longs(best), flat, longs(frames), longs(best_lengths), {strided(errors)}});
  return {best, confidences, frames, best_lengths, errors};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_mbr(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty, Tensor words, Tensor word_lengths, "
     "bool improve) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::mbr)})
