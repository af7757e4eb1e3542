// Element types, and the step from a run-time dtype to a template argument.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>

#include "core/portable.h"

namespace torchext {

using Half = torch::headeronly::Half;
using BFloat16 = torch::headeronly::BFloat16;

enum class DType : int8_t { kFloat16, kBFloat16, kFloat32, kFloat64, kBool, kUInt8, kInt32, kInt64, kOther };

// The type in which values stored as T are accumulated.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
constexpr DType dtype_of() {
  using Plain = std::remove_const_t<T>;
  if (std::is_same_v<Plain, Half>) return DType::kFloat16;
  if (std::is_same_v<Plain, BFloat16>) return DType::kBFloat16;
  if (std::is_same_v<Plain, float>) return DType::kFloat32;
  if (std::is_same_v<Plain, double>) return DType::kFloat64;
  if (std::is_same_v<Plain, bool>) return DType::kBool;
  if (std::is_same_v<Plain, uint8_t>) return DType::kUInt8;
  if (std::is_same_v<Plain, int32_t>) return DType::kInt32;
  if (std::is_same_v<Plain, int64_t>) return DType::kInt64;
  return DType::kOther;
}

// Calls body.operator()<T>() for a floating dtype: dispatch_floating(dtype, [&]<class T>() { ... }).
template <class Body>
void dispatch_floating(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) {
    body.template operator()<Half>();
  } else if (dtype == DType::kBFloat16) {
    body.template operator()<BFloat16>();
  } else if (dtype == DType::kFloat32) {
    body.template operator()<float>();
  } else {
    body.template operator()<double>();
  }
}

// Sixteen bytes of T: the widest load or store that one GPU thread makes.
template <class T>
struct alignas(16) Packet {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// How many of the `count` elements at `data` come before the first Packet boundary.
template <class T>
TORCHEXT_HD int64_t unaligned_head(const T* data, int64_t count) {
  const auto bytes = (16 - (reinterpret_cast<uintptr_t>(data) % 16)) % 16;
  return smaller(static_cast<int64_t>(bytes / sizeof(T)), count);
}

}  // namespace torchext
