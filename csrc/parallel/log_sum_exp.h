// The log-sum-exp of each row of a tensor, from one read and with no row written. For a pass.
//
//   log_sum_exp_rows(
//       logits, TORCHEXT_LAMBDA(int64_t row) { return logits.offset(row / frames, row % frames); },
//       TORCHEXT_LAMBDA(int64_t row, auto softmax) { normalisers[row] = log_sum_exp(softmax); }, rows,
//       queue);
#pragma once

#include "core/errors.h"
#include "math/exponentials.h"
#include "math/online_softmax.h"
#include "parallel/pass.h"

#ifdef __CUDACC__
#include "parallel/log_sum_exp.cuh"
#else
#include "parallel/log_sum_exp_cpu.h"
#endif

namespace torchext {

// A row has scores.sizes[2] elements, scores.strides[2] apart, from element offset(row) of scores.data on. It
// is not read, and counts as empty, if that is negative. One thread then calls finish(row, softmax) with the
// row's OnlineSoftmax in the accumulation type, which does not depend on where the row lies in memory.
// With kArgmax, a third argument is the column of the first NaN, or else of the first largest element.
template <bool kArgmax = false, class Offset, class Finish>
void log_sum_exp_rows(const Reals& scores, const Offset& offset, const Finish& finish, int64_t count,
                      Queue queue) {
  require(scores.sizes[2] <= int64_t{1} << 30, "expected at most 2^30 scores in a row, got ",
          scores.sizes[2]);
  read_rows<kArgmax>(scores, offset, finish, count, queue);
}

template <class Real>
TORCHEXT_HD Real log_sum_exp(const OnlineSoftmax<Real>& softmax) {
  return shift_for(softmax.peak) + std::log(softmax.sum);
}

}  // namespace torchext
