#include <algorithm>

#include "matrix/losses/steps.h"
#include "parallel/lines_cpu.h"

namespace torchext::matrix {

void cross_entropy(const CrossEntropy& op, Queue /*queue*/) {
  const int64_t width = op.width();
  dispatch_wide(op.logits.dtype, [&]<class Real>() {
    parallel_lines(op.rows.count, width, [&](int64_t begin, int64_t end) {
      Line<Real> line;
      for (int64_t row = begin; row < end; ++row) {
        const Cell cell = op.rows[row];
        const int64_t target = op.targets(cell.i, cell.j);
        if (!in_range(target, width)) {
          op.skip<Real>(row, target);
          continue;
        }
        const Real* x = line.read(op.logits, op.logits.offset(cell.i, cell.j), op.logits.strides[2], width);
        const Real peak = max_line<Real>(width, [&](int64_t e) { return x[e]; });
        const Real shift = shift_for(peak);
        const Real sum = sum_line<Real>(width, [&](int64_t e) { return exponential(x[e] - shift); });
        const Real* best = std::isnan(sum) ? std::find_if(x, x + width, [](Real v) { return std::isnan(v); })
                                           : std::find(x, x + width, peak);
        op.finish<Real>(row, {peak, sum}, best - x, x[target]);
      }
    });
  });
}

}  // namespace torchext::matrix
