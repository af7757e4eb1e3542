#include "attention/arguments.h"
#include "attention/softmax/softmax.h"

namespace torchext::attention {
namespace {

SoftmaxRows check_rows(Call& call, const RowTensor& out, const PositionArguments& arguments, double scale) {
  require(std::fabs(scale) <= std::numeric_limits<float>::max() / 2,
          "scale: expected a finite number below 1e38 in size, got ", scale);
  if (out.tensor().dim() < 2 && (arguments.lengths || arguments.mask || arguments.index)) {
    fail("scores: expected shape [N, ..., S], got ", shape_text(out.tensor()));
  }
  const int64_t hypotheses = out.view().sizes[0];
  return {
      out.view(),
      arguments.check(call, "scores", hypotheses, arguments.sentences_for(hypotheses), row_width(out.view())),
      scale};
}

Tensor forward(const Tensor& scores, const OptionalTensor& lengths, const OptionalTensor& mask,
               const OptionalTensor& index, double scale, bool log) {
  Call call(scores, "scores");
  const RowTensor input(call, scores, "scores");
  const RowTensor out = RowTensor::like(call, scores);
  const SoftmaxRows rows = check_rows(call, out, {lengths, mask, index}, scale);
  softmax(rows, input.view(), log, call.queue());
  raise_fault(call, rows.positions);
  return out.tensor();
}

Tensor backward(const Tensor& grad, const Tensor& result, const OptionalTensor& lengths,
                const OptionalTensor& mask, const OptionalTensor& index, double scale, bool log) {
  Call call(result, "result");
  const RowTensor results(call, result, "result");
  require_like(call, grad, "grad", result);
  const RowTensor grads(call, grad, "grad");
  const RowTensor out = RowTensor::like(call, result);
  const SoftmaxRows rows = check_rows(call, out, {lengths, mask, index}, scale);
  softmax_gradient(rows, grads.view(), results.view(), log, call.queue());
  raise_fault(call, rows.positions);
  return out.tensor();
}

}  // namespace
}  // namespace torchext::attention

TORCHEXT_OPERATORS({"_masked_softmax_forward(Tensor scores, Tensor? lengths, Tensor? mask, Tensor? index, "
                    "float scale, bool log) -> Tensor",
                    TORCH_BOX(torchext::attention::forward)},
                   {"_masked_softmax_backward(Tensor grad, Tensor result, Tensor? lengths, Tensor? mask, "
                    "Tensor? index, float scale, bool log) -> Tensor",
                    TORCH_BOX(torchext::attention::backward)})
