#include <bit>
#include <functional>

#include "matrix/arguments.h"
#include "matrix/elementwise/elementwise.h"

namespace torchext::matrix {
namespace {

using Named = std::pair<const Tensor*, const char*>;

Reals as_one_row(const Stack& stack) {
  Reals view = stack.view;
  view.sizes[0] = view.sizes[1] = view.strides[2] = 1;
  view.sizes[2] = stack.tensor.numel();
  return view;
}

constexpr int kInPlace = 0;

// With `count` new results, or in place. Only rescale_bias has faults, and a `total`.
TensorList map(const std::function<void(const Operands&, Queue)>& run, int count,
               std::initializer_list<Named> arguments, double total = 1) {
  const auto& [first, first_name] = *arguments.begin();
  Call call(*first, first_name);
  call.require_floating(*first, first_name);
  const Shape shape = shape_of(*first);
  const DType dtype = dtype_of(*first);
  std::vector<Stack> inputs;
  for (const auto& [tensor, name] : arguments) inputs.push_back(matching(call, *tensor, name, dtype, shape));
  const bool dense = std::ranges::all_of(inputs, [](const Stack& in) { return in.tensor.is_contiguous(); });
  const auto view_of = [&](const Stack& stack) { return dense ? as_one_row(stack) : stack.view; };

  Operands op{.inputs = {}, .results = {}, .faults = call.fault_log()};
  TensorList results;
  for (size_t n = 0; n < inputs.size(); ++n) op.inputs[n] = view_of(inputs[n]);
  for (int n = 0; n < (count == kInPlace ? std::ssize(inputs) : count); ++n) {
    const Stack result = count == kInPlace ? inputs[n] : fresh(call, shape, dtype);
    op.results[n] = view_of(result);
    results.push_back(result.tensor);
  }
  run(op, call.queue());
  if (const auto fault = call.fault()) {
    const auto share = std::bit_cast<double>(fault->value) / total;
    const auto refuse = [&](auto shown) {
      fail("activity: expected 0 <= activity / total < 1.01, got ", shown, " at position ", fault->item);
    };
    if (dtype == DType::kFloat64) refuse(share);
    refuse(static_cast<float>(share));
  }
  return results;
}

Tensor mul_div_forward(const Tensor& a, const Tensor& b, const Tensor& c) {
  return map(mul_div, 1, {{&a, "a"}, {&b, "b"}, {&c, "c"}})[0];
}

TensorList mul_div_backward(const Tensor& grad, const Tensor& a, const Tensor& b, const Tensor& c) {
  return map(mul_div_gradient, 3, {{&a, "a"}, {&b, "b"}, {&c, "c"}, {&grad, "grad"}});
}

// As far as that is cheap to tell, which is also as far as PyTorch looks.
bool overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto begin = [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data_ptr()); };
  const auto reach = [](const Tensor& tensor) { return tensor.numel() * tensor.element_size(); };
  if (!a.is_contiguous() || !b.is_contiguous()) return begin(a) == begin(b);
  return begin(a) < begin(b) + reach(b) && begin(b) < begin(a) + reach(a);
}

// `rates`, if given, holds l1 and lr.
void l1_step_(Tensor weight, Tensor grad, double l1, double lr, const OptionalTensor& rates) {
  require(l1 >= 0 && std::isfinite(l1), "l1: expected a finite number of 0 or more, got ", l1);
  require(std::isfinite(lr), "lr: expected a finite number, got ", lr);
  const std::initializer_list<Named> arguments = {{&weight, "weight"}, {&grad, "grad"}};
  for (const auto& [tensor, name] : arguments) {
    for (int64_t d = 0; d < tensor->dim() && tensor->numel() > 0; ++d) {
      require(tensor->size(d) == 1 || tensor->stride(d) != 0, name,
              ": expected a tensor that can be written in place, got an expanded one");
    }
  }
  require(!overlap(weight, grad), "grad: expected memory of its own, got that of weight");
  if (rates) Call::require_shape(*rates, "rates", {2});
  const double* given = rates ? Call(weight, "weight").array<const double>(*rates, "rates").data : nullptr;
  const auto run = [&](const Operands& op, Queue queue) { l1_step(op, l1, lr, given, queue); };
  const TensorList results = map(run, kInPlace, arguments);
  // A stack may be a copy.
  if (results[0].data_ptr() != weight.data_ptr()) torch::stable::copy_(weight, results[0]);
  if (results[1].data_ptr() != grad.data_ptr()) torch::stable::copy_(grad, results[1]);
}

BiasRule bias_rule(double target, double max_factor, double total) {
  require(target > 0 && std::isfinite(target), "target: expected a finite number above 0, got ", target);
  require(max_factor >= 1, "max_factor: expected 1 or more, got ", max_factor);
  require(total > 0 && std::isfinite(total), "total: expected a finite number above 0, got ", total);
  return {target, max_factor, total};
}

Tensor rescale_bias_forward(const Tensor& bias, const Tensor& activity, double target, double max_factor,
                            double total) {
  const BiasRule rule = bias_rule(target, max_factor, total);
  return map([&](const Operands& op, Queue queue) { rescale_bias(op, rule, queue); }, 1,
             {{&bias, "bias"}, {&activity, "activity"}}, total)[0];
}

TensorList rescale_bias_backward(const Tensor& grad, const Tensor& bias, const Tensor& activity,
                                 double target, double max_factor, double total) {
  const BiasRule rule = bias_rule(target, max_factor, total);
  return map([&](const Operands& op, Queue queue) { rescale_bias_gradient(op, rule, queue); }, 2,
             {{&bias, "bias"}, {&activity, "activity"}, {&grad, "grad"}}, total);
}

}  // namespace
}  // namespace torchext::matrix

TORCHEXT_OPERATORS({"_mul_div_forward(Tensor a, Tensor b, Tensor c) -> Tensor",
                    TORCH_BOX(torchext::matrix::mul_div_forward)},
                   {"_mul_div_backward(Tensor grad, Tensor a, Tensor b, Tensor c) -> Tensor[]",
                    TORCH_BOX(torchext::matrix::mul_div_backward)},
                   {"_l1_step(Tensor(a!) weight, Tensor(b!) grad, float l1, float lr, Tensor? rates) -> ()",
                    TORCH_BOX(torchext::matrix::l1_step_)},
                   {"_rescale_bias_forward(Tensor bias, Tensor activity, float target, float max_factor, "
                    "float total) -> Tensor",
                    TORCH_BOX(torchext::matrix::rescale_bias_forward)},
                   {"_rescale_bias_backward(Tensor grad, Tensor bias, Tensor activity, float target, "
                    "float max_factor, float total) -> Tensor[]",
                    TORCH_BOX(torchext::matrix::rescale_bias_backward)})
