#include "attention/beam_step/beam_step.h"
#include "core/constants.h"
#include "parallel/rows_binding.h"

namespace torchext::attention {
namespace {

Strided broadcast_ban(const Call& call, const Tensor& banned, const Tensor& logits) {
  call.require_dtype(banned, "banned", DType::kBool);
  Strided view{.data = banned.data_ptr(), .dtype = DType::kBool, .given = true};
  const int64_t missing = logits.dim() - banned.dim();
  bool fits = missing >= 0;
  for (int64_t i = 0; fits && i < banned.dim(); ++i) {
    fits = banned.size(i) == 1 || banned.size(i) == logits.size(missing + i);
    view.strides[missing + i] = banned.size(i) == 1 ? 0 : banned.stride(i);
  }
  if (!fits)
    fail("banned: expected a shape that broadcasts to ", shape_text(logits), ", got ", shape_text(banned));
  return view;
}

// For a k above kMostSelected it returns every candidate's score, [B, K * V], and no indices.
std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& logits, const Tensor& beam_scores, int64_t k,
                                           const OptionalTensor& banned, const OptionalTensor& finished,
                                           std::optional<int64_t> eos, bool normalize) {
  Call call(logits, "logits");
  BeamStep op;
  op.logits = call.reals(logits, "logits", 3, "[B, K, V]");
  op.beam_scores = call.reals(beam_scores, "beam_scores", 2, "[B, K]");
  op.normalize = normalize;
  const int64_t sentences = op.logits.sizes[0];
  Call::require_shape(beam_scores, "beam_scores", {sentences, op.beams()});
  if (banned) op.banned = broadcast_ban(call, *banned, logits);
  if (finished) {
    call.require_dtype(*finished, "finished", DType::kBool);
    Call::require_shape(*finished, "finished", {sentences, op.beams()});
    require(eos.has_value(), "eos: expected the token that finished hypotheses emit, got None");
    op.finished = strided(*finished);
  }
  op.eos = eos.value_or(0);
  require(!eos || in_range(op.eos, op.vocabulary()), "eos: expected a token in [0, ", op.vocabulary(),
          "), got ", op.eos);
  const int64_t candidates = op.beams() * op.vocabulary();
  require(k >= 1 && k <= candidates, "k: expected a number from 1 to K * V = ", candidates, ", got ", k);
  constexpr int64_t kMostChunks = int64_t{1} << 30;
  require(sentences * op.beams() * op.row_chunks() <= kMostChunks, "logits: expected at most 2^30 chunks of ",
          kChunkTokens, " tokens, got shape ", shape_text(logits));

  op.k = k <= kMostSelected ? k : 0;
  const DType dtype = larger(widened(op.logits.dtype), widened(op.beam_scores.dtype));
  const Tensor scores = call.empty({sentences, op.k > 0 ? k : candidates}, dtype);
  const Tensor parents = call.empty({sentences, op.k}, DType::kInt64);
  const Tensor tokens = call.empty({sentences, op.k}, DType::kInt64);
  op.scores = {strided(scores)};
  op.parents = static_cast<int64_t*>(parents.data_ptr());
  op.tokens = static_cast<int64_t*>(tokens.data_ptr());
  beam_step(op, call);
  return {scores, parents, tokens};
}

}  // namespace
}  // namespace torchext::attention

TORCHEXT_CONSTANT(most_selected, torchext::attention::kMostSelected);

TORCHEXT_OPERATORS(
    {"_beam_step_forward(Tensor logits, Tensor beam_scores, SymInt k, Tensor? banned, "
     "Tensor? finished, int? eos, bool normalize) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::attention::forward)})
