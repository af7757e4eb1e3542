#include "core/path_results.h"
#include "graph/ctc/arguments.h"
#include "graph/ctc_align/ctc_align.h"

namespace torchext::graph::ctc {
namespace {

constexpr char kLayout[] = "[B, T, V]";

// Returns the fields of CTCAlignment.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> ctc_align(const Tensor& log_probs, const Tensor& targets,
                                                             const Tensor& input_lengths,
                                                             const Tensor& target_lengths, int64_t blank) {
  Call call(log_probs, "log_probs");
  const Reals scores = call.reals(log_probs, "log_probs", 3, kLayout);
  Call::require_rank(targets, "targets", 2, "[B, U]");
  const Problem problem = problem_of(call, scores, kLayout, targets, input_lengths, target_lengths, blank);
  const int64_t items = problem.items.size;
  const DType dtype = widened(scores.dtype);
  const Tensor score = call.empty({items}, dtype);
  const Tensor path = call.empty({items, problem.frames()}, DType::kInt64);
  const Tensor starts = call.empty({items, problem.most_labels}, DType::kInt64);
  const Tensor ends = call.empty({items, problem.most_labels}, DType::kInt64);
  const Tensor token_scores = call.empty({items, problem.most_labels}, dtype);
  align(call, {problem,
               {strided(score)},
               longs(path),
               longs(starts),
               longs(ends),
               {{token_scores.data_ptr(), dtype, true, {}, {1}}}});
  return {score, path, starts, ends, token_scores};
}

}  // namespace
}  // namespace torchext::graph::ctc

TORCHEXT_OPERATORS(
    {"_graph_ctc_align(Tensor log_probs, Tensor targets, Tensor input_lengths, "
     "Tensor target_lengths, int blank) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::graph::ctc::ctc_align)})
