// A thread takes one direction of one item, or some rows of the gradient.
#include <algorithm>
#include <utility>

#include "graph/ctc_loss/ctc_loss.h"
#include "parallel/lines_cpu.h"

namespace torchext::graph::ctc {
namespace {

template <class Real>
void run_sweep(const Sums& sums, int64_t task) {
  Sweep<Real> sweep(sums, task);
  const int32_t last = sweep.item.labels;
  std::vector<typename Sweep<Real>::Column> columns;
  for (int32_t column = 0; column <= last; ++column) columns.push_back(sweep.start(column));
  for (int32_t step = 0; step < sweep.item.frames; ++step) {
    const int32_t t = sweep.frame(step);
    const Real shift = sums.shift<Real>(sweep.index, t);
    const auto emission = [&](int32_t label) {
      return sweep.emission(static_cast<Real>(sums.scores(sweep.index, t, label)) - shift);
    };
    const Number of_blank = emission(sums.blank);
    Number left;
    for (int32_t column = 0; column <= last; ++column) {
      const Number before = columns[column].label;
      sweep.advance(columns[column], left, of_blank, emission(sweep.label(column)));
      left = before;
    }
  }
  sweep.finish(columns[last].blank + (last > 0 ? columns[last - 1].label : Number{}));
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
