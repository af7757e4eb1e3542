// Steps over cells, and the strips of a row that they move. For a pass.
#pragma once

#include <algorithm>

#include "matrix/cells.h"
#include "parallel/pass.h"
#include "parallel/run.h"

namespace torchext::matrix {

// One step's share of a row: a run in each half. Two loads in flight a thread saturate the GPU's memory.
constexpr int kStrip = 2 * kRun;

TORCHEXT_HD int64_t strips_in(int64_t width) {
  return static_cast<int64_t>((static_cast<uint64_t>(width) + kStrip - 1) / kStrip);
}

inline Cells strips_of(const Strided& view) {
  return {view.sizes[0], view.sizes[1], strips_in(view.sizes[2])};
}

template <class T, bool kWhole = false>
struct Strip {
  struct Values {
    Run<T, kWhole> runs[2];

    TORCHEXT_DEVICE Wide<T> operator[](int e) const { return runs[e / kRun][e % kRun]; }
  };

  int64_t width;
  int64_t starts[2];

  TORCHEXT_DEVICE Strip(int64_t number, int64_t row_width)
      : width(row_width), starts{number * kRun, (number + strips_in(row_width)) * kRun} {
    if (kWhole && starts[1] >= width) starts[1] = starts[0];  // doing a run twice is cheaper than asking
  }

  TORCHEXT_DEVICE int64_t column(int e) const { return starts[e / kRun] + (e % kRun); }

  TORCHEXT_DEVICE T* start(const Strided& view, int64_t i, int64_t j, int64_t k, int half) const {
    return view.at<T>(i, j) + ((k + starts[half]) * (kWhole ? 1 : view.strides[2]));
  }

  // From the row that begins at element (i, j, k).
  TORCHEXT_DEVICE Values load(const Strided& view, int64_t i, int64_t j, int64_t k = 0) const {
    Values values;
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      values.runs[half].load(start(view, i, j, k, half), view.strides[2], width - starts[half]);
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
      Run<T, kWhole>::store(start(view, i, j, k, half), view.strides[2], width - starts[half], values);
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
  for_each_cell(step, strips_of(out), out.dtype, queue);
}

template <class T, bool kWhole, class Step>
void for_each_cell_as(const Step& step, const Cells& cells, Queue queue) {
  for_each(
      TORCHEXT_LAMBDA(int64_t index) { step.template operator()<T, kWhole>(cells[index]); }, cells.count,
      queue);
}

// step.operator()<T, kWhole>(cell), where kWhole says that all the given views are in_runs(). Without the
// code for other runs, a GPU's thread needs a third fewer registers and instructions.
template <class Step>
void for_each_cell(const Step& step, const Cells& cells, std::initializer_list<Strided> views, Queue queue) {
  dispatch_floating(views.begin()->dtype, [&]<class T>() {
    if constexpr (kOnGpu) {
      const auto whole = [](const Strided& view) { return in_runs<T>(view); };
      if (std::ranges::all_of(views, whole)) return for_each_cell_as<T, true>(step, cells, queue);
    }
    for_each_cell_as<T, false>(step, cells, queue);
  });
}

}  // namespace torchext::matrix
