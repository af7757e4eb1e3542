// Numbers that Python needs too. It reads them with torchext._ops.library.constants, and repeats none.
#pragma once

#include <cstdint>

// At most once for each name, outside any namespace.
#define TORCHEXT_CONSTANT(name, value) \
  extern "C" __attribute__((visibility("default"))) const int64_t torchext_constant_##name = (value)
