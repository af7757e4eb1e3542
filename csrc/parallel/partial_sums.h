// The last step of a sum that several blocks or threads began.
#pragma once

#include "core/workspace.h"

namespace torchext {

// out[i] = sum over part < parts of partials[part * count + i], in float64 and in a fixed order. `out` is
// contiguous and has `count` elements. Real is float or double.
template <class Real>
void add_partial_sums(const Real* partials, int64_t parts, int64_t count, const Reals& out, Queue queue);

TORCHEXT_HD Reals flattened(Reals view) {
  view.strides[0] = 1;
  return view;
}

}  // namespace torchext
