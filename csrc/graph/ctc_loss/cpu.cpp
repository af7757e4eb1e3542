// A thread takes one direction of one item, or some rows of the gradient.
#include <algorithm>
#include <utility>

#include "graph/ctc_loss/ctc_loss.h"
#include "parallel/lines_cpu.h"

namespace torchext::graph::ctc {
namespace {

// Numbers in two arrays, so that loops over them vectorise.
class Numbers {
 public:
  explicit Numbers(int32_t count)
      : mantissas_(count, Number{}.mantissa), exponents_(count, Number{}.exponent) {}

  Number operator[](int64_t i) const { return {mantissas_[i], exponents_[i]}; }
  void set(int64_t i, const Number& number) {
    mantissas_[i] = number.mantissa;
    exponents_[i] = number.exponent;
  }

 private:
  std::vector<double> mantissas_;
  std::vector<int32_t> exponents_;
};

// A frame's scores of the columns' labels, less `shift`. It also asks the cache for those of a later frame.
template <class Real>
void gather(const Reals& scores, int32_t item, int32_t t, int32_t later, const std::vector<int64_t>& offsets,
            Real shift, Real* to) {
  dispatch_floating(scores.dtype, [&]<class T>() {
    if constexpr (std::is_same_v<Wide<T>, Real>) {
      const T* row = scores.at<const T>(item, t);
      const T* later_row = scores.at<const T>(item, later);
      for (const int64_t offset : offsets) {
        __builtin_prefetch(later_row + offset);
        *to++ = static_cast<Real>(row[offset]) - shift;
      }
    }
  });
}

template <class Real>
void run_sweep(const Sums& sums, int64_t task) {
  constexpr int32_t kAhead = 4;
  const Sweep<Real> sweep(sums, task);
  const int32_t last = sweep.item.labels;
  const int32_t count = last + 1;
  // Column c's label is at c + 1, after a zero.
  Numbers labels(count + 1);
  Numbers next_labels(count + 1);
  Numbers blanks(count);
  Numbers entering(count);
  std::vector<int32_t> may_skip(count);
  std::vector<int64_t> offsets(count);
  std::vector<Real> scores(count);
  for (int32_t c = 0; c < count; ++c) {
    const Column column = sweep.start(c);
    blanks.set(c, column.blank);
    may_skip[c] = column.may_skip ? 1 : 0;
    offsets[c] = sweep.label(c) * sums.scores.strides[2];
  }
  int32_t misfits = 0;
  for (int32_t step = 0; step < sweep.item.frames; ++step) {
    const int32_t t = sweep.frame(step);
    gather(sums.scores, sweep.index, t, sweep.frame(smaller(step + kAhead, sweep.item.frames - 1)), offsets,
           sums.shift<Real>(sweep.index, t), scores.data());
    const Number of_blank = sweep.emission(scores[last]);  // the last column has the blank for a label
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t c = 0; c < count; ++c) {
      Column column{blanks[c], labels[c + 1], may_skip[c] != 0};
      entering.set(c, column.advance(labels[c], of_blank, sweep.emission(scores[c])));
      blanks.set(c, column.blank);
      next_labels.set(c + 1, column.label);
      misfits |= static_cast<int32_t>(!sweep.fits(scores[c]));
    }
    std::swap(labels, next_labels);
    uint64_t* kept = sweep.kept(step, 0);
    if (kept == nullptr) continue;
    constexpr int64_t kWords = Number::kWords<Real>;
    if (sweep.backward) {
      for (int64_t c = 0; c < last; ++c) entering[c].store<Real>(kept - (c * kWords));
    } else {
      for (int64_t c = 0; c < last; ++c) labels[c + 1].store<Real>(kept + (c * kWords));
    }
  }
  sweep.finish(blanks[last] + labels[last], misfits != 0);
}

// `shares` has a zero for each class, and is left so.
template <class Real>
void write_row(const Gradient& p, int32_t index, int32_t t, Line<Real>& logits, Real* out, Share* shares) {
  const GradientRow<Real> row(p, index, t);
  const int64_t width = p.scores.sizes[2];
  if (row.is_constant() || p.normalisers == nullptr)
    std::fill_n(out, width, row.is_constant() ? row.factor : 0);
  if (row.is_constant()) return;
  const Real* x = nullptr;
  if (p.normalisers != nullptr) {
    x = logits.read(p.scores, p.scores.offset(index, t), p.scores.strides[2], width);
    for (int64_t v = 0; v < width; ++v) out[v] = row.entry(row.softmax(x[v]), 0);
  }
  Share of_labels = 0;
  for (int32_t u = 0; u < row.item.labels; ++u) {
    const Share share = row.share(u);
    shares[p.label(row.item, u)] += share;
    of_labels += share;
  }
  shares[p.blank] = row.share_of_blank(of_labels);
  for (int32_t u = 0; u <= row.item.labels; ++u) {
    const int32_t v = p.label(row.item, u);
    if (shares[v] != 0) out[v] = row.entry(x == nullptr ? 0 : row.softmax(x[v]), std::exchange(shares[v], 0));
  }
}

}  // namespace

void sweep(Workspace& /*work*/, const Sums& sums) {
  dispatch_wide(sums.scores.dtype, [&]<class Real>() {
    parallel_tasks(int64_t{sums.items.size} * sums.directions(),
                   [&](int64_t task) { vectorised([&] { run_sweep<Real>(sums, task); }); });
  });
}

void write_gradient(const Gradient& p, Queue /*queue*/) {
  const int64_t width = p.scores.sizes[2];
  dispatch_wide(p.scores.dtype, [&]<class Real>() {
    parallel_lines(int64_t{p.items.size} * p.frames(), width + p.usual_labels,
                   [&](int64_t begin, int64_t end) {
                     Line<Real> logits;
                     std::vector<Real> wide(p.out.dtype == dtype_of<Real>() ? 0 : width);
                     std::vector<Share> shares(width);
                     for (int64_t row = begin; row < end; ++row) {
                       const auto index = static_cast<int32_t>(row / p.frames());
                       const auto t = static_cast<int32_t>(row % p.frames());
                       write_row(p, index, t, logits, wide.empty() ? p.out.at<Real>(index, t) : wide.data(),
                                 shares.data());
                       if (!wide.empty()) narrow(wide.data(), width, p.out, p.out.offset(index, t));
                     }
                   });
  });
}

}  // namespace torchext::graph::ctc
