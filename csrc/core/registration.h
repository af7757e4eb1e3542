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

// Each operator has two names for one kernel. Python gives the first its autograd, and calls the second
// when that is settled.
inline constexpr const char* kOverloads[] = {"", ".plain"};

template <class Library>
void define(Library& library, const Operator& entry) {
  for (const char* overload : kOverloads) {
    std::string schema = entry.schema;
    library.def(schema.insert(schema.find('('), overload).c_str());
  }
}

// Runs a kernel, and keeps the type and fields of an error for Python, since PyTorch passes on only its text.
void run_noting_errors(const Operator& entry, StableIValue* stack, uint64_t arguments, uint64_t results);

template <const auto& kTable, size_t kIndex>
void noting_errors(StableIValue* stack, uint64_t arguments, uint64_t results) {
  run_noting_errors(kTable[kIndex], stack, arguments, results);
}

template <const auto& kTable, size_t kIndex = 0, class Library>
void implement(Library& library) {
  if constexpr (kIndex < std::size(kTable)) {
    const std::string schema = kTable[kIndex].schema;
    for (const char* overload : kOverloads) {
      library.impl((schema.substr(0, schema.find('(')) + overload).c_str(), noting_errors<kTable, kIndex>);
    }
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
    for (const auto& entry : kOperators) torchext::define(library, entry);       \
  }                                                                              \
  STABLE_TORCH_LIBRARY_IMPL(torchext, CPU, library) {                            \
    if (!torchext::backend::is_cuda()) torchext::implement<kOperators>(library); \
  }                                                                              \
  STABLE_TORCH_LIBRARY_IMPL(torchext, CUDA, library) {                           \
    if (torchext::backend::is_cuda()) torchext::implement<kOperators>(library);  \
  }
