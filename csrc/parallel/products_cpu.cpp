#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>

#include "parallel/products.h"

namespace torchext {
namespace {

using torch::stable::Tensor;

int32_t dtype_code(DType dtype) {
  if (dtype == DType::kFloat16) return aoti_torch_dtype_float16();
  if (dtype == DType::kBFloat16) return aoti_torch_dtype_bfloat16();
  return dtype == DType::kFloat32 ? aoti_torch_dtype_float32() : aoti_torch_dtype_float64();
}

// The matrices as cuBLAS is told about them.
Tensor tensor_of(const Strided& view) {
  const int64_t leading = leading_dimension(view);
  const bool rows = lies_along_rows(view);
  const int64_t strides[3] = {view.strides[0], rows ? leading : 1, rows ? 1 : leading};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(view.data, 3, view.sizes, strides, 0,
                                                            dtype_code(view.dtype),
                                                            aoti_torch_device_type_cpu(), -1, &handle));
  return Tensor(handle);
}

void bmm(const Tensor& a, const Tensor& b, const Tensor& c) {
  namespace boxing = torch::stable::detail;
  std::array<StableIValue, 3> stack{boxing::from(a), boxing::from(b), boxing::from(c)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::bmm", "out", stack.data(), TORCH_ABI_VERSION));
  boxing::to<Tensor>(stack[0]);  // releases the returned handle
}

// After torch.set_float32_matmul_precision, some processors round float32 operands to bfloat16 or TF32. The
// stable ABI can neither read nor change that setting, so a small product tells.
bool rounds_operands() {
  constexpr int64_t kSide = 32;  // PyTorch leaves products of up to 16 a side exact
  std::array<float, kSide * kSide> operand{};
  std::array<float, kSide * kSide> product{};
  operand.fill(1 + 0x1p-16F);
  const auto square = [](float* data) {
    return tensor_of({data, DType::kFloat32, true, {1, kSide, kSide}, {kSide * kSide, kSide, 1}});
  };
  bmm(square(operand.data()), square(operand.data()), square(product.data()));
  return product[0] == kSide;
}

Tensor in_float64(const Strided& view) {
  return torch::stable::to(tensor_of(view), torch::headeronly::ScalarType::Double);
}

}  // namespace

void multiply(std::span<const Product> products, Workspace& /*work*/) {
  const bool widen = !products.empty() && products[0].a.dtype == DType::kFloat32 && rounds_operands();
  for (const auto& [a, b, c] : products) {
    Tensor result = tensor_of(c);
    if (widen) {
      const Tensor wide = in_float64(c);
      bmm(in_float64(a), in_float64(b), wide);
      torch::stable::copy_(result, wide);
    } else {
      bmm(tensor_of(a), tensor_of(b), result);
    }
  }
}

}  // namespace torchext
