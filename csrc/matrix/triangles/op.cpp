#include "core/constants.h"
#include "matrix/arguments.h"
#include "matrix/triangles/triangles.h"

namespace torchext::matrix {
namespace {

// The bits of an end of the map.
constexpr int64_t kLower = 1;
constexpr int64_t kUpper = 2;
constexpr int64_t kPacked = 4;
constexpr int64_t kLongestSide = int64_t{1} << 24;

int64_t packed_side(const Call& call, const Tensor& packed) {
  call.require_floating(packed, "packed");
  require(packed.dim() > 0, "packed: expected shape [..., N(N + 1) / 2], got []");
  const int64_t size = packed.size(packed.dim() - 1);
  const int64_t side = triangle_side(smaller(size, triangle_size(kLongestSide)));
  require(triangle_size(side) == size,
          "packed: expected N(N + 1) / 2 elements in the last dimension, such as ", triangle_size(side),
          " or ", triangle_size(side + 1), ", got ", size);
  return side;
}

int64_t square_side(const Call& call, const Tensor& x) {
  call.require_floating(x, "x");
  if (x.dim() < 2 || x.size(x.dim() - 1) != x.size(x.dim() - 2)) {
    fail("x: expected shape [..., N, N], got ", shape_text(x));
  }
  require(x.size(x.dim() - 1) <= kLongestSide, "x: expected at most 2^24 columns, got ", x.size(x.dim() - 1));
  return x.size(x.dim() - 1);
}

Stack stack_of(const Tensor& tensor, int64_t end) {
  return Stack(end & kPacked ? torch::stable::unsqueeze(tensor, tensor.dim()) : tensor);
}

Triangles end_of(const Stack& stack, int64_t end) {
  require((end >= kLower && end <= (kLower | kUpper)) || end == (kPacked | kLower),
          "expected a choice of triangles, got ", end);
  return {stack.view, (end & kPacked) != 0, (end & kLower) != 0, (end & kUpper) != 0};
}

Tensor map(const Tensor& x, int64_t from, int64_t to, double factor) {
  const Call call(x, from & kPacked ? "packed" : "x");
  const int64_t side = from & kPacked ? packed_side(call, x) : square_side(call, x);
  const int64_t dropped = from & kPacked ? 1 : 2;
  Tensor result = call.empty(
      to & kPacked ? shape_of(x, dropped, {triangle_size(side)}) : shape_of(x, dropped, {side, side}),
      dtype_of(x));
  const Stack in = stack_of(x, from);
  const TriangleMap op{end_of(in, from), end_of(stack_of(result, to), to), side, factor};
  if (op.in.upper || op.out.upper || factor != 1) {
    map_triangles(op, call.queue());
  } else {
    copy_lower(op.in, op.out.packed ? transposed(op.out.view) : op.out.view, op.out.packed, call.queue());
  }
  return result;
}

Tensor diagonal(const Tensor& packed) {
  const Call call(packed, "packed");
  const int64_t side = packed_side(call, packed);
  Tensor result = call.empty(shape_of(packed, 1, {side}), dtype_of(packed));
  const Stack in(packed);
  read_diagonal(in.view, Stack(result).view, call.queue());
  return result;
}

Tensor diagonal_backward(const Tensor& grad) {
  const Call call(grad, "grad");
  const Stack in = floating(call, grad, "grad", 1, "[..., N]");
  require(in.columns() <= kLongestSide, "grad: expected at most 2^24 columns, got ", in.columns());
  Tensor result = call.empty(shape_of(grad, 1, {triangle_size(in.columns())}), in.view.dtype);
  spread_diagonal(in.view, flattened(Stack(result).view), static_cast<int64_t>(result.element_size()),
                  call.queue());
  return result;
}

Tensor updated_diagonal(const Tensor& packed, double scale, double shift) {
  const Call call(packed, "packed");
  packed_side(call, packed);
  Tensor result = empty_like(call, packed);
  const Stack in(packed);
  update_diagonal(in.view, Stack(result).view, scale, shift, call.queue());
  return result;
}

}  // namespace
}  // namespace torchext::matrix

TORCHEXT_CONSTANT(triangle_lower, torchext::matrix::kLower);
TORCHEXT_CONSTANT(triangle_upper, torchext::matrix::kUpper);
TORCHEXT_CONSTANT(triangle_packed, torchext::matrix::kPacked | torchext::matrix::kLower);

TORCHEXT_OPERATORS({"_map_triangles(Tensor x, int source, int target, float factor) -> Tensor",
                    TORCH_BOX(torchext::matrix::map)},
                   {"_packed_diagonal_forward(Tensor packed) -> Tensor",
                    TORCH_BOX(torchext::matrix::diagonal)},
                   {"_packed_diagonal_backward(Tensor grad) -> Tensor",
                    TORCH_BOX(torchext::matrix::diagonal_backward)},
                   {"_update_packed_diagonal(Tensor packed, float scale, float shift) -> Tensor",
                    TORCH_BOX(torchext::matrix::updated_diagonal)})
