// Many dense products at once, by cuBLAS on the GPU and by PyTorch's bmm on the CPU.
#pragma once

#include <span>

#include "core/workspace.h"

namespace torchext {

// c = a @ b for stacks [count, M, K], [count, K, N] and [count, M, N] of one dtype, none of them empty.
// c lies along its rows, and the others have a leading_dimension. On the GPU, c may be float32 where a and b
// have half precision.
struct Product {
  Strided a;
  Strided b;
  Strided c;
};

inline bool lies_along_rows(const Strided& view) {
  return (view.strides[2] == 1 || view.sizes[2] == 1) &&
         (view.strides[1] >= view.sizes[2] || view.sizes[1] == 1);
}

// As BLAS means it, or 0 for a matrix that BLAS cannot read.
inline int64_t leading_dimension(const Strided& view) {
  const int outer = lies_along_rows(view) ? 1 : 2;
  const int inner = 3 - outer;
  if (view.strides[inner] != 1 && view.sizes[inner] != 1) return 0;
  if (view.sizes[outer] == 1) return view.sizes[inner];
  return view.strides[outer] >= view.sizes[inner] ? view.strides[outer] : 0;
}

inline int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : (dtype == DType::kFloat32 ? 4 : 2);
}

void multiply(std::span<const Product> products, Workspace& work);

}  // namespace torchext
