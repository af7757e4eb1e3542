// The CPU schedule of log_sum_exp.h.
#pragma once

#include <algorithm>

#include "math/online_softmax.h"
#include "parallel/lines_cpu.h"
#include "parallel/pass.h"

namespace torchext {

template <class Real>
OnlineSoftmax<Real> line_softmax(const Real* x, int64_t count) {
  const Real peak = max_line<Real>(count, [=](int64_t i) { return x[i]; });
  const Real shift = shift_for(peak);
  return {peak, sum_line<Real>(count, [=](int64_t i) { return exponential(x[i] - shift); })};
}

template <bool kArgmax, class Offset, class Finish>
void read_rows(const Reals& scores, const Offset& offset, const Finish& finish, int64_t count,
               Queue /*queue*/) {
  refuse_bindings<Finish>();
  dispatch_wide(scores.dtype, [&]<class Real>() {
    parallel_lines(count, scores.sizes[2], [&](int64_t begin, int64_t end) {
      Line<Real> line;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t start = offset(row);
        const int64_t width = start < 0 ? 0 : scores.sizes[2];
        const Real* x = line.read(scores, larger<int64_t>(start, 0), scores.strides[2], width);
        const OnlineSoftmax<Real> softmax = line_softmax(x, width);
        if constexpr (kArgmax) {
          const Real* best = std::isnan(softmax.sum)
                                 ? std::find_if(x, x + width, [](Real value) { return std::isnan(value); })
                                 : std::find(x, x + width, softmax.peak);
          finish(row, softmax, best - x);
        } else {
          finish(row, softmax);
        }
      }
    });
  });
}

}  // namespace torchext
