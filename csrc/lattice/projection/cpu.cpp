#include <algorithm>
#include <utility>

#include "lattice/projection/projection.h"
#include "parallel/algorithms.h"
#include "parallel/lines_cpu.h"

namespace torchext::lattice {
namespace {

template <class Real>
const Real* hidden_row(Line<Real>& line, const Layer& layer, int32_t row) {
  return line.read(layer.hidden, layer.hidden_offset(row), layer.hidden.strides[2], layer.width());
}

template <class Real>
const Real* weight_row(Line<Real>& line, const Layer& layer, int32_t pdf) {
  return line.read(layer.weight, layer.weight.offset(pdf), layer.weight.strides[1], layer.width());
}

// A sum of scaled rows, whose error does not grow with their number.
template <class Real>
class RowSum {
 public:
  explicit RowSum(int64_t width) : recent_(width), earlier_(width) {}

  void add(Real scale, const Real* row) {
    Real* recent = recent_.data();
    for (size_t i = 0; i < recent_.size(); ++i) recent[i] += scale * row[i];
    if (++count_ % kRun == 0) settle();
  }

  // Writes it as a row of a contiguous result, and starts anew.
  void move_to(const Reals& result, int64_t row) {
    if (count_ >= kRun) {
      settle();
      for (size_t i = 0; i < recent_.size(); ++i)
        recent_[i] = static_cast<Real>(std::exchange(earlier_[i], 0));
    }
    narrow(recent_.data(), std::ssize(recent_), result, row * std::ssize(recent_));
    std::ranges::fill(recent_, 0);
    count_ = 0;
  }

 private:
  static constexpr int64_t kRun = 128;

  void settle() {
    for (size_t i = 0; i < recent_.size(); ++i) earlier_[i] += std::exchange(recent_[i], 0);
  }

  std::vector<Real> recent_;
  std::vector<double> earlier_;
  int64_t count_ = 0;
};

template <class Real>
void find_scores(const Layer& layer, const Entries& entries, Real* scores) {
  parallel_lines(entries.rows.size, layer.width(), [&](int64_t begin, int64_t end) {
    Line<Real> hidden_line;
    Line<Real> weight_line;
    const Real* hidden = nullptr;
    int32_t loaded = -1;
    for (int64_t entry = begin; entry < end; ++entry) {
      const int32_t row = entries.rows.data[entry];
      const int32_t pdf = entries.pdfs.data[entry];
      scores[entry] = static_cast<Real>(kNaN);
      if (!layer.has(row, pdf)) continue;
      if (std::exchange(loaded, row) != row) hidden = hidden_row(hidden_line, layer, row);
      const Real* weight = weight_row(weight_line, layer, pdf);
      scores[entry] = sum_line<Real>(layer.width(), [=](int64_t i) { return hidden[i] * weight[i]; }) +
                      static_cast<Real>(layer.bias.given ? layer.bias(pdf) : 0.0);
    }
  });
}

template <class Real>
void sum_by_row(const Layer& layer, const Entries& entries, const Real* grad, const Reals& result) {
  parallel_lines(layer.rows(), layer.width(), [&](int64_t begin, int64_t end) {
    Line<Real> line;
    RowSum<Real> sum(layer.width());
    for (int64_t row = begin; row < end; ++row) {
      for (int part = 0; part < Entries::kParts; ++part) {
        const Range span = entries.spans.data[(row * Entries::kParts) + part];
        for (int32_t entry = larger(span.begin, 0); entry < smaller(span.end, entries.pdfs.size); ++entry) {
          const int32_t pdf = entries.pdfs.data[entry];
          if (grad[entry] != 0 && in_range(pdf, layer.pdfs()))
            sum.add(grad[entry], weight_row(line, layer, pdf));
        }
      }
      sum.move_to(result, row);
    }
  });
}

// A few pdfs own most entries, so the threads take small batches of pdfs as they become free.
template <class Real>
void sum_by_pdf(Workspace& work, const Layer& layer, const Entries& entries, const Real* grad,
                const Layer& gradients) {
  constexpr int64_t kPdfsAtOnce = 16;
  const Grouping groups = group_by(work, indices_of(entries.pdfs), layer.pdfs());
  parallel_tasks(divide_up(layer.pdfs(), kPdfsAtOnce), [&](int64_t task) {
    Line<Real> line;
    RowSum<Real> sum(gradients.weight.given ? layer.width() : 0);
    vectorised([&] {
      for (int64_t pdf = task * kPdfsAtOnce; pdf < smaller((task + 1) * kPdfsAtOnce, layer.pdfs()); ++pdf) {
        double total = 0;
        for (Range own = groups.lists[static_cast<int32_t>(pdf)]; own.begin < own.end; ++own.begin) {
          const int32_t entry = groups.members[own.begin];
          const int32_t row = entries.rows[entry];
          if (grad[entry] == 0 || !in_range(row, layer.rows())) continue;
          total += grad[entry];
          if (gradients.weight.given) sum.add(grad[entry], hidden_row(line, layer, row));
        }
        if (gradients.weight.given) sum.move_to(gradients.weight, pdf);
        if (gradients.bias.given) gradients.bias.set(pdf, total);
      }
    });
  });
}

}  // namespace

void project(Workspace& /*work*/, const Layer& layer, const Entries& entries, void* scores) {
  dispatch_wide(layer.hidden.dtype,
                [&]<class Real>() { find_scores(layer, entries, static_cast<Real*>(scores)); });
}

void project_backward(Workspace& work, const Layer& layer, const Entries& entries, const void* grad,
                      const Layer& gradients) {
  dispatch_wide(layer.hidden.dtype, [&]<class Real>() {
    const auto* values = static_cast<const Real*>(grad);
    if (gradients.hidden.given) sum_by_row(layer, entries, values, gradients.hidden);
    if (gradients.weight.given || gradients.bias.given) sum_by_pdf(work, layer, entries, values, gradients);
  });
}

}  // namespace torchext::lattice
