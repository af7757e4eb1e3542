#include "align/risk/risk.h"
#include "core/binding.h"
#include "parallel/partial_sums.h"

namespace torchext::align {
namespace {

RiskStep step_of(const Call& call, const Tensor& log_probs, const Tensor& risks) {
  RiskStep step;
  step.log_probs = call.reals(log_probs, "log_probs", 2, "[B, N]");
  call.require_device(risks, "risks");
  if (dtype_of(risks) != DType::kInt64) call.require_floating(risks, "risks");
  Call::require_shape(risks, "risks", {log_probs.size(0), log_probs.size(1)});
  step.risks = strided(risks);
  return step;
}

Tensor forward(const Tensor& log_probs, const Tensor& risks) {
  const Call call(log_probs, "log_probs");
  RiskStep step = step_of(call, log_probs, risks);
  const DType dtype = step.risks.dtype == DType::kFloat64 ? DType::kFloat64 : widened(step.log_probs.dtype);
  Tensor losses = call.empty({log_probs.size(0)}, dtype);
  step.losses = flattened({strided(losses)});
  expected_risks(step, call.queue());
  return losses;
}

// The gradient of integer risks is `[B, 0]`.
std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& log_probs, const Tensor& risks) {
  const Call call(log_probs, "log_probs");
  RiskStep step = step_of(call, log_probs, risks);
  const int64_t count = log_probs.size(0);
  step.loss_gradients = call.reals(grad, "grad", 1, "[B]");
  Call::require_shape(grad, "grad", {count});
  const bool counts = step.risks.dtype == DType::kInt64;
  Tensor log_prob_gradient = call.empty({count, log_probs.size(1)}, step.log_probs.dtype);
  Tensor risk_gradient =
      call.empty({count, counts ? 0 : log_probs.size(1)}, counts ? DType::kFloat32 : step.risks.dtype);
  step.log_prob_gradient = flattened({strided(log_prob_gradient)});
  if (!counts) step.risk_gradient = flattened({strided(risk_gradient)});
  expected_risks(step, call.queue());
  return {log_prob_gradient, risk_gradient};
}

}  // namespace
}  // namespace torchext::align

TORCHEXT_OPERATORS(
    {"_expected_risk_forward(Tensor log_probs, Tensor risks) -> Tensor",
     TORCH_BOX(&torchext::align::forward)},
    {"_expected_risk_backward(Tensor grad, Tensor log_probs, Tensor risks) -> (Tensor, Tensor)",
     TORCH_BOX(&torchext::align::backward)})
