// A crew of one.
#pragma once

#include <utility>

#include "decode/search/worker.h"

namespace torchext::decode {

struct Thread {
  static constexpr int32_t kSize = 1;

  static int32_t member() { return 0; }

  static void sync() {}
  static bool any(bool value) { return value; }
  static double largest(double value) { return value; }
  static Scanned scan(int32_t count) { return {0, count}; }

  static int32_t add(int32_t* word, int32_t count) {
    return std::exchange(*word, static_cast<int32_t>(static_cast<uint32_t>(*word) + count));
  }
  static int32_t swap_if(int32_t* word, int32_t expected, int32_t value) {
    return *word == expected ? std::exchange(*word, value) : *word;
  }
  static double lower(double* word, double value) { return std::exchange(*word, smaller(*word, value)); }
  static double peek(const double* word) { return *word; }
};

}  // namespace torchext::decode
