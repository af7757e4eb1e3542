// Operators that reduce along each row of a tensor and then write a row: softmax, normalisation and so on.
//
// An operator states its maths once, for one row, as functions of single elements. rows_cpu.h and rows.cuh
// supply the schedules. It is a struct with
//
//   Reals out;                        contiguous, [outer, inner, width]; its dtype is the inputs' too
//   static constexpr int kOperands;   how many operands it has
//   static constexpr int kKept;       how many of them come from keep()
//   static constexpr bool kMasked;    whether extent() may leave columns out
//   Extent extent(int64_t outer);     the columns that take part
//   template <class Row> void operator()(Row& row);
//
// and a Row offers, in the accumulation type Row::Value,
//
//   keep(view), read(view)            this row of a tensor shaped like `out`, used several times or once
//   columns(view, fallback)           a contiguous [width] tensor in out's dtype or in Row::Value, if given
//   first(view)                       the row's first element
//   pad(neutral, ...)                 a masked operator calls it once, before it reduces: columns that are
//   not
//                                     valid may take part with this value in these operands
//   max(f, ...), sum(f, ...)          of f(an element of each operand) over the valid columns; max skips NaN
//   sums(f, g, ...)                   two sums for the price of one
//   write(fill, f, ...)               out = f(...) in valid columns and `fill` in the others
//   index(), leads()                  the row's number; true in the one thread that should store its results
//
// All threads of a row must make the same calls.
#pragma once

#include "core/views.h"

namespace torchext {

// The valid columns of a row: those below `length` where `mask`, if there is one, is set.
struct Extent {
  int64_t length = 0;
  const uint8_t* mask = nullptr;
  int64_t mask_stride = 0;
  bool bad = false;  // from a bad index or length: nothing is valid, and results are NaN

  TORCHEXT_HD bool holds(int64_t column) const {
    return column < length && (mask == nullptr || mask[column * mask_stride] != 0);
  }
  // What stands in a column that is not valid.
  template <class Real>
  TORCHEXT_HD Real filler(Real usual = 0) const {
    return bad ? static_cast<Real>(kNaN) : usual;
  }
};

TORCHEXT_HD int64_t row_count(const Strided& view) { return view.sizes[0] * view.sizes[1]; }
TORCHEXT_HD int64_t row_width(const Strided& view) { return view.sizes[2]; }

struct RowId {
  int64_t index = 0;
  int64_t outer = 0;
  int64_t inner = 0;

  TORCHEXT_HD static RowId of(int64_t index, const Strided& view) {
    if (view.sizes[1] == 1) return {index, index, 0};
    const int64_t outer = index / view.sizes[1];
    return {index, outer, index - (outer * view.sizes[1])};
  }
  TORCHEXT_HD int64_t offset(const Strided& view) const { return view.offset(outer, inner); }
};

template <class Real>
struct TwoSums {
  Real first = 0;
  Real second = 0;

  TORCHEXT_HD friend TwoSums operator+(TwoSums a, TwoSums b) {
    return {a.first + b.first, a.second + b.second};
  }
};

// A kernel's cpu.cpp and cuda.cu instantiate this for its operators.
template <class Op>
void for_each_row(const Op& op, Queue queue);

}  // namespace torchext
