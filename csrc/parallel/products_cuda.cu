#include <cublas_v2.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/cuda.cuh"
#include "parallel/products.h"

namespace torchext {
namespace {

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLAS error: ") + cublasGetStatusString(status));
}

// PyTorch's handle for the current stream, without TF32 or half-precision sums for as long as this lasts.
class Blas {
 public:
  Blas() {
    void* handle = nullptr;
    if (torch_get_current_cuda_blas_handle(&handle) != AOTI_TORCH_SUCCESS) {
      throw std::runtime_error("PyTorch could not start cuBLAS");
    }
    handle_ = static_cast<cublasHandle_t>(handle);
    check_blas(cublasGetMathMode(handle_, &earlier_));
    check_blas(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas() {
    cublasSetMathMode(handle_, earlier_);
    void* handle = nullptr;
    torch_get_current_cuda_blas_handle(&handle);  // gives it PyTorch's stream and workspace again
  }

  operator cublasHandle_t() const { return handle_; }

 private:
  cublasHandle_t handle_ = nullptr;
  cublasMath_t earlier_ = CUBLAS_DEFAULT_MATH;
};

// cuBLAS stores by columns, so it is given the transposed product: b, then a.
cublasOperation_t operation(const Strided& view) { return lies_along_rows(view) ? CUBLAS_OP_N : CUBLAS_OP_T; }

void multiply_one(const Blas& blas, const Product& product) {
  const auto& [a, b, c] = product;
  constexpr cudaDataType_t kTypes[] = {CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  const cudaDataType_t type = kTypes[static_cast<int>(a.dtype)];
  const cudaDataType_t result = kTypes[static_cast<int>(c.dtype)];
  const auto run = [&]<class Real>(Real one, cublasComputeType_t compute) {
    const Real zero = 0;
    if (a.sizes[0] == 1) {
      return cublasGemmEx_64(blas, operation(b), operation(a), c.sizes[2], c.sizes[1], a.sizes[2], &one,
                             b.data, type, leading_dimension(b), a.data, type, leading_dimension(a), &zero,
                             c.data, result, leading_dimension(c), compute, CUBLAS_GEMM_DEFAULT);
    }
    return cublasGemmStridedBatchedEx_64(
        blas, operation(b), operation(a), c.sizes[2], c.sizes[1], a.sizes[2], &one, b.data, type,
        leading_dimension(b), b.strides[0], a.data, type, leading_dimension(a), a.strides[0], &zero, c.data,
        result, leading_dimension(c), c.strides[0], a.sizes[0], compute, CUBLAS_GEMM_DEFAULT);
  };
  check_blas(a.dtype == DType::kFloat64 ? run(1.0, CUBLAS_COMPUTE_64F) : run(1.0F, CUBLAS_COMPUTE_32F));
}

// A batched product reads its matrices' addresses from device memory. They get there as kernel arguments,
// which a CUDA graph keeps, unlike the source of a copy from the host.
struct AddressLists {
  static constexpr int kMost = 48;
  struct List {
    char* starts[3];
    int64_t steps[3];
    int64_t first;
    int64_t count;
  } lists[kMost];
};

constexpr int kAddressThreads = 128;

__global__ void write_addresses(const __grid_constant__ AddressLists all, void** addresses, int64_t total) {
  const auto& list = all.lists[blockIdx.x];
  for (int64_t n = threadIdx.x; n < list.count; n += blockDim.x) {
    for (int operand = 0; operand < 3; ++operand) {
      addresses[(operand * total) + list.first + n] = list.starts[operand] + (n * list.steps[operand]);
    }
  }
}

// Products of one shape and layout.
using Batch = std::vector<const Product*>;

std::vector<Batch> batches_of(std::span<const Product> products) {
  std::vector<Batch> batches;
  std::map<std::array<int64_t, 8>, size_t> known;
  for (const Product& product : products) {
    const auto& [a, b, c] = product;
    size_t position = batches.size();
    // Batched half-precision products need aligned matrices, which blocks of any width are not.
    if (a.dtype >= DType::kFloat32) {
      const std::array<int64_t, 8> key{a.sizes[1],           a.sizes[2],          b.sizes[2],
                                       operation(a),         operation(b),        leading_dimension(a),
                                       leading_dimension(b), leading_dimension(c)};
      position = known.try_emplace(key, position).first->second;
    }
    if (position == batches.size()) batches.emplace_back();
    batches[position].push_back(&product);
  }
  return batches;
}

template <class Real, class Gemm>
void multiply_batch(const Blas& blas, const Batch& batch, Workspace& work, Queue queue, Gemm* gemm) {
  int64_t total = 0;
  for (const Product* product : batch) total += product->a.sizes[0];
  void** addresses = work.allocate<void*>(3 * total);
  AddressLists all{};
  int64_t first = 0;
  for (size_t n = 0; n < batch.size(); ++n) {
    auto& list = all.lists[n % AddressLists::kMost];
    int operand = 0;
    for (const Strided& view : {batch[n]->b, batch[n]->a, batch[n]->c}) {
      list.starts[operand] = static_cast<char*>(view.data);
      list.steps[operand++] = view.strides[0] * static_cast<int64_t>(sizeof(Real));
    }
    list.first = first;
    list.count = batch[n]->a.sizes[0];
    first += list.count;
    const auto filled = static_cast<int64_t>(n % AddressLists::kMost) + 1;
    if (filled == AddressLists::kMost || n + 1 == batch.size()) {
      launch(write_addresses, {filled, kAddressThreads}, queue, all, addresses, total);
    }
  }
  const auto& [a, b, c] = *batch[0];
  const Real one = 1;
  const Real zero = 0;
  auto** matrices = reinterpret_cast<Real**>(addresses);
  check_blas(gemm(blas, operation(b), operation(a), c.sizes[2], c.sizes[1], a.sizes[2], &one, matrices,
                  leading_dimension(b), matrices + total, leading_dimension(a), &zero, matrices + (2 * total),
                  leading_dimension(c), total));
}

void multiply_batch(const Blas& blas, const Batch& batch, Workspace& work, Queue queue) {
  if (batch.size() == 1) {
    multiply_one(blas, *batch[0]);
  } else if (batch[0]->a.dtype == DType::kFloat32) {
    multiply_batch<float>(blas, batch, work, queue, cublasSgemmBatched_64);
  } else {
    multiply_batch<double>(blas, batch, work, queue, cublasDgemmBatched_64);
  }
}

// One small product fills a fraction of the GPU, so batches run side by side on streams that leave the
// current one and rejoin it before the operator returns. A CUDA graph records them as branches.
class Branches {
 public:
  static constexpr size_t kMost = 8;

  Branches(cudaStream_t trunk, size_t count) : lock_(mutex()), trunk_(trunk), count_(count) {
    // Each trunk has its own, or one that is being captured would draw in another's work.
    static std::map<std::pair<int, cudaStream_t>, Streams> all;
    int device = 0;
    check_cuda(cudaGetDevice(&device));
    own_ = &all[{device, trunk}];
    if (own_->event == nullptr) {
      for (cudaStream_t& stream : own_->streams)
        check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      check_cuda(cudaEventCreateWithFlags(&own_->event, cudaEventDisableTiming));
    }
    check_cuda(cudaEventRecord(own_->event, trunk));
    for (size_t n = 0; n < count; ++n) check_cuda(cudaStreamWaitEvent(own_->streams[n], own_->event));
  }
  Branches(const Branches&) = delete;
  Branches& operator=(const Branches&) = delete;
  ~Branches() {
    for (size_t n = 0; n < count_; ++n) {
      cudaEventRecord(own_->event, own_->streams[n]);
      cudaStreamWaitEvent(trunk_, own_->event);
    }
  }

  cudaStream_t operator[](size_t n) const { return own_->streams[n]; }

 private:
  struct Streams {
    cudaStream_t streams[kMost] = {};
    cudaEvent_t event = nullptr;
  };

  static std::mutex& mutex() {
    static std::mutex shared;
    return shared;
  }

  std::scoped_lock<std::mutex> lock_;
  cudaStream_t trunk_;
  size_t count_;
  Streams* own_ = nullptr;
};

}  // namespace

void multiply(std::span<const Product> products, Workspace& work) {
  if (products.empty()) return;
  const Blas blas;
  const std::vector<Batch> batches = batches_of(products);
  if (batches.size() <= 2) {
    for (const Batch& batch : batches) multiply_batch(blas, batch, work, work.queue());
    return;
  }
  constexpr int64_t kBlasBytes = int64_t{1} << 20;  // for each branch's cuBLAS workspace
  const size_t count = std::min(batches.size(), Branches::kMost);
  char* memory = work.allocate<char>(static_cast<int64_t>(count) * kBlasBytes);
  const Branches branches(stream_of(work.queue()), count);
  for (size_t branch = 0; branch < count; ++branch) {
    check_blas(cublasSetStream(blas, branches[branch]));
    check_blas(cublasSetWorkspace(blas, memory + (branch * kBlasBytes), kBlasBytes));
    for (size_t n = branch; n < batches.size(); n += count)
      multiply_batch(blas, batches[n], work, {branches[branch]});
  }
}

}  // namespace torchext
