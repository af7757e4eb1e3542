// out[m] = sum over k of a[m, k] * b[m, k], where b is the product's right operand, transposed.
//
// If both lie along k, a row is a group of groups.h. Otherwise a step holds a small square of each, which it
// reads along whichever dimension is dense: the transposition happens in registers.
#pragma once

#include "matrix/cells.h"
#include "parallel/partial_sums.h"

namespace torchext::matrix {

TORCHEXT_HD bool lies_along_columns(const Strided& view) {
  return view.strides[1] == 1 && view.strides[2] != 1;
}

template <class T>
struct Square {
  Run<T> runs[kRun];
  bool flipped;

  TORCHEXT_STEP Square(const Strided& view, int64_t i, int64_t row, int64_t column)
      : flipped(lies_along_columns(view)) {
    const T* at = view.at<T>(i, row, column);
    const int64_t rows = view.sizes[1] - row;
    const int64_t columns = view.sizes[2] - column;
    TORCHEXT_UNROLL
    for (int n = 0; n < kRun; ++n) {
      if (n >= (flipped ? columns : rows)) continue;
      runs[n].load(at + (n * (flipped ? view.strides[2] : view.strides[1])), flipped ? 1 : view.strides[2],
                   flipped ? rows : columns);
    }
  }

  TORCHEXT_STEP Wide<T> operator()(int row, int column) const {
    return flipped ? runs[column][row] : runs[row][column];
  }
};

struct DiagMatmul {
  Reals a;
  Reals b;
  Reals out;

  // The sums of rows `row` on, over the squares at columns begin, begin + step, ... below end.
  template <class T>
  TORCHEXT_STEP void add(int64_t i, int64_t row, int64_t begin, int64_t end, int64_t step,
                         Wide<T> (&sums)[kRun]) const {
    for (int64_t column = begin; column < end; column += step) {
      const Square<T> left(a, i, row, column);
      const Square<T> right(b, i, row, column);
      TORCHEXT_UNROLL
      for (int r = 0; r < kRun; ++r) {
        TORCHEXT_UNROLL
        for (int c = 0; c < kRun; ++c) sums[r] += left(r, c) * right(r, c);
      }
    }
  }

  // Where part `part` of the sums goes, for add_partial_sums.
  template <class Real>
  TORCHEXT_STEP void store(Real* partials, int64_t part, int64_t i, int64_t row,
                           const Real (&sums)[kRun]) const {
    TORCHEXT_UNROLL
    for (int r = 0; r < kRun; ++r) {
      if (row + r < a.sizes[1]) partials[(((part * a.sizes[0]) + i) * a.sizes[1]) + row + r] = sums[r];
    }
  }
};

void diag_matmul_by_squares(const DiagMatmul& op, Workspace& work);

// The gradient: out = in * factors, where `factors` is constant along rows or along columns. Each run of 64
// steps covers a tile of 32 by 32.
struct ScaleSquares {
  static constexpr int64_t kSide = 8;
  Reals in;
  Reals factors;
  Reals out;
  bool by_row = true;

  Cells cells() const {
    return {out.sizes[0], divide_up(out.sizes[1], kSide * kRun),
            divide_up(out.sizes[2], kSide * kRun) * kSide * kSide};
  }

  template <class T>
  TORCHEXT_STEP void operator()(Cell cell) const {
    const int64_t row = ((cell.j * kSide) + (cell.k / kSide % kSide)) * kRun;
    const int64_t column = ((cell.k / (kSide * kSide) * kSide) + (cell.k % kSide)) * kRun;
    if (row >= out.sizes[1] || column >= out.sizes[2]) return;
    const Square<T> square(in, cell.i, row, column);
    const int64_t first = by_row ? row : column;
    Run<T> scales;
    scales.load(factors.at<T>(cell.i, first), factors.strides[1], factors.sizes[1] - first);
    TORCHEXT_UNROLL
    for (int r = 0; r < kRun; ++r) {
      if (row + r >= out.sizes[1]) continue;
      Wide<T> values[kRun];
      TORCHEXT_UNROLL
      for (int c = 0; c < kRun; ++c) values[c] = square(r, c) * (by_row ? scales[r] : scales[c]);
      Run<T>::store(out.at<T>(cell.i, row + r, column), 1, out.sizes[2] - column, values);
    }
  }
};

}  // namespace torchext::matrix
