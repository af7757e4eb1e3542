#include "matrix/arguments.h"
#include "matrix/reductions/reductions.h"

namespace torchext::matrix {
namespace {

Groups groups_of(const Reals& a, int64_t count, int64_t size) {
  return {Cells(a.sizes[0], a.sizes[1], count), size, a, {}, {}, {}, {}};
}

Groups norm_groups(const Stack& x, int64_t size, double p) {
  require(size >= 1, "group_size: expected 1 or more, got ", size);
  require(x.columns() % size == 0, "x: expected a width that group_size, ", size, ", divides, got ",
          x.columns());
  require(p >= 1, "p: expected 1 <= p <= inf, got ", p);
  return groups_of(x.view, x.columns() / size, size);
}

Tensor pnorm(const Tensor& x, int64_t size, double p) {
  const Call call(x, "x");
  const Stack in = floating(call, x, "x", 1, "[..., columns]");
  Groups op = norm_groups(in, size, p);
  const Stack out = fresh(call, shape_of(x, 1, {in.columns() / size}), in.view.dtype);
  op.result = flattened(out.view);
  group_norms(op, p, call.queue());
  return out.tensor;
}

Tensor pnorm_backward(const Tensor& grad, const Tensor& x, int64_t size, double p) {
  const Call call(x, "x");
  const Stack in = floating(call, x, "x", 1, "[..., columns]");
  Groups op = norm_groups(in, size, p);
  const Stack given = matching(call, grad, "grad", in.view.dtype, shape_of(x, 1, {in.columns() / size}));
  const Stack out = fresh(call, shape_of(x), in.view.dtype);
  op.given = given.view;
  op.out = out.view;
  group_norms(op, p, call.queue());
  return out.tensor;
}

Stack scales_for(const Call& call, const Stack& x, const Tensor& scales) {
  const int64_t count = floating(call, scales, "scales", 1, "[..., groups]").columns();
  Stack checked = matching(call, scales, "scales", x.view.dtype, shape_of(x.tensor, 1, {count}));
  require(count == 0 ? x.columns() == 0 : x.columns() % count == 0,
          "scales: expected a number of groups that divides the width of x, ", x.columns(), ", got ", count);
  return checked;
}

int64_t group_size(const Stack& x, const Stack& scales) {
  return x.columns() / larger<int64_t>(scales.columns(), 1);
}

Tensor scale_groups_forward(const Tensor& x, const Tensor& scales) {
  const Call call(x, "x");
  const Stack in = floating(call, x, "x", 1, "[..., columns]");
  const Stack factors = scales_for(call, in, scales);
  const Stack out = fresh(call, shape_of(x), in.view.dtype);
  scale_groups(in.view, factors.view, out.view, group_size(in, factors), call.queue());
  return out.tensor;
}

std::tuple<Tensor, Tensor> scale_groups_backward(const Tensor& grad, const Tensor& x, const Tensor& scales) {
  const Call call(x, "x");
  const Stack in = floating(call, x, "x", 1, "[..., columns]");
  const Stack factors = scales_for(call, in, scales);
  const Stack incoming = matching(call, grad, "grad", in.view.dtype, shape_of(x));
  const Stack grad_x = fresh(call, shape_of(x), in.view.dtype);
  const Stack grad_scales = fresh(call, shape_of(scales), in.view.dtype);
  Groups op = groups_of(incoming.view, factors.columns(), group_size(in, factors));
  op.b = in.view;
  op.out = grad_x.view;
  op.result = flattened(grad_scales.view);
  op.given = factors.view;
  group_dots(op, call.queue());
  return {grad_x.tensor, grad_scales.tensor};
}

// With `wide`, the result is left in the accumulation type, for a trace.
Tensor diag_matmul(const Tensor& a, const Tensor& b, bool wide) {
  Call call(a, "a");
  const Stack left = floating(call, a, "a", 2, "[..., M, K]");
  const Stack right = right_operand(call, left, b, left.rows());
  const Stack out = fresh(call, shape_of(a, 1), wide ? widened(left.view.dtype) : left.view.dtype);
  const Reals flipped = transposed(right.view);
  // A row that is a group has one thread block at most, so a few very long rows are better cut in parts.
  const bool few_and_long = left.count() * left.rows() < 64 && left.columns() > (1 << 16);
  if (left.columns() > 0 && (lies_along_columns(left.view) || lies_along_columns(flipped) || few_and_long)) {
    diag_matmul_by_squares(left.view, flipped, out.view, call);
  } else {
    Groups op = groups_of(left.view, 1, left.columns());
    op.b = flipped;
    op.result = flattened(out.view);
    group_dots(op, call.queue());
  }
  return out.tensor;
}

// grad[m] * other[m, k], in the memory order of `like`, the operand whose gradient it is.
Tensor diag_matmul_backward(const Tensor& grad, const Tensor& like, const Tensor& other) {
  const Call call(other, "other");
  const Stack in = floating(call, other, "other", 2, "[..., M, K]");
  require_shape(like, "like", shape_of(other));
  call.require_dtype(grad, "grad", in.view.dtype);
  require_shape(grad, "grad", shape_of(other, 1));
  const RowValues factors(grad);
  const int64_t last = other.dim() - 1;
  const bool flip = like.stride(last - 1) == 1 && like.stride(last) != 1;
  const Stack out =
      fresh(call, flip ? shape_of(other, 2, {in.columns(), in.rows()}) : shape_of(other), in.view.dtype);
  const Reals source = flip ? transposed(in.view) : in.view;
  if (lies_along_columns(source)) {
    scale_squares(source, factors.reals(), out.view, !flip, call.queue());
  } else {
    Reals scales = flip ? transposed(factors.reals()) : factors.reals();
    if (flip) scales.strides[1] = 0;
    scale_groups(source, scales, out.view, flip ? 1 : in.columns(), call.queue());
  }
  return flip ? torch::stable::transpose(out.tensor, last - 1, last) : out.tensor;
}

}  // namespace
}  // namespace torchext::matrix

TORCHEXT_OPERATORS({"_group_pnorm_forward(Tensor x, SymInt group_size, float p) -> Tensor",
                    TORCH_BOX(torchext::matrix::pnorm)},
                   {"_group_pnorm_backward(Tensor grad, Tensor x, SymInt group_size, float p) -> Tensor",
                    TORCH_BOX(torchext::matrix::pnorm_backward)},
                   {"_scale_groups_forward(Tensor x, Tensor scales) -> Tensor",
                    TORCH_BOX(torchext::matrix::scale_groups_forward)},
                   {"_scale_groups_backward(Tensor grad, Tensor x, Tensor scales) -> (Tensor, Tensor)",
                    TORCH_BOX(torchext::matrix::scale_groups_backward)},
                   {"_diag_matmul_forward(Tensor a, Tensor b, bool wide) -> Tensor",
                    TORCH_BOX(torchext::matrix::diag_matmul)},
                   {"_diag_matmul_backward(Tensor grad, Tensor like, Tensor other) -> Tensor",
                    TORCH_BOX(torchext::matrix::diag_matmul_backward)})
