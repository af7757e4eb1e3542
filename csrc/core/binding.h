// The boundary between tensors and kernels: checks, allocation and registration, for every op.cpp.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "core/errors.h"
#include "core/fault.h"
#include "core/registration.h"
#include "core/workspace.h"

namespace torchext {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TensorList = std::vector<Tensor>;

DType dtype_of(const Tensor& tensor);
// The dtype of sums and losses: float64 stays, the rest becomes float32.
inline DType widened(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

// Such as "[2, 3]".
std::string shape_text(const Tensor& tensor);
std::string dtype_text(const Tensor& tensor);

// An unchecked view of a tensor with at most three dimensions, such as one that the call just allocated.
Strided strided(const Tensor& tensor);

// One call of an operator. It selects the device of its first tensor, holds the others to that device,
// and is the workspace of its passes.
class Call : public Workspace {
 public:
  Call(const Tensor& first, const char* name);

  void require_device(const Tensor& tensor, const char* name) const;
  void require_floating(const Tensor& tensor, const char* name) const;
  void require_index(const Tensor& tensor, const char* name) const;
  void require_dtype(const Tensor& tensor, const char* name, DType dtype) const;
  // `layout` spells the dimensions, as in "[B, T, V]".
  static void require_rank(const Tensor& tensor, const char* name, int64_t rank, const char* layout);
  static void require_shape(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape);

  // Views of arguments, checked for device, dtype and rank. A missing argument gives a view that is not
  // `given`.
  Reals reals(const OptionalTensor& tensor, const char* name, int64_t rank, const char* layout) const;
  Indices indices(const OptionalTensor& tensor, const char* name, int64_t rank, const char* layout) const;

  // A contiguous tensor of exactly this type.
  template <class T>
  Array<T> array(const Tensor& tensor, const char* name) const {
    require_flat(tensor, name, dtype_of<T>());
    return {static_cast<T*>(tensor.data_ptr()), static_cast<int32_t>(tensor.numel())};
  }

  Tensor empty(std::span<const int64_t> shape, DType dtype) const;
  Tensor empty(std::initializer_list<int64_t> shape, DType dtype) const {
    return empty(std::span(shape.begin(), shape.size()), dtype);
  }
  // Sets every byte of a contiguous tensor.
  void fill_bytes(const Tensor& tensor, int byte) const;

  // Where kernels report bad indices, and the first such report once they have run. On the GPU there is
  // none unless TORCHEXT_CHECK=1, because reading it waits.
  FaultLog fault_log();
  std::optional<Fault> fault() const;

 private:
  void require_flat(const Tensor& tensor, const char* name, DType dtype) const;

  const char* first_name_;
  int32_t device_type_ = 0;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Fault* fault_ = nullptr;
};

}  // namespace torchext
