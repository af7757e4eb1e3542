// Checks that the operators on batches of lattices and of graphs share.
#pragma once

#include "core/binding.h"

namespace torchext {

// A batch carries a size n as a tensor [n + kSizeBias, 0], because torch.compile specialises on 0 and 1.
constexpr int64_t kSizeBias = 2;

inline void require_intact(bool condition, const char* name) {
  require(condition, name,
          ": expected the list that a batch's tensors() returns, got one that differs from it");
}

inline int64_t size_in(const Tensor& carrier, const char* name) {
  require_intact(carrier.dim() == 2 && in_range(carrier.size(0) - kSizeBias, int64_t{1} << 31), name);
  return carrier.size(0) - kSizeBias;
}

inline void require_finite(double value, const char* name) {
  require(std::isfinite(value), name, ": expected a finite number, got ", value);
}

template <class Enum>
Enum enum_argument(int64_t value, Enum last, const char* name) {
  require(in_range(value, static_cast<int64_t>(last) + 1), name, ": unknown code ", value);
  return static_cast<Enum>(value);
}

}  // namespace torchext
