#include "matrix/arguments.h"
#include "matrix/indexing/indexing.h"

namespace torchext::matrix {
namespace {

// With `adjoint`, x is the incoming gradient.
Tensor splice_frames(const Tensor& x, const OptionalTensor& lengths, const Shape& offsets, bool adjoint) {
  Call call(x, "x");
  const Stack in = floating(call, x, "x", 2, "[..., T, D]");
  const auto count = static_cast<int64_t>(offsets.size());
  require(count >= 1 && count <= kMostOffsets, "offsets: expected 1 to ", kMostOffsets, " of them, got ",
          count);
  require(!adjoint || in.columns() % count == 0, "grad: expected a multiple of ", count, " columns, got ",
          in.columns());
  require(in.columns() < (int64_t{1} << 48), "x: expected fewer than 2^48 columns, got ", in.columns());
  const Stack out =
      fresh(call, shape_of(x, 1, {adjoint ? in.columns() / count : in.columns() * count}), in.view.dtype);
  Splicing op{in.view, out.view, {}, call.fault_log(), static_cast<int>(count)};
  OptionalTensor flat;
  if (lengths) {
    call.require_index(*lengths, "lengths");
    require_shape(*lengths, "lengths", shape_of(x, 2));
    flat = lengths->dim() == 1 ? *lengths : torch::stable::reshape(*lengths, {in.count()});
    op.lengths = {strided(*flat)};
  }
  for (int k = 0; k < count; ++k) op.offsets[k] = clamped(offsets[k], -in.rows(), in.rows());
  (adjoint ? splice_gradient : splice)(op, call.queue());
  if (const auto fault = call.fault()) {
    fail("lengths: expected 0 to ", in.rows(), ", got ", fault->value, " for ", Item{fault->item});
  }
  return out.tensor;
}

Stack gathered_input(const Call& call, const Tensor& tensor, const char* name, bool rows) {
  return floating(call, tensor, name, rows ? 2 : 1, rows ? "[..., rows, columns]" : "[..., columns]");
}

Stack resized(const Call& call, const Stack& in, bool rows, int64_t size) {
  return fresh(call, rows ? shape_of(in.tensor, 2, {size, in.columns()}) : shape_of(in.tensor, 1, {size}),
               in.view.dtype);
}

Tensor gather(const Tensor& x, const Tensor& index, bool rows) {
  Call call(x, "x");
  const Stack in = gathered_input(call, x, "x", rows);
  const Indices sources = call.indices(index, "index", 1, "[N]");
  const Stack out = resized(call, in, rows, sources.sizes[0]);
  (rows ? gather_rows : gather_columns)({in.view, out.view, sources, call.fault_log()}, call.queue());
  if (const auto fault = call.fault()) {
    fail("index: expected -1 to ", (rows ? in.rows() : in.columns()) - 1, ", got ", fault->value,
         " at position ", fault->item);
  }
  return out.tensor;
}

Tensor gather_backward(const Tensor& grad, const Tensor& starts, const Tensor& order, bool rows) {
  const Call call(grad, "grad");
  const Stack in = gathered_input(call, grad, "grad", rows);
  const Indices firsts = call.indices(starts, "starts", 1, "[size + 1]");
  const Indices readers = call.indices(order, "order", 1, "[N]");
  Call::require_shape(order, "order", {rows ? in.rows() : in.columns()});
  const Stack out = resized(call, in, rows, firsts.sizes[0] - 1);
  (rows ? collect_rows : collect_columns)({in.view, out.view, firsts, readers}, call.queue());
  return out.tensor;
}

Indices bounds_of(const Call& call, const Tensor& ranges) {
  const Indices bounds = call.indices(ranges, "ranges", 2, "[K, 2]");
  if (bounds.sizes[1] != 2) fail("ranges: expected shape [K, 2], got ", shape_text(ranges));
  return bounds;
}

Tensor sum_ranges_forward(const Tensor& x, const Tensor& ranges) {
  Call call(x, "x");
  const Stack in = gathered_input(call, x, "x", false);
  const Indices bounds = bounds_of(call, ranges);
  const Stack out = resized(call, in, false, ranges.size(0));
  sum_ranges({in.view, out.view, bounds, call.fault_log()}, call.queue());
  if (const auto fault = call.fault()) {
    fail("ranges: expected 0 <= begin <= end <= ", in.columns(), ", got [", fault->position, ", ",
         fault->value, ") at position ", fault->item);
  }
  return out.tensor;
}

Tensor sum_ranges_backward(const Tensor& grad, const Tensor& ranges, int64_t width) {
  Call call(grad, "grad");
  const Stack in = gathered_input(call, grad, "grad", false);
  const Indices bounds = bounds_of(call, ranges);
  Call::require_shape(ranges, "ranges", {in.columns(), 2});
  const Stack out = resized(call, in, false, width);
  if (out.tensor.numel() > 0) sum_ranges_gradient({in.view, out.view, bounds, {}}, call);
  return out.tensor;
}

}  // namespace
}  // namespace torchext::matrix

TORCHEXT_OPERATORS({"_splice(Tensor x, Tensor? lengths, int[] offsets, bool adjoint) -> Tensor",
                    TORCH_BOX(torchext::matrix::splice_frames)},
                   {"_gather_forward(Tensor x, Tensor index, bool rows) -> Tensor",
                    TORCH_BOX(torchext::matrix::gather)},
                   {"_gather_backward(Tensor grad, Tensor starts, Tensor order, bool rows) -> Tensor",
                    TORCH_BOX(torchext::matrix::gather_backward)},
                   {"_sum_column_ranges_forward(Tensor x, Tensor ranges) -> Tensor",
                    TORCH_BOX(torchext::matrix::sum_ranges_forward)},
                   {"_sum_column_ranges_backward(Tensor grad, Tensor ranges, SymInt width) -> Tensor",
                    TORCH_BOX(torchext::matrix::sum_ranges_backward)})
