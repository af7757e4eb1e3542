#include "attention/layer_norm/layer_norm.h"
#include "core/constants.h"
#include "parallel/rows_binding.h"

namespace torchext::attention {
namespace {

// The parameter as the kernels take it: contiguous, in the dtype of x or in float32.
OptionalTensor parameter(const Call& call, const OptionalTensor& tensor, const char* name,
                         const RowTensor& x) {
  if (!tensor) return tensor;
  const DType dtype = call.reals(tensor, name, 1, "[D]").dtype;
  Call::require_shape(*tensor, name, {row_width(x.view())});
  require_same_width(*tensor, name, x.tensor(), "x");
  if (tensor->is_contiguous() && (dtype == x.view().dtype || dtype == DType::kFloat32)) return tensor;
  Tensor converted = call.empty({tensor->size(0)}, widened(dtype));
  return torch::stable::copy_(converted, *tensor);
}

Reals view_of(const OptionalTensor& tensor) { return tensor ? Reals{strided(*tensor)} : Reals{}; }

std::tuple<Tensor, Tensor> forward(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
                                   double eps) {
  const Call call(x, "x");
  const RowTensor input(call, x, "x");
  const OptionalTensor weights = parameter(call, weight, "weight", input);
  const OptionalTensor biases = parameter(call, bias, "bias", input);
  require(eps >= 0, "eps: expected 0 or more, got ", eps);
  const RowTensor out = RowTensor::like(call, x);
  const Tensor moments = call.empty({row_count(input.view()), kMomentFields}, widened(dtype_of(x)));
  if (row_width(input.view()) == 0) call.fill_bytes(moments, 0);
  layer_norm({{out.view(), input.view(), view_of(weights), moments.data_ptr()}, view_of(biases), eps},
             call.queue());
  return {out.tensor(), moments};
}

// The second result stacks the gradients of weight and bias, or has no rows if they are not wanted.
std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& x, const OptionalTensor& weight,
                                    const OptionalTensor& bias, const Tensor& moments, bool with_parameters) {
  Call call(x, "x");
  const RowTensor input(call, x, "x");
  require_like(call, grad, "grad", x);
  const RowTensor grads(call, grad, "grad");
  const OptionalTensor weights = parameter(call, weight, "weight", input);
  const DType wide = widened(dtype_of(x));
  call.require_dtype(moments, "moments", wide);
  Call::require_shape(moments, "moments", {row_count(input.view()), kMomentFields});
  require(moments.is_contiguous(), "moments: expected a contiguous tensor, got a strided one");

  const RowTensor out = RowTensor::like(call, x);
  const bool alike = weight && (!bias || dtype_of(*bias) == dtype_of(*weight));
  const Tensor parameters =
      call.empty({with_parameters ? 2 : 0, row_width(input.view())}, alike ? dtype_of(*weight) : wide);
  const LayerNormGradient op{{out.view(), input.view(), view_of(weights), moments.data_ptr()}, grads.view()};
  layer_norm_gradients(op, with_parameters ? Reals{strided(parameters)} : Reals{}, call);
  return {out.tensor(), parameters};
}

}  // namespace
}  // namespace torchext::attention

TORCHEXT_CONSTANT(moment_fields, torchext::attention::kMomentFields);

TORCHEXT_OPERATORS(
    {"_layer_norm_forward(Tensor x, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::attention::forward)},
    {"_layer_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor moments, "
     "bool with_parameters) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::attention::backward)})
