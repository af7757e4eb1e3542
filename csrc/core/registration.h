// Makes a file's functions operators of torch.ops.torchext.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#include "core/backend.h"
#include "core/errors.h"

namespace torchext {

struct Operator {
  const char* schema;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

// Newer PyTorch versions turn every C++ exception into RuntimeError, so the text of an error about bad input
// gets a mark by which torchext._ops.library.checked knows to raise ValueError.
template <const auto& kTable, size_t kIndex>
void marking_errors(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    kTable[kIndex].kernel(stack, arguments, results);
  } catch (const std::invalid_argument& error) {
    fail("invalid argument: ", error.what());
  }
}

template <const auto& kTable, size_t kIndex = 0, class Library>
void implement(Library& library) {
  if constexpr (kIndex < std::size(kTable)) {
    const std::string schema = kTable[kIndex].schema;
    library.impl(schema.substr(0, schema.find('(')).c_str(), marking_errors<kTable, kIndex>);
    implement<kTable, kIndex + 1>(library);
  }
}

}  // namespace torchext

// Registers a file's operators, each written {"schema", TORCH_BOX(function)}. The CPU library defines the
// schemas, and each library gives the kernels for its own device. Use it once, outside any namespace.
#define TORCHEXT_OPERATORS(...)                                                  \
  static const torchext::Operator kOperators[] = {__VA_ARGS__};                  \
  STABLE_TORCH_LIBRARY_FRAGMENT(torchext, library) {                             \
    if (torchext::backend::is_cuda()) return;                                    \
    for (const auto& entry : kOperators) library.def(entry.schema);              \
  }                                                                              \
  STABLE_TORCH_LIBRARY_IMPL(torchext, CPU, library) {                            \
    if (!torchext::backend::is_cuda()) torchext::implement<kOperators>(library); \
  }                                                                              \
  STABLE_TORCH_LIBRARY_IMPL(torchext, CUDA, library) {                           \
    if (torchext::backend::is_cuda()) torchext::implement<kOperators>(library);  \
  }
