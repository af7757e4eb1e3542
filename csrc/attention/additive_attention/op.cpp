#include "attention/additive_attention/additive_attention.h"
#include "attention/arguments.h"

namespace torchext::attention {
namespace {

SharedStates check_inputs(Call& call, const Tensor& query, const Tensor& keys, const Tensor& v,
                          const PositionArguments& arguments) {
  const Reals states = call.reals(keys, "keys", 3, "[B, S, A]");
  const int64_t hypotheses = call.reals(query, "query", 2, "[N, A]").sizes[0];
  Call::require_shape(query, "query", {hypotheses, states.sizes[2]});
  require_same_width(query, "query", keys, "keys");
  call.require_floating(v, "v");
  Call::require_shape(v, "v", {states.sizes[2]});
  require_same_width(v, "v", keys, "keys");
  SharedStates shared = arguments.share(call, "query", hypotheses, states);
  list_groups(call, shared.groups, call.scratch<int32_t>(shared.groups.entries()));
  return shared;
}

Tensor forward(const Tensor& query, const Tensor& keys, const Tensor& v, const OptionalTensor& lengths,
               const OptionalTensor& mask, const OptionalTensor& index) {
  Call call(keys, "keys");
  const SharedStates shared = check_inputs(call, query, keys, v, {lengths, mask, index});
  const Tensor out = call.empty({shared.groups.hypotheses, shared.length()}, widened(shared.states.dtype));
  if (out.numel() > 0) {
    pair_sums(PairSums<Energy>{shared, {strided(query)}, {strided(v)}, {strided(out)}}, call.queue());
  }
  raise_fault(call, shared.groups.positions);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& query, const Tensor& keys,
                                            const Tensor& v, const OptionalTensor& lengths,
                                            const OptionalTensor& mask, const OptionalTensor& index) {
  Call call(keys, "keys");
  const SharedStates shared = check_inputs(call, query, keys, v, {lengths, mask, index});
  call.require_dtype(grad, "grad", widened(shared.states.dtype));
  Call::require_shape(grad, "grad", {shared.groups.hypotheses, shared.length()});
  const Tensor dense = grad.is_contiguous() ? grad : torch::stable::contiguous(grad);
  const Tensor grad_query = empty_like(call, query);
  const Tensor grad_keys = empty_like(call, keys);
  const Tensor grad_v = empty_like(call, v);
  energy_gradients({shared,
                    {strided(dense)},
                    {strided(query)},
                    {strided(v)},
                    {strided(grad_query)},
                    {strided(grad_keys)},
                    {strided(grad_v)}},
                   call);
  raise_fault(call, shared.groups.positions);
  return {grad_query, grad_keys, grad_v};
}

}  // namespace
}  // namespace torchext::attention

TORCHEXT_OPERATORS({"_additive_energies_forward(Tensor query, Tensor keys, Tensor v, Tensor? lengths, "
                    "Tensor? mask, Tensor? index) -> Tensor",
                    TORCH_BOX(torchext::attention::forward)},
                   {"_additive_energies_backward(Tensor grad, Tensor query, Tensor keys, Tensor v, "
                    "Tensor? lengths, Tensor? mask, Tensor? index) -> (Tensor, Tensor, Tensor)",
                    TORCH_BOX(torchext::attention::backward)})
