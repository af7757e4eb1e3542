// The CPU schedule of rows.h. A thread owns whole rows. It gathers the valid columns of each operand into
// a dense line, so that the loops over them have no conditions.
#pragma once

#include <algorithm>
#include <array>

#include "parallel/extent.h"
#include "parallel/lines_cpu.h"

namespace torchext {

template <class Real>
class CpuRow {
 public:
  using Value = Real;

  explicit CpuRow(const Reals& out) : out_(out) {}

  void start(const RowId& id, const Extent& extent) {
    id_ = id;
    extent_ = extent;
    used_ = 0;
    count_ = extent.length;
    if (extent.mask == nullptr) return;
    valid_.resize(extent.length);
    int64_t count = 0;
    for (int64_t column = 0; column < extent.length; ++column) {
      valid_[count] = column;
      count += static_cast<int64_t>(extent.mask[column * extent.mask_stride] != 0);
    }
    count_ = count;
  }

  int64_t index() const { return id_.index; }
  static bool leads() { return true; }

  const Real* keep(const Reals& view) { return gather(view, id_.offset(view), view.strides[2]); }
  const Real* read(const Reals& view) { return keep(view); }
  // Every row names its operands in the same order, so whole rows share one conversion.
  const Real* columns(const Reals& view, Real fallback) {
    const Real*& whole = whole_columns_.at(used_);
    const bool is_whole = extent_.mask == nullptr && count_ == row_width(out_);
    if (is_whole && whole != nullptr) {
      ++used_;
      return whole;
    }
    const Real* line = view.given ? gather(view, 0, view.strides[0]) : filled(fallback);
    whole = is_whole ? line : nullptr;
    return line;
  }
  template <class... Lines>
  static void pad(Real /*neutral*/, Lines... /*lines*/) {}
  Real first(const Reals& view) const { return static_cast<Real>(view(id_.outer, id_.inner)); }

  template <class F, class... Lines>
  Real max(const F& f, Lines... lines) const {
    return max_line<Real>(count_, [=](int64_t i) { return f(lines[i]...); });
  }
  template <class F, class... Lines>
  Real sum(const F& f, Lines... lines) const {
    return sum_line<Real>(count_, [=](int64_t i) { return f(lines[i]...); });
  }
  template <class F, class G, class... Lines>
  TwoSums<Real> sums(const F& f, const G& g, Lines... lines) const {
    return {sum(f, lines...), sum(g, lines...)};
  }

  template <class F, class... Lines>
  void write(Real fill, F f, Lines... lines) {
    const int64_t width = row_width(out_);
    const int64_t count = count_;
    const bool direct = out_.dtype == dtype_of<Real>();
    Real* result = direct ? out_.at<Real>(id_.outer, id_.inner) : result_.room(width);
    Real* dense = extent_.mask == nullptr ? result : dense_.room(count);
    for (int64_t i = 0; i < count; ++i) dense[i] = f(lines[i]...);
    std::fill(result + (extent_.mask == nullptr ? count : 0), result + width, extent_.filler(fill));
    if (extent_.mask != nullptr) {
      for (int64_t i = 0; i < count; ++i) result[valid_[i]] = dense[i];
    }
    if (!direct) narrow(result, width, out_, id_.offset(out_));
  }

 private:
  static constexpr int kMostOperands = 4;

  const Real* filled(Real value) {
    Real* line = operands_.at(used_++).room(count_);
    std::fill_n(line, count_, value);
    return line;
  }

  const Real* gather(const Reals& view, int64_t offset, int64_t stride) {
    Line<Real>& line = operands_.at(used_++);
    const Real* all = line.read(view, offset, stride, extent_.length);
    if (extent_.mask == nullptr) return all;
    Real* dense = line.room(extent_.length);  // perhaps `all` itself: elements only move left
    for (int64_t i = 0; i < count_; ++i) dense[i] = all[valid_[i]];
    return dense;
  }

  Reals out_;
  RowId id_;
  Extent extent_;
  int64_t count_ = 0;
  int used_ = 0;
  std::vector<int64_t> valid_;
  std::array<Line<Real>, kMostOperands> operands_;
  std::array<const Real*, kMostOperands> whole_columns_{};
  Line<Real> dense_;
  Line<Real> result_;
};

template <class Op>
void for_each_row(const Op& op, Queue /*queue*/) {
  if (row_width(op.out) == 0) return;
  dispatch_wide(op.out.dtype, [&]<class Real>() {
    parallel_lines(row_count(op.out), row_width(op.out), [&](int64_t begin, int64_t end) {
      CpuRow<Real> row(op.out);
      for (int64_t index = begin; index < end; ++index) {
        const RowId id = RowId::of(index, op.out);
        row.start(id, op.extent(id.outer));
        op(row);
      }
    });
  });
}

}  // namespace torchext
