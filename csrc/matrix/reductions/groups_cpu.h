// The CPU schedule of for_each_group.
#pragma once

#include "matrix/reductions/reductions.h"
#include "parallel/lines_cpu.h"

namespace torchext::matrix {

template <class Real>
struct LineGroup {
  using Value = Real;
  static constexpr int64_t kShort = 32;  // shorter groups are not worth vector lanes
  int64_t index;
  int64_t size;
  const Real* a;
  const Real* b;
  Real* out;

  bool leads() const { return true; }
  static bool agrees(bool condition) { return condition; }

  template <class Term>
  Real max(const Term& term) const {
    if (size >= kShort)
      return larger(Real{0}, max_line<Real>(size, [&](int64_t e) { return term(a[e], b[e]); }));
    Real peak = 0;
    for (int64_t e = 0; e < size; ++e) peak = larger(peak, term(a[e], b[e]));
    return peak;
  }
  template <class Term>
  Real sum(const Term& term) const {
    if (size >= kShort) return sum_line<Real>(size, [&](int64_t e) { return term(a[e], b[e]); });
    Real total = 0;
    for (int64_t e = 0; e < size; ++e) total += term(a[e], b[e]);
    return total;
  }
  template <class Term>
  void write(const Term& term) const {
    for (int64_t e = 0; e < size; ++e) out[e] = term(a[e], b[e]);
  }
};

// Takes the groups of one row together, so that a conversion covers them all.
template <class Real, class Op>
void run_groups(const Op& op, int64_t begin, int64_t end) {
  Line<Real> lines[3];
  while (begin < end) {
    const Cell cell = op.cells[begin];
    const int64_t groups = smaller(op.cells.inner.value() - cell.k, end - begin);
    const int64_t count = groups * op.size;
    const auto read = [&](Line<Real>& line, const Reals& view) {
      return line.read(view, view.offset(cell.i, cell.j, cell.k * op.size), view.strides[2], count);
    };
    const Real* a = read(lines[0], op.a);
    const Real* b = Op::kOperands == 2 ? read(lines[1], op.b) : a;
    Real* out = Op::kWrites ? lines[2].room(count) : nullptr;
    for (int64_t n = 0; n < groups; ++n) {
      const int64_t first = n * op.size;
      LineGroup<Real> group{begin + n, op.size, a + first, b + first, Op::kWrites ? out + first : nullptr};
      op(group);
    }
    if constexpr (Op::kWrites) narrow(out, count, op.out, begin * op.size);
    begin += groups;
  }
}

template <class Op>
void for_each_group(const Op& op, Queue /*queue*/) {
  constexpr int64_t kGrain = 16384;
  dispatch_wide(op.a.dtype, [&]<class Real>() {
    parallel_for(op.cells.count, divide_up(kGrain, op.size + 1),
                 [&](int64_t begin, int64_t end) { run_groups<Real>(op, begin, end); });
  });
}

}  // namespace torchext::matrix
