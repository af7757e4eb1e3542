#include "matrix/arguments.h"
#include "matrix/blocks/small_products.h"

namespace torchext::matrix {
namespace {

// The stack itself if BLAS can read it, and otherwise a copy.
Stack readable(const Stack& stack) {
  if (leading_dimension(stack.view) > 0 || stack.tensor.numel() == 0) return stack;
  return Stack(torch::stable::contiguous(stack.tensor));
}

Strided slice(Strided view, int dimension, int64_t begin, int64_t size) {
  view.data = static_cast<char*>(view.data) + (begin * view.strides[dimension] * element_bytes(view.dtype));
  view.sizes[dimension] = size;
  return view;
}

class Products {
 public:
  void add(const Strided& a, const Strided& b, const Strided& c) {
    if (c.sizes[0] * c.sizes[1] * c.sizes[2] == 0) return;
    if (a.sizes[2] == 0) {
      leaves_gaps_ = true;
    } else {
      list_.push_back({a, b, c});
    }
  }

  // `result` holds every c.
  void run(Call& call, const Tensor& result) const {
    if (leaves_gaps_) call.fill_bytes(result, 0);
    if (!multiply_small(list_, call.queue())) multiply(list_, call);
  }

 private:
  std::vector<Product> list_;
  bool leaves_gaps_ = false;
};

// The blocks have the leading dimensions of x.
Tensor block_diag_matmul(const Tensor& x, const TensorList& blocks, bool transpose) {
  Call call(x, "x");
  const Stack in = readable(floating(call, x, "x", 2, "[..., rows, columns]"));
  std::vector<Stack> stacks;
  int64_t inner = 0;
  int64_t width = 0;
  for (const Tensor& block : blocks) {
    const std::string name = "blocks[" + std::to_string(stacks.size()) + "]";
    const Stack any = floating(call, block, name.c_str(), 2, "[rows, columns]");
    call.require_dtype(block, name.c_str(), in.view.dtype);
    require_shape(block, name.c_str(), shape_of(x, 2, {any.rows(), any.columns()}));
    Stack& stack = stacks.emplace_back(readable(any));
    if (transpose) stack.view = transposed(stack.view);
    require(!__builtin_add_overflow(inner, stack.rows(), &inner) &&
                !__builtin_add_overflow(width, stack.columns(), &width),
            "blocks: expected sides that add up to less than 2^63, got more");
  }
  require(inner == in.columns(), "x: expected ", inner, " columns, the sum of the blocks' ",
          transpose ? "columns" : "rows", ", got ", in.columns());
  const Stack out = fresh(call, shape_of(x, 1, {width}), in.view.dtype);
  Products products;
  inner = width = 0;
  for (const Stack& block : stacks) {
    products.add(slice(in.view, 2, inner, block.rows()), block.view,
                 slice(out.view, 2, width, block.columns()));
    inner += block.rows();
    width += block.columns();
  }
  products.run(call, out.tensor);
  return out.tensor;
}

// The inner dimension is cut into parts whose results are added afterwards. Small blocks of a long product
// would otherwise each keep one multiprocessor busy and leave the rest idle, and float32 sums would drift.
int64_t parts_for(const Stack& a, int64_t blocks, int64_t elements) {
  constexpr int64_t kShortestPart = 256;
  constexpr int64_t kLongestPart = int64_t{1} << 16;
  constexpr int64_t kEnoughProducts = 1024;
  constexpr int64_t kMostPartials = int64_t{1} << 24;
  if (a.count() != 1 || elements == 0 || a.view.dtype < DType::kFloat32) return 1;
  const int64_t for_speed = blocks <= 2 ? 1 : smaller(a.columns() / kShortestPart, kEnoughProducts / blocks);
  return larger<int64_t>(smaller(larger(for_speed, a.columns() / kLongestPart), kMostPartials / elements), 1);
}

// The blocks one after another, [..., sum of rows * columns].
Tensor matmul_diag_blocks(const Tensor& a, const Tensor& b, const Shape& rows, const Shape& columns) {
  Call call(a, "a");
  const Stack left = readable(floating(call, a, "a", 2, "[..., M, K]"));
  const int64_t width = floating(call, b, "b", 2, "[..., K, N]").columns();
  const Stack right = readable(right_operand(call, left, b, width));
  require(rows.size() == columns.size(), "shapes: expected pairs of rows and columns");
  int64_t top = 0;
  int64_t first = 0;
  int64_t elements = 0;
  for (size_t n = 0; n < rows.size(); ++n) {
    constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
    require(in_range(rows[n], kLongest) && in_range(columns[n], kLongest) && elements < (int64_t{1} << 48),
            "shapes: expected sides from 0 to 2^31 - 2 and under 2^48 elements in all, got (", rows[n], ", ",
            columns[n], ") at position ", n);
    top += rows[n];
    first += columns[n];
    elements += rows[n] * columns[n];
  }
  require(top == left.rows() && first == width, "shapes: expected sides that add up to the shape of a @ b, (",
          left.rows(), ", ", width, "), got (", top, ", ", first, ")");

  const DType dtype = left.view.dtype;
  Tensor result = call.empty(shape_of(a, 2, {elements}), dtype);
  const int64_t depth = left.columns();
  const int64_t wanted = parts_for(left, static_cast<int64_t>(rows.size()), elements);
  const int64_t length = wanted == 1 ? depth : depth / wanted;
  const int64_t rest = depth - (wanted * length);
  const int64_t parts = wanted + (rest > 0 ? 1 : 0);
  const Tensor target = parts == 1 ? result : call.empty({parts, elements}, dtype);

  Products products;
  char* to = static_cast<char*>(target.data_ptr());
  top = first = 0;
  for (size_t n = 0; n < rows.size(); ++n) {
    Strided x = slice(left.view, 1, top, rows[n]);
    Strided y = slice(right.view, 2, first, columns[n]);
    Strided z{to, dtype, true, {left.count(), rows[n], columns[n]}, {elements, columns[n], 1}};
    if (rest > 0)
      products.add(slice(x, 2, depth - rest, rest), slice(y, 1, depth - rest, rest), slice(z, 0, wanted, 1));
    if (parts > 1) {
      x.sizes[0] = y.sizes[0] = z.sizes[0] = wanted;
      x.sizes[2] = y.sizes[1] = length;
      x.strides[0] = length * x.strides[2];
      y.strides[0] = length * y.strides[1];
    }
    products.add(x, y, z);
    top += rows[n];
    first += columns[n];
    to += rows[n] * columns[n] * element_bytes(dtype);
  }
  products.run(call, target);
  const Reals out = Stack(result).view;
  if (parts > 1 && dtype == DType::kFloat32) {
    add_partial_sums(static_cast<const float*>(target.data_ptr()), parts, elements, out, call.queue());
  } else if (parts > 1) {
    add_partial_sums(static_cast<const double*>(target.data_ptr()), parts, elements, out, call.queue());
  }
  return result;
}

}  // namespace
}  // namespace torchext::matrix

TORCHEXT_OPERATORS({"_block_diag_matmul(Tensor x, Tensor[] blocks, bool transpose) -> Tensor",
                    TORCH_BOX(torchext::matrix::block_diag_matmul)},
                   {"_matmul_diag_blocks(Tensor a, Tensor b, SymInt[] rows, SymInt[] columns) -> Tensor",
                    TORCH_BOX(torchext::matrix::matmul_diag_blocks)})
