// Steps over a three-dimensional grid of cells, and the pieces of a row that one step moves.
#pragma once

#include <bit>

#include "core/fault.h"
#include "core/views.h"
#include "parallel/partial_sums.h"
#include "parallel/steps.h"

#ifdef __CUDACC__
#include "parallel/lanes.cuh"
#define TORCHEXT_STEP TORCHEXT_DEVICE
#else
#define TORCHEXT_STEP inline
#endif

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

// op.operator()<T>(cell) for each of op.cells(), where T is the element type of op.out.
// cell_steps.h defines it.
template <class Op>
void for_each_cell(const Op& op, Queue queue);

constexpr int kRun = 4;

// Neighbouring elements of a row. `left` counts the row's elements from `at` on, and may be any number:
// those beyond the row are neither read nor written, and hold 0.
template <class T>
struct Run {
#ifdef __CUDACC__
  using Values = Lanes<T, kRun>;
  Values values;

  TORCHEXT_STEP static uint32_t bits(int64_t left) {
    return low_bits(static_cast<int>(clamped<int64_t>(left, 0, kRun)));
  }
  TORCHEXT_STEP void load(const T* at, int64_t stride, int64_t left) {
    if (left >= kRun && Values::fits(at, stride)) {
      values.load(at);
    } else if (left > 0) {
      values.gather(at, stride, bits(left));
    }
  }
  TORCHEXT_STEP static void store(T* at, int64_t stride, int64_t left, const Wide<T> (&from)[kRun]) {
    if (left >= kRun && Values::fits(at, stride)) {
      Values::rounded(from).store(at);
      return;
    }
    TORCHEXT_UNROLL
    for (int e = 0; e < kRun; ++e) {
      if (e < left) at[e * stride] = from[e];
    }
  }
#else
  Wide<T> values[kRun] = {};

  void load(const T* at, int64_t stride, int64_t left) {
    if (left >= kRun && stride == 1) {
      for (int e = 0; e < kRun; ++e) values[e] = at[e];
    } else {
      for (int e = 0; e < smaller<int64_t>(left, kRun); ++e) values[e] = at[e * stride];
    }
  }
  static void store(T* at, int64_t stride, int64_t left, const Wide<T> (&from)[kRun]) {
    if (left >= kRun && stride == 1) {
      for (int e = 0; e < kRun; ++e) at[e] = from[e];
    } else {
      for (int e = 0; e < smaller<int64_t>(left, kRun); ++e) at[e * stride] = from[e];
    }
  }
#endif
  TORCHEXT_STEP Wide<T> operator[](int e) const { return values[e]; }
};

// One step's share of a row: a run in each half. Two loads in flight a thread saturate the GPU's memory.
constexpr int kStrip = 2 * kRun;

TORCHEXT_HD int64_t strips_in(int64_t width) {
  return static_cast<int64_t>((static_cast<uint64_t>(width) + kStrip - 1) / kStrip);
}

inline Cells strips_of(const Strided& view) {
  return {view.sizes[0], view.sizes[1], strips_in(view.sizes[2])};
}

template <class T>
struct Strip {
  struct Values {
    Run<T> runs[2];

    TORCHEXT_STEP Wide<T> operator[](int e) const { return runs[e / kRun][e % kRun]; }
  };

  int64_t width;
  int64_t starts[2];

  TORCHEXT_STEP Strip(int64_t number, int64_t row_width)
      : width(row_width), starts{number * kRun, (number + strips_in(row_width)) * kRun} {}

  TORCHEXT_STEP int64_t column(int e) const { return starts[e / kRun] + (e % kRun); }

  // From the row that begins at element (i, j, k).
  TORCHEXT_STEP Values load(const Strided& view, int64_t i, int64_t j, int64_t k = 0) const {
    Values values;
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      values.runs[half].load(view.at<T>(i, j, k + starts[half]), view.strides[2], width - starts[half]);
    }
    return values;
  }

  // Writes value(e) for each element e of the strip.
  template <class Value>
  TORCHEXT_STEP void store(const Strided& view, int64_t i, int64_t j, int64_t k, const Value& value) const {
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      Wide<T> values[kRun];
      TORCHEXT_UNROLL
      for (int e = 0; e < kRun; ++e) values[e] = static_cast<Wide<T>>(value((half * kRun) + e));
      Run<T>::store(view.at<T>(i, j, k + starts[half]), view.strides[2], width - starts[half], values);
    }
  }
};

template <class Real>
TORCHEXT_HD Real nan_if(bool bad) {
  return bad ? static_cast<Real>(kNaN) : Real{0};
}

}  // namespace torchext::matrix
