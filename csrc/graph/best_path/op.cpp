#include "core/path_results.h"
#include "graph/arguments.h"
#include "graph/best_path/best_path.h"
#include "parallel/steps.h"

namespace torchext::graph {
namespace {

// Returns the fields of BestPath.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> best_path(const Tensor& scores, const TensorList& graphs,
                                                             const Tensor& lengths,
                                                             const OptionalTensor& log_prior,
                                                             double acoustic_scale) {
  Call call(scores, "scores");
  const Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const Swept swept = sweep_graphs(call, frames, graphs, "graphs", {SemiringKind::kTropical});
  const auto& sizes = frames.scores.sizes;
  const int64_t on_arc = size_in(graphs[kMostArcWords], "graphs");
  const int64_t on_final = size_in(graphs[kMostFinalWords], "graphs");
  require_intact(on_arc <= graphs[kArcWords].numel() && on_final <= graphs[kFinalWords].numel(), "graphs");
  const int64_t most_words = (sizes[1] * on_arc) + on_final;
  const auto [score, pdfs, words, word_frames, word_lengths] =
      PathResults(call, widened(frames.scores.dtype), sizes[0], sizes[1], most_words);
  for_each(TracePaths{swept.trellis,
                      {strided(score)},
                      longs(pdfs),
                      longs(words),
                      longs(word_frames),
                      longs(word_lengths),
                      most_words},
           sizes[0], call.queue());
  raise_fault(call, frames);
  return {score, pdfs, words, word_frames, word_lengths};
}

// The best scores from each state onwards and up to it, as in Trellis, and the totals [B, 2].
std::tuple<Tensor, Tensor> best_scores(const Tensor& scores, const TensorList& graphs, const Tensor& lengths,
                                       const OptionalTensor& log_prior, double acoustic_scale) {
  Call call(scores, "scores");
  const Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const Swept swept = sweep_graphs(call, frames, graphs, "graphs", {SemiringKind::kTropical, true});
  raise_fault(call, frames);
  return {swept.scores, swept.totals};
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS({"_graph_best_path(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, "
                    "float acoustic_scale) "
                    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
                    TORCH_BOX(torchext::graph::best_path)},
                   {"_graph_best_scores(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, "
                    "float acoustic_scale) "
                    "-> (Tensor, Tensor)",
                    TORCH_BOX(torchext::graph::best_scores)})
