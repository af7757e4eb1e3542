// From tensors of any rank to stacks of matrices, and the checks that the matrix operators share.
#pragma once

#include <algorithm>
#include <array>

#include "parallel/rows_binding.h"

namespace torchext::matrix {

using Shape = std::vector<int64_t>;

// A tensor's shape, with its last `dropped` dimensions replaced.
inline Shape shape_of(const Tensor& tensor, int64_t dropped = 0, std::initializer_list<int64_t> last = {}) {
  const auto sizes = tensor.sizes();
  Shape shape(sizes.begin(), sizes.end() - dropped);
  for (const int64_t size : last) shape.push_back(size);
  return shape;
}

inline void require_shape(const Tensor& tensor, const char* name, const Shape& shape) {
  if (std::ranges::equal(tensor.sizes(), shape)) return;
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  fail(name, ": expected shape [", text, "], got ", shape_text(tensor));
}

// A tensor as [leading dimensions, rows, columns], where missing dimensions have size 1. It is copied only
// if no single stride steps through the leading ones.
class Stack {
 public:
  explicit Stack(const Tensor& given) : tensor(given) {
    if (fold()) return;
    tensor = torch::stable::contiguous(given);
    fold();
  }

  int64_t count() const { return view.sizes[0]; }
  int64_t rows() const { return view.sizes[1]; }
  int64_t columns() const { return view.sizes[2]; }

  Tensor tensor;
  Reals view;

 private:
  bool fold() {
    const auto sizes = tensor.sizes();
    const auto strides = tensor.strides();
    view = {{.data = tensor.data_ptr(), .dtype = dtype_of(tensor), .given = true, .sizes = {1, 1, 1}}};
    bool even = true;
    for (size_t back = 0; back < sizes.size(); ++back) {
      const size_t from = sizes.size() - 1 - back;
      const size_t to = 2 - smaller<size_t>(back, 2);
      if (view.sizes[to] == 1) view.strides[to] = strides[from];
      even = even && (sizes[from] == 1 || strides[from] == view.strides[to] * view.sizes[to]);
      view.sizes[to] *= sizes[from];
    }
    return even || tensor.numel() == 0;
  }
};

// A floating argument with at least `rank` dimensions, which `layout` spells.
inline Stack floating(const Call& call, const Tensor& tensor, const char* name, int64_t rank,
                      const char* layout) {
  call.require_floating(tensor, name);
  if (tensor.dim() < rank) fail(name, ": expected shape ", layout, ", got ", shape_text(tensor));
  return Stack(tensor);
}

// An argument whose dtype and shape follow from the others.
inline Stack matching(const Call& call, const Tensor& tensor, const char* name, DType dtype,
                      const Shape& shape) {
  call.require_dtype(tensor, name, dtype);
  require_shape(tensor, name, shape);
  return Stack(tensor);
}

// The b of a product a @ b that has the given number of columns.
inline Stack right_operand(const Call& call, const Stack& a, const Tensor& b, int64_t columns) {
  return matching(call, b, "b", a.view.dtype, shape_of(a.tensor, 2, {a.columns(), columns}));
}

inline Stack fresh(const Call& call, const Shape& shape, DType dtype) {
  return Stack(call.empty(shape, dtype));
}

inline int64_t bytes_of(const Tensor& tensor) {
  return tensor.numel() * static_cast<int64_t>(tensor.element_size());
}

// A tensor with one value for each row of a stack, as [leading dimensions, rows, 1].
class RowValues {
 public:
  explicit RowValues(const Tensor& tensor) : stack_(torch::stable::unsqueeze(tensor, tensor.dim())) {}

  Reals reals() const { return stack_.view; }
  Indices indices() const { return {stack_.view}; }

 private:
  Stack stack_;
};

inline Reals transposed(Reals view) {
  std::swap(view.sizes[1], view.sizes[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

}  // namespace torchext::matrix
