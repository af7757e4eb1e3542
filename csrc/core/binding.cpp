#include "core/binding.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

namespace torchext {
namespace {

struct KnownType {
  int32_t code;
  const char* name;
};

// Indexed by DType.
const std::array<KnownType, 8>& known_types() {
  static const std::array<KnownType, 8> types = {{{aoti_torch_dtype_float16(), "float16"},
                                                  {aoti_torch_dtype_bfloat16(), "bfloat16"},
                                                  {aoti_torch_dtype_float32(), "float32"},
                                                  {aoti_torch_dtype_float64(), "float64"},
                                                  {aoti_torch_dtype_bool(), "bool"},
                                                  {aoti_torch_dtype_uint8(), "uint8"},
                                                  {aoti_torch_dtype_int32(), "int32"},
                                                  {aoti_torch_dtype_int64(), "int64"}}};
  return types;
}

const KnownType& known_type(DType dtype) { return known_types().at(static_cast<size_t>(dtype)); }

int32_t dtype_code(const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

int32_t device_type(const Tensor& tensor) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

std::string device_text(int32_t type, int32_t index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? "cuda:" + std::to_string(index) : "another kind of device";
}

template <class Sizes>
std::string sizes_text(const Sizes& sizes) {
  std::string text = "[";
  for (const int64_t size : sizes) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

// No allocation comes near this many elements, and below it the strides cannot overflow.
constexpr int64_t kMostElements = int64_t{1} << 48;

AtenTensorHandle new_tensor(std::span<const int64_t> shape, DType dtype, int32_t device) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] < 0 || shape[i] > kMostElements / stride) {
      fail("cannot make a tensor of shape ", sizes_text(shape), ": the limit is 2^48 elements");
    }
    strides[i] = stride;
    stride *= larger<int64_t>(shape[i], 1);
  }
  const int32_t type = device >= 0 ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(static_cast<int64_t>(shape.size()), shape.data(), strides.data(),
                               known_type(dtype).code, type, device, &handle) != AOTI_TORCH_SUCCESS) {
    throw OutOfMemory(std::string(device >= 0 ? "CUDA" : "CPU") + " out of memory: could not allocate a " +
                      known_type(dtype).name + " tensor of shape " + sizes_text(shape));
  }
  return handle;
}

// malloc maps so large a result afresh, and touching its pages of 4 KB first takes longer than most operators
// do. A kernel without huge pages declines, which changes nothing.
void ask_for_huge_pages(const Tensor& result) {
  constexpr size_t kHugePage = size_t{2} << 20U;
  size_t bytes = result.numel() * result.element_size();
  if (bytes < 16 * kHugePage) return;
  void* data = result.data_ptr();
  std::align(kHugePage, kHugePage, data, bytes);
  madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

}  // namespace

void* Workspace::allocate_bytes(int64_t count, int64_t element_bytes) {
  if (count == 0) return nullptr;
  if (device_ < 0 && in_range(count, kMostElements / element_bytes)) {
    // A tensor would cost a microsecond more, and aligned_alloc half of that.
    constexpr size_t kLine = 64;
    const size_t bytes = divide_up(count * element_bytes, kLine) * kLine;
    size_t room = bytes + kLine - alignof(std::max_align_t);
    void* data = std::malloc(room);
    if (data == nullptr) {
      throw OutOfMemory("CPU out of memory: could not allocate " + std::to_string(count * element_bytes) +
                        " bytes");
    }
    Allocation allocation{data, {data, std::free}};
    std::align(kLine, bytes, allocation.data, room);
    return allocations_.emplace_back(std::move(allocation)).data;
  }
  auto* tensor = new_tensor(std::array{count, element_bytes}, DType::kUInt8, device_);
  Allocation allocation{nullptr, {tensor, [](void* handle) {
                                    aoti_torch_delete_tensor_object(static_cast<AtenTensorHandle>(handle));
                                  }}};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &allocation.data));
  return allocations_.emplace_back(std::move(allocation)).data;
}

void Workspace::release(const void* data) {
  std::erase_if(allocations_, [&](const Allocation& allocation) { return allocation.data == data; });
}

int32_t Workspace::array_size(int64_t count) {
  require(count <= std::numeric_limits<int32_t>::max(), "the batch is too large: it needs an array of ",
          count, " entries, and the limit is 2^31 - 1");
  return static_cast<int32_t>(larger<int64_t>(count, -1));
}

DType dtype_of(const Tensor& tensor) {
  const auto& types = known_types();
  return static_cast<DType>(std::ranges::find(types, dtype_code(tensor), &KnownType::code) - types.begin());
}

std::string shape_text(const Tensor& tensor) { return sizes_text(tensor.sizes()); }

