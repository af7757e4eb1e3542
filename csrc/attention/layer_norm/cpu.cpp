#include "attention/layer_norm/layer_norm.h"
#include "parallel/rows_cpu.h"

namespace torchext::attention {

void layer_norm(const LayerNorm& op, Queue queue) { for_each_row(op, queue); }

// The rows are cut into parts by their shape alone, so the sums do not depend on the number of threads.
void layer_norm_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work) {
  if (!parameters.given) return for_each_row(op, work.queue());
  constexpr int64_t kMostParts = 64;
  constexpr int64_t kLeastRows = 32;
  const int64_t rows = row_count(op.out);
  const int64_t width = row_width(op.out);
  if (width == 0) return;
  const int64_t part_rows = larger(divide_up(rows, kMostParts), kLeastRows);
  const int64_t parts = divide_up(rows, part_rows);
  auto* partials = work.allocate<double>(parts * 2 * width);
  dispatch_wide(op.out.dtype, [&]<class Real>() {
    parallel_lines(parts, part_rows * width, [&](int64_t begin, int64_t end) {
      CpuRow<Real> row(op.out);
      std::fill(partials + (begin * 2 * width), partials + (end * 2 * width), 0.0);
      for (int64_t index = begin * part_rows; index < smaller(end * part_rows, rows); ++index) {
        double* sums = partials + (index / part_rows * 2 * width);
        row.start(RowId::of(index, op.out), {width});
        op(row, [=](Moments<Real> m, const Real* x, const Real* grad) {
          for (int64_t i = 0; i < width; ++i) sums[i] += grad[i] * m.normalise(x[i]);
          for (int64_t i = 0; i < width; ++i) sums[width + i] += grad[i];
        });
      }
    });
  });
  add_partial_sums(partials, parts, 2 * width, parameters, work.queue());
}

}  // namespace torchext::attention
