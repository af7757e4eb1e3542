// The sum of many pairs of numbers in a fixed order, in two rounds of sum_groups.
#pragma once

#include "math/semiring.h"
#include "matrix/cells.h"

namespace torchext::matrix {

constexpr int64_t kChunk = 512;  // one term for each thread of a block

// The first round, over terms(n) for n < count.
template <class Terms>
struct SumChunks {
  Terms terms;
  int64_t count = 0;
  Array<double> scores;
  Array<double> costs;

  TORCHEXT_STEP int32_t size(int32_t chunk) const {
    return static_cast<int32_t>(smaller(count - (chunk * kChunk), int64_t{kChunk}));
  }
  TORCHEXT_HD Weight term(int32_t chunk, int32_t i) const { return terms((chunk * kChunk) + i); }
  TORCHEXT_STEP void finish(int32_t chunk, const Weight& sum) const {
    scores.set(chunk, sum.score);
    costs.set(chunk, sum.cost);
  }
};

// The second round. With `mean`, the first result is divided by the second, unless that is 0.
struct SumTotals {
  Array<const double> scores;
  Array<const double> costs;
  Reals first;
  Reals second;
  bool mean = false;

  TORCHEXT_STEP int32_t size(int32_t /*group*/) const { return scores.size; }
  TORCHEXT_HD Weight term(int32_t /*group*/, int32_t chunk) const { return {scores[chunk], costs[chunk]}; }
  TORCHEXT_STEP void finish(int32_t /*group*/, const Weight& sum) const {
    first.set(0, mean && sum.cost != 0 ? sum.score / sum.cost : sum.score);
    second.set(0, sum.cost);
  }
};

}  // namespace torchext::matrix
