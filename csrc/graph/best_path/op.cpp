#include "core/path_results.h"
#include "graph/arguments.h"
#include "graph/best_path/best_path.h"
#include "graph/sweeps.h"

namespace torchext::graph {
namespace {

// Returns the fields of BestPath.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> best_path(const Tensor& scores, const TensorList& graphs,
                                                             const Tensor& lengths,
                                                             const OptionalTensor& log_prior,
                                                             double acoustic_scale) {
  Call call(scores, "scores");
  const Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const GivenGraphs given = graphs_for(call, frames, graphs, "graphs");
  const Trellis trellis = best_paths(call, frames, given, Wanted::kBestArcs);
  const auto& sizes = frames.scores.sizes;
  const int64_t most_words = (sizes[1] * given.summary.most_arc_words) + given.summary.most_final_words;
  const auto [score, pdfs, words, word_frames, word_lengths] =
      PathResults(call, widened(frames.scores.dtype), sizes[0], sizes[1], most_words);
  trace_paths(
      trellis,
      {{strided(score)}, longs(pdfs), longs(words), longs(word_frames), longs(word_lengths), most_words},
      call.queue());
  raise_fault(frames, call.fault());
  return {score, pdfs, words, word_frames, word_lengths};
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS(
    {"_graph_best_path(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, "
     "float acoustic_scale) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::graph::best_path)})
