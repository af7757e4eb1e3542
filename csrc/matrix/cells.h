// A three-dimensional grid of cells, numbered without a division.
#pragma once

#include <bit>

#include "core/views.h"

namespace torchext::matrix {

// Divides numbers in [0, 2^63) by a multiplication. A GPU has no instruction for integer division.
class Divisor {
 public:
  explicit Divisor(int64_t value = 1)
      : value_(larger<int64_t>(value, 1)),
        shift_(static_cast<int>(std::bit_width(static_cast<uint64_t>(value_ - 1)))),
        magic_(static_cast<uint64_t>((((__uint128_t{1} << shift_) - value_) << 64U) / value_) + 1) {}

  TORCHEXT_HD int64_t value() const { return value_; }
  TORCHEXT_HD int64_t quotient(int64_t number) const {
    const auto bits = static_cast<uint64_t>(number);
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(bits, magic_);
#else
    const auto high = static_cast<uint64_t>((__uint128_t{bits} * magic_) >> 64U);
#endif
    return static_cast<int64_t>((high + bits) >> shift_);
  }

 private:
  int64_t value_;
  int shift_;
  uint64_t magic_;
};

struct Cell {
  int64_t i = 0;
  int64_t j = 0;
  int64_t k = 0;
};

// The cells of a grid, numbered with k running fastest.
struct Cells {
  int64_t count;
  Divisor middle;
  Divisor inner;

  Cells(int64_t outer_size, int64_t middle_size, int64_t inner_size)
      : count(outer_size * middle_size * inner_size), middle(middle_size), inner(inner_size) {}

  TORCHEXT_HD Cell operator[](int64_t index) const {
    const int64_t row = inner.quotient(index);
    const int64_t i = middle.quotient(row);
    return {i, row - (i * middle.value()), index - (row * inner.value())};
  }
};

inline Cells elements_of(const Strided& view) { return {view.sizes[0], view.sizes[1], view.sizes[2]}; }

}  // namespace torchext::matrix
