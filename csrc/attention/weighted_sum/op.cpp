#include "attention/arguments.h"
#include "attention/weighted_sum/weighted_sum.h"

namespace torchext::attention {
namespace {

SharedStates check_inputs(Call& call, const Tensor& weights, const Tensor& values,
                          const PositionArguments& arguments) {
  const Reals states = call.reals(values, "values", 3, "[B, S, D]");
  const int64_t hypotheses = call.reals(weights, "weights", 2, "[N, S]").sizes[0];
  Call::require_shape(weights, "weights", {hypotheses, states.sizes[1]});
  require_same_width(weights, "weights", values, "values");
  return arguments.share(call, "weights", hypotheses, states);
}

// Returns the sums, and the groups' lists for the backward pass.
std::tuple<Tensor, Tensor> forward(const Tensor& weights, const Tensor& values, const OptionalTensor& lengths,
                                   const OptionalTensor& mask, const OptionalTensor& index) {
  Call call(values, "values");
  SharedStates shared = check_inputs(call, weights, values, {lengths, mask, index});
  const Tensor lists = call.empty({Workspace::array_size(shared.groups.entries())}, DType::kInt32);
  list_groups(call, shared.groups, call.array<int32_t>(lists, "lists"));
  const Tensor out = call.empty({shared.groups.hypotheses, shared.depth()}, shared.states.dtype);
  if (out.numel() > 0) weighted_sum({shared, {strided(weights)}, {strided(out)}}, call);
  raise_fault(call, shared.groups.positions);
  return {out, lists};
}

// A gradient that is not wanted has no rows.
std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& weights, const Tensor& values,
                                    const OptionalTensor& lengths, const OptionalTensor& mask,
                                    const OptionalTensor& index, const Tensor& lists, bool of_weights,
                                    bool of_values) {
  Call call(values, "values");
  SharedStates shared = check_inputs(call, weights, values, {lengths, mask, index});
  Call::require_shape(lists, "lists", {shared.groups.entries()});
  shared.groups.place(call.array<const int32_t>(lists, "lists").data);
  const int64_t hypotheses = shared.groups.hypotheses;
  call.require_dtype(grad, "grad", shared.states.dtype);
  Call::require_shape(grad, "grad", {hypotheses, shared.depth()});
  const Tensor grad_weights = call.empty({of_weights ? hypotheses : 0, shared.length()}, dtype_of(weights));
  const Tensor grad_values =
      call.empty({of_values ? values.size(0) : 0, shared.length(), shared.depth()}, shared.states.dtype);
  weighted_sum_gradients({shared, {strided(grad)}, {}, {strided(grad_weights)}},
                         {shared, {strided(weights)}, {strided(grad)}, {strided(grad_values)}}, call);
  raise_fault(call, shared.groups.positions);
  return {grad_weights, grad_values};
}

}  // namespace
}  // namespace torchext::attention

TORCHEXT_OPERATORS(
    {"_weighted_sum_forward(Tensor weights, Tensor values, Tensor? lengths, Tensor? mask, "
     "Tensor? index) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::attention::forward)},
    {"_weighted_sum_backward(Tensor grad, Tensor weights, Tensor values, Tensor? lengths, "
     "Tensor? mask, Tensor? index, Tensor lists, bool of_weights, bool of_values) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::attention::backward)})
