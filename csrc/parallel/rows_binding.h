// From tensors of any rank to the views of rows.h.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "core/binding.h"
#include "parallel/partial_sums.h"

namespace torchext {

// A contiguous tensor with the shape and dtype of another.
inline Tensor empty_like(const Call& call, const Tensor& other) {
  const auto sizes = other.sizes();
  return call.empty(std::span(sizes.data(), sizes.size()), dtype_of(other));
}

// A tensor as [first dimension, middle dimensions, last dimension]. It is copied only if no single stride
// steps through its middle dimensions.
class RowTensor {
 public:
  RowTensor(const Call& call, const Tensor& tensor, const char* name) : tensor_(tensor) {
    call.require_floating(tensor, name);
    require(tensor.dim() > 0, name, ": expected at least one dimension, got shape []");
    if (!fold()) {
      tensor_ = torch::stable::contiguous(tensor);
      fold();
    }
  }

  static RowTensor like(const Call& call, const Tensor& other) {
    return {call, empty_like(call, other), "the result"};
  }

  const Tensor& tensor() const { return tensor_; }
  const Reals& view() const { return view_; }

 private:
  bool fold() {
    const auto sizes = tensor_.sizes();
    const auto strides = tensor_.strides();
    const size_t last = sizes.size() - 1;
    view_ = {{.data = tensor_.data_ptr(),
              .dtype = dtype_of(tensor_),
              .given = true,
              .sizes = {last > 0 ? sizes[0] : 1, 1, sizes[last]},
              .strides = {last > 0 ? strides[0] : 0, 0, strides[last]}}};
    bool even = true;
    for (size_t i = last; i-- > 1;) {
      if (sizes[i] == 1) continue;
      if (view_.sizes[1] == 1) view_.strides[1] = strides[i];
      even = even && strides[i] == view_.strides[1] * view_.sizes[1];
      view_.sizes[1] *= sizes[i];
    }
    return even;
  }

  Tensor tensor_;
  Reals view_;
};

// Holds a tensor, such as an incoming gradient, to the shape and dtype of another.
inline void require_like(const Call& call, const Tensor& tensor, const char* name, const Tensor& other) {
  call.require_dtype(tensor, name, dtype_of(other));
  if (tensor.sizes().equals(other.sizes())) return;
  fail(name, ": expected shape ", shape_text(other), ", got ", shape_text(tensor));
}

// Holds a tensor to the accumulation type of another: the three narrower dtypes mix, and float64 does not.
inline void require_same_width(const Tensor& tensor, const char* name, const Tensor& other,
                               const char* other_name) {
  if (widened(dtype_of(tensor)) == widened(dtype_of(other))) return;
  fail(name, ": expected dtype ",
       dtype_of(other) == DType::kFloat64 ? "float64" : "float16, bfloat16 or float32", ", because ",
       other_name, " is ", dtype_text(other), ", got ", dtype_text(tensor));
}

}  // namespace torchext
