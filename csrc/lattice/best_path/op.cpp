#include "core/path_results.h"
#include "lattice/arguments.h"
#include "lattice/best_path/best_path.h"

namespace torchext::lattice {
namespace {

// Returns the fields of BestPath, then what _lattice_backward needs.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> best_path_forward(
    const OptionalTensor& scores, const TensorList& lattices, const OptionalTensor& log_prior,
    const OptionalTensor& edge_scores, double acoustic_scale, double graph_scale, double word_penalty) {
  Call call = begin_call(scores, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Scoring scoring =
      view_scoring(call, batch, scores, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty);
  const int64_t frames = scores && !scoring.by_cell ? scoring.scores.sizes[1] : batch.longest;
  const auto [score, pdfs, words, word_frames, word_lengths] =
      PathResults(call, scoring.result_dtype(), batch.items, frames, batch.most_words);
  const Saved saved(call, batch, {});
  call.fill_bytes(saved.tensor, 0);
  find_best_paths(call, batch, scoring,
                  {{strided(score)},
                   frames,
                   longs(pdfs),
                   longs(words),
                   longs(word_frames),
                   longs(word_lengths),
                   saved.lattices.edges,
                   saved.lattices.cells,
                   saved.weights});
  return {score, pdfs, words, word_frames, word_lengths, saved.tensor};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_best_path_forward(Tensor? scores, Tensor[] lattices, Tensor? log_prior, Tensor? edge_scores, "
     "float acoustic_scale, float graph_scale, float word_penalty) "
     "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::best_path_forward)})