std::string dtype_text(const Tensor& tensor) {
  const DType dtype = dtype_of(tensor);
  if (dtype != DType::kOther) return known_type(dtype).name;
  const int32_t code = dtype_code(tensor);
  if (code == aoti_torch_dtype_int8()) return "int8";
  if (code == aoti_torch_dtype_int16()) return "int16";
  return torch::headeronly::toString(static_cast<torch::headeronly::ScalarType>(code));
}

Strided strided(const Tensor& tensor) {
  Strided view{.data = tensor.data_ptr(), .dtype = dtype_of(tensor), .given = true};
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  for (size_t i = 0; i < std::size(view.sizes); ++i) {
    view.sizes[i] = i < sizes.size() ? sizes[i] : 1;
    view.strides[i] = i < sizes.size() ? strides[i] : 0;
  }
  return view;
}

Call::Call(const Tensor& first, const char* name)
    : Workspace(backend::is_cuda() ? first.get_device_index() : -1, {}),
      first_name_(name),
      device_type_(device_type(first)) {
  if (!backend::is_cuda()) return;
  require(first.is_cuda(), name, ": expected a tensor on the same CUDA device as the other arguments, got ",
          "one on ", device_text(device_type_, device_));
  guard_.emplace(device_);
  queue_ = backend::current_queue(device_);
}

void Call::require_device(const Tensor& tensor, const char* name) const {
  const int32_t type = device_type(tensor);
  const int32_t index = tensor.get_device_index();
  if (type == device_type_ && (index == device_ || !backend::is_cuda())) return;
  fail(name, ": expected device ", device_text(device_type_, device_), ", where ", first_name_, " is, got ",
       device_text(type, index));
}

void Call::require_floating(const Tensor& tensor, const char* name) const {
  require_device(tensor, name);
  if (dtype_of(tensor) <= DType::kFloat64) return;
  fail(name, ": expected dtype float16, bfloat16, float32 or float64, got ", dtype_text(tensor));
}

void Call::require_index(const Tensor& tensor, const char* name) const {
  require_device(tensor, name);
  const DType dtype = dtype_of(tensor);
  if (dtype == DType::kInt32 || dtype == DType::kInt64) return;
  fail(name, ": expected dtype int32 or int64, got ", dtype_text(tensor));
}

void Call::require_dtype(const Tensor& tensor, const char* name, DType dtype) const {
  require_device(tensor, name);
  if (dtype_of(tensor) == dtype) return;
  fail(name, ": expected dtype ", known_type(dtype).name, ", got ", dtype_text(tensor));
}

void Call::require_rank(const Tensor& tensor, const char* name, int64_t rank, const char* layout) {
  if (tensor.dim() != rank) fail(name, ": expected shape ", layout, ", got ", shape_text(tensor));
}

void Call::require_shape(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
  const auto sizes = tensor.sizes();
  if (std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end())) return;
  fail(name, ": expected shape ", sizes_text(shape), ", got ", shape_text(tensor));
}

void Call::require_flat(const Tensor& tensor, const char* name, DType dtype) const {
  require_dtype(tensor, name, dtype);
  require(tensor.is_contiguous(), name, ": expected a contiguous tensor, got a strided one");
  require(tensor.numel() <= std::numeric_limits<int32_t>::max(), name,
          ": expected fewer than 2^31 elements, got ", tensor.numel());
}

Reals Call::reals(const OptionalTensor& tensor, const char* name, int64_t rank, const char* layout) const {
  if (!tensor) return {};
  require_floating(*tensor, name);
  require_rank(*tensor, name, rank, layout);
  return {strided(*tensor)};
}

Indices Call::indices(const OptionalTensor& tensor, const char* name, int64_t rank,
                      const char* layout) const {
  if (!tensor) return {};
  require_index(*tensor, name);
  require_rank(*tensor, name, rank, layout);
  return {strided(*tensor)};
}

Tensor Call::empty(std::span<const int64_t> shape, DType dtype) const {
  Tensor result(new_tensor(shape, dtype, device_));
  if (device_ < 0) ask_for_huge_pages(result);
  return result;
}

void Call::fill_bytes(const Tensor& tensor, int byte) const {
  backend::fill_bytes(tensor.data_ptr(), byte, tensor.numel() * tensor.element_size(), queue_);
}

FaultLog Call::fault_log() {
  if (fault_ != nullptr) return {fault_};
  if (backend::is_cuda()) {
    const char* check = std::getenv("TORCHEXT_CHECK");
    if (check == nullptr || std::string_view(check) != "1") return {};
  }
  fault_ = filled<Fault>(1, 0).data;
  return {fault_};
}

std::optional<Fault> Call::fault() const {
  if (fault_ == nullptr) return std::nullopt;
  const Fault found = read(fault_);
  return found.kind == 0 ? std::nullopt : std::optional(found);
}

}  // namespace torchext
