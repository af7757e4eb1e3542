// Scratch memory for schedules, and the last step of a sum that several blocks or threads began.
#pragma once

#include <functional>

#include "core/views.h"

namespace torchext {

// For a schedule that alone knows how much memory it needs. The memory lasts until the operator returns.
struct Workspace {
  Queue queue;
  std::function<void*(int64_t)> allocate_bytes;

  template <class T>
  T* allocate(int64_t count) const {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }
};

// out[i] = sum over part < parts of partials[part * count + i], in float64 and in a fixed order. `out` is
// contiguous and has `count` elements. Real is float or double.
template <class Real>
void add_partial_sums(const Real* partials, int64_t parts, int64_t count, const Reals& out, Queue queue);

TORCHEXT_HD Reals flattened(Reals view) {
  view.strides[0] = 1;
  return view;
}

}  // namespace torchext
