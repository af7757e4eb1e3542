// Steps over cells, and the strips of a row that they move. For a pass.
#pragma once

#include "matrix/cells.h"
#include "parallel/pass.h"
#include "parallel/run.h"

namespace torchext::matrix {

// One step's share of a row: a run in each half. Two loads in flight a thread saturate the GPU's memory.
constexpr int kStrip = 2 * kRun;

TORCHEXT_HD int64_t strips_in(int64_t width) {
  return static_cast<int64_t>((static_cast<uint64_t>(width) + kStrip - 1) / kStrip);
}

template <class T>
struct Strip {
  struct Values {
    Run<T> runs[2];

    TORCHEXT_DEVICE Wide<T> operator[](int e) const { return runs[e / kRun][e % kRun]; }
  };

  int64_t width;
  int64_t starts[2];

  TORCHEXT_DEVICE Strip(int64_t number, int64_t row_width)
      : width(row_width), starts{number * kRun, (number + strips_in(row_width)) * kRun} {}

  TORCHEXT_DEVICE int64_t column(int e) const { return starts[e / kRun] + (e % kRun); }

  // From the row that begins at element (i, j, k).
  TORCHEXT_DEVICE Values load(const Strided& view, int64_t i, int64_t j, int64_t k = 0) const {
    Values values;
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      values.runs[half].load(view.at<T>(i, j, k + starts[half]), view.strides[2], width - starts[half]);
    }
    return values;
  }

  // Writes value(e) for each element e of the strip.
  template <class Value>
  TORCHEXT_DEVICE void store(const Strided& view, int64_t i, int64_t j, int64_t k, const Value& value) const {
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

template <class T, class Step>
void for_each_cell_as(const Step& step, const Cells& cells, Queue queue) {
  for_each(TORCHEXT_LAMBDA(int64_t index) { step.template operator()<T>(cells[index]); }, cells.count, queue);
}

// step.operator()<T>(cell) for each cell, where T is the floating dtype's.
template <class Step>
void for_each_cell(const Step& step, const Cells& cells, DType dtype, Queue queue) {
  dispatch_floating(dtype, [&]<class T>() { for_each_cell_as<T>(step, cells, queue); });
}

// The same, with a cell for each strip of `out`.
template <class Step>
void for_each_strip(const Step& step, const Strided& out, Queue queue) {
  for_each_cell(step, {out.sizes[0], out.sizes[1], strips_in(out.sizes[2])}, out.dtype, queue);
}

}  // namespace torchext::matrix
