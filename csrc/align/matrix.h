// Steps that prepare a substitution matrix and its sequences.
#pragma once

#include "align/pairs.h"
#include "parallel/steps.h"

namespace torchext::align {

// Carries host values to the device inside a kernel's arguments, so that nothing waits and a CUDA graph
// keeps its own copy.
struct Upload {
  static constexpr int kWords = 960;
  int32_t* target = nullptr;
  int32_t words[kWords] = {};

  TORCHEXT_HD void operator()(int64_t index) const { target[index] = words[index]; }
};

// Turns symbols into matrix indices, kRun at a time, and marks the items that have one outside the matrix.
template <class Code>
struct Encode {
  static constexpr int kRun = 8;
  struct alignas(kRun) Run {
    Code codes[kRun];
  };

  Side side;
  Array<const int32_t> letters;  // each character's index, or -1; without it, symbols are indices
  int64_t size = 0;
  int64_t runs = 0;  // in each item
  Run* output = nullptr;
  uint8_t* rejected = nullptr;
  FaultLog faults;

  TORCHEXT_HD void operator()(int64_t index) const {
    const int64_t item = index / runs;
    const auto first = static_cast<int32_t>(index - (item * runs)) * kRun;
    const int32_t count = smaller(side.length(item, faults) - first, kRun);
    if (count <= 0) return;
    const Sequence sequence = side.sequence(item).from(first);
    const bool good = sequence.dtype == DType::kUInt8 && count == kRun
                          ? encode(index, [&](int k) { return sequence.get<uint8_t>(k); })
                          : encode(index, [&](int k) { return sequence[smaller(k, count - 1)]; });
    if (good) return;
    int k = 0;
    while (in_range(code(sequence[k]), size)) ++k;
    faults.report(kBadSymbol + side.id, item, first + k, sequence[k]);
#ifdef __CUDA_ARCH__
    rejected[item] = 1;
#else
    __atomic_store_n(rejected + item, 1, __ATOMIC_RELAXED);
#endif
  }

  TORCHEXT_HD int64_t code(int64_t symbol) const {
    if (letters.data == nullptr) return symbol;
    return in_range(symbol, letters.size) ? letters.data[symbol] : -1;
  }

  template <class Read>
  TORCHEXT_HD bool encode(int64_t index, const Read& read) const {
    Run run{};
    bool good = true;
    for (int k = 0; k < kRun; ++k) {
      const int64_t found = code(read(k));
      good &= in_range(found, size);
      run.codes[k] = static_cast<Code>(found);
    }
    output[index] = run;
    return good;
  }
};

}  // namespace torchext::align
