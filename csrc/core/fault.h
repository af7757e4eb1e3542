// How a kernel reports a bad index or length. It also makes the item's result NaN, because on the GPU
// nobody reads the report unless TORCHEXT_CHECK=1.
#pragma once

#include "core/atomics.h"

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
    if (first == nullptr || atomic_cas(&first->kind, 0, kind) != 0) return;
    first->item = item;
    first->position = position;
    first->value = value;
  }
};

}  // namespace torchext
