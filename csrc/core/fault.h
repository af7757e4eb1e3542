// How a kernel reports a bad index or length. It also makes the item's result NaN, because on the GPU
// nobody reads the report unless TORCHEXT_CHECK=1.
#pragma once

#include "core/portable.h"

namespace torchext {

struct Fault {
  int32_t kind = 0;  // the operator's own code; 0 means none
  int64_t item = 0;
  int64_t position = 0;
  int64_t value = 0;
};

struct FaultLog {
  Fault* first = nullptr;

  TORCHEXT_HD void report(int32_t kind, int64_t item, int64_t position, int64_t value) const {
    if (first == nullptr) return;
#ifdef __CUDA_ARCH__
    if (atomicCAS(&first->kind, 0, kind) != 0) return;
#else
    int32_t none = 0;
    if (!__atomic_compare_exchange_n(&first->kind, &none, kind, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
      return;
    }
#endif
    first->item = item;
    first->position = position;
    first->value = value;
  }
};

}  // namespace torchext
