// CPU vectors: 16 bytes, which every x86-64 and Arm processor has, or 32 where AVX2 is found at run time.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <utility>

// Functions that pass 32-byte vectors are all inlined into with_avx2, so their calling convention is moot.
#pragma GCC diagnostic ignored "-Wpsabi"

namespace torchext::align {

constexpr int kNarrowBytes = 16;
constexpr int kWideBytes = 32;

// TORCHEXT_PORTABLE=1 makes it false, so that tests reach both widths.
inline bool use_wide_vectors() {
#ifdef __x86_64__
  const char* portable = std::getenv("TORCHEXT_PORTABLE");
  return __builtin_cpu_supports("avx2") && (portable == nullptr || std::string_view(portable) != "1");
#else
  return false;
#endif
}

template <class T, int kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = T;
  // Without AVX enabled for the whole file, the compiler would align a plain array of them to 16 bytes.
  struct alignas(kBytes) Slot {
    Type value;
  };
};

template <class Body>
#ifdef __x86_64__
[[gnu::target("avx2"), gnu::flatten]]
#endif
auto with_avx2(const Body& body) {
  return body();
}

// Runs `body`, compiled for vectors of kBytes.
template <int kBytes, class Body>
auto with_vectors(const Body& body) {
  if constexpr (kBytes == kWideBytes) {
    return with_avx2(body);
  } else {
    return body();
  }
}

// Lane k gets lane k - kBy of `vector`, and the first kBy lanes get 0.
template <int kBy, class Vector>
Vector shifted_up(const Vector& vector) {
  constexpr int kLanes = sizeof(Vector) / sizeof(vector[0]);
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(Vector{}, vector, (kLanes + kLane - kBy)...);
#else
    return __builtin_shuffle(Vector{}, vector, Vector{(kLanes + kLane - kBy)...});
#endif
  }(std::make_integer_sequence<int, kLanes>());
}

}  // namespace torchext::align
