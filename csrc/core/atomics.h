// Atomic updates for steps that run on either device. Each returns what the word held before, and orders
// no other access. Words are integers of 32 or 64 bits; add, min and max also take float and double.
//
// Results repeat from run to run only if the updates commute, and sums of floating-point numbers do not.
#pragma once

#include <bit>
#include <type_traits>

#include "core/portable.h"

namespace torchext {
namespace atomics {

// The types for which CUDA declares its atomic functions.
template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
template <class T>
using Signed = std::conditional_t<sizeof(T) == 4, int, long long>;
template <class T>
using Ordered = std::conditional_t<std::is_signed_v<T>, Signed<T>, Unsigned<T>>;

#ifdef __CUDA_ARCH__
template <class Word, class T, class Update>
__device__ __forceinline__ T as(T* word, T value, const Update& update) {
  static_assert(sizeof(T) == sizeof(Word));
  return __builtin_bit_cast(T, update(reinterpret_cast<Word*>(word), __builtin_bit_cast(Word, value)));
}

// Floating-point numbers are ordered like their bits if positive, and the other way round if negative.
template <bool kLargest, class T>
__device__ __forceinline__ T extreme(T* word, T value) {
  if (std::is_floating_point_v<T> && __builtin_bit_cast(Signed<T>, value) < 0) {
    return as<Unsigned<T>>(word, value,
                           [](auto* at, auto x) { return kLargest ? atomicMin(at, x) : atomicMax(at, x); });
  }
  return as<Ordered<T>>(word, value,
                        [](auto* at, auto x) { return kLargest ? atomicMax(at, x) : atomicMin(at, x); });
}
#else
// Stores next(word), and takes no lock if that changes nothing.
template <class T, class Next>
T update(T* word, const Next& next) {
  T seen;
  __atomic_load(word, &seen, __ATOMIC_RELAXED);
  for (T value = next(seen); std::bit_cast<Unsigned<T>>(value) != std::bit_cast<Unsigned<T>>(seen);
       value = next(seen)) {  // NOLINT(bugprone-float-loop-counter)
    if (__atomic_compare_exchange(word, &seen, &value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) break;
  }
  return seen;
}

template <bool kLargest, class T>
T extreme(T* word, T value) {
  return update(word, [&](T seen) { return kLargest ? larger(seen, value) : smaller(seen, value); });
}
#endif

}  // namespace atomics

template <class T>
TORCHEXT_HD T atomic_add(T* word, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  using Word = std::conditional_t<std::is_integral_v<T>, atomics::Unsigned<T>, T>;
  return atomics::as<Word>(word, value, [](auto* at, auto x) { return atomicAdd(at, x); });
#else
  if constexpr (std::is_integral_v<T>) {
    return __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
  } else {
    return atomics::update(word, [&](T seen) { return seen + value; });
  }
#endif
}

// Neither may meet a NaN.
template <class T>
TORCHEXT_HD T atomic_min(T* word, std::type_identity_t<T> value) {
  return atomics::extreme<false>(word, value);
}
template <class T>
TORCHEXT_HD T atomic_max(T* word, std::type_identity_t<T> value) {
  return atomics::extreme<true>(word, value);
}

template <class T>
TORCHEXT_HD T atomic_or(T* word, std::type_identity_t<T> bits) {
#ifdef __CUDA_ARCH__
  return atomics::as<atomics::Unsigned<T>>(word, bits, [](auto* at, auto x) { return atomicOr(at, x); });
#else
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
#endif
}

// Stores `value` if the word is `expected`.
template <class T>
TORCHEXT_HD T atomic_cas(T* word, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  using Word = atomics::Unsigned<T>;
  return atomics::as<Word>(word, value,
                           [&](Word* at, Word x) { return atomicCAS(at, static_cast<Word>(expected), x); });
#else
  __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

}  // namespace torchext
