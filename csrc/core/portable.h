// What code that is compiled for both the CPU and the GPU needs.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

// TORCHEXT_HD marks code that the host calls too. The others run only where the file's steps do.
#ifdef __CUDACC__
#define TORCHEXT_DEVICE __device__ __forceinline__
#define TORCHEXT_HD __host__ __device__ __forceinline__
#define TORCHEXT_LAMBDA [=] __device__
#else
#define TORCHEXT_DEVICE inline
#define TORCHEXT_HD inline
#define TORCHEXT_LAMBDA [=]
#endif

// For a loop of constant length over an array, which stays in registers only if the loop is unrolled.
#ifdef __CUDA_ARCH__
#define TORCHEXT_UNROLL _Pragma("unroll")
#define TORCHEXT_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define TORCHEXT_UNROLL
#define TORCHEXT_NO_UNROLL
#else
#define TORCHEXT_UNROLL _Pragma("GCC unroll 16")
#define TORCHEXT_NO_UNROLL
#endif

namespace torchext {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// Pads pdf and phone tensors; PyTorch's cross-entropy ignores it.
constexpr int64_t kPadding = -100;

// What an int64 result holds where a floating-point one would be NaN. A sum of up to 2^23 of them stays
// hugely negative, whereas two of the dtype's minimum add up to 0.
constexpr int64_t kInvalidInteger = -(int64_t{1} << 40);

// Where kernels run: PyTorch's current stream in the CUDA library, nothing in the CPU one.
struct Queue {
  void* stream = nullptr;
};

template <class T>
TORCHEXT_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TORCHEXT_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TORCHEXT_HD constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

TORCHEXT_HD constexpr int64_t divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }

// True for 0 <= index < size, in one comparison.
TORCHEXT_HD constexpr bool in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

// Asks for memory that will soon be read: on the GPU into L2.
TORCHEXT_HD void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#else
  __builtin_prefetch(address);
#endif
}

}  // namespace torchext
