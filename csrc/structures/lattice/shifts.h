// Packed columns are read and written with shifts by a variable, which newer x86 processors do much faster.
#pragma once

#include "core/portable.h"

namespace torchext::lattice {

#ifdef __CUDACC__
template <class Body>
__device__ __forceinline__ auto with_fast_shifts(const Body& body) {
  return body();
}
#else
#ifdef __x86_64__
// Without fused multiply-adds, so that results have the same bits on every processor.
template <class Body>
[[gnu::target("avx2,bmi2"), gnu::flatten]] auto run_with_bmi2(const Body& body) {
  return body();
}
#endif

// Runs body() as one function, compiled for those instructions where the processor has them.
template <class Body>
auto with_fast_shifts(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) return run_with_bmi2(body);
#endif
  return body();
}
#endif

}  // namespace torchext::lattice
