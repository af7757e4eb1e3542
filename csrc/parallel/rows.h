// Operators that reduce along each row of a tensor and then write a row: softmax, normalisation and so on.
//
// An operator states its maths once, for one row, as functions of single elements. A pass runs it with
// for_each_row(op, queue). It is a struct with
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
//                                     not valid may take part with this value in these operands
//   max(f, ...), sum(f, ...)          of f(an element of each operand) over the valid columns; max skips NaN
//   sums(f, g, ...)                   two sums for the price of one
//   write(fill, f, ...)               out = f(...) in valid columns and `fill` in the others
//   index(), leads()                  the row's number; true in the one thread that should store its results
//
// All threads of a row must make the same calls.
#pragma once

#ifdef __CUDACC__
#include "parallel/rows.cuh"
#else
#include "parallel/rows_cpu.h"
#endif
