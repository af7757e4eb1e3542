// The rows of a tensor, and which of their columns are valid.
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

}  // namespace torchext
