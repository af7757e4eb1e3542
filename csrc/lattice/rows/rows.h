// Writes a dense [B, T, V] tensor from cell values, in one pass. Row (b, t) is
//
//   factor[b] * (scale * (cells - numerator cells - target_weight * onehot) + ce_weight * (softmax - onehot))
//
// which covers posteriors and every loss's gradient. It is 0 in the padding and in dropped frames.
#pragma once

#include "lattice/cell_values.h"
#include "lattice/reference.h"
#include "math/loss_reduction.h"
#include "structures/lattice/layout.h"

namespace torchext::lattice {

// What a loss keeps of each frame for its gradient.
struct FrameNote {
  double peak = 0;  // log_softmax = (scores - peak) - log_sum
  double log_sum = 0;
  double dropped = 0;
};

struct RowsParams {
  Strided result;  // contiguous
  CellValues cells;
  CellValues numerator;
  ItemFactors factors;
  double scale = 1;
  Targets targets;
  double target_weight = 0;
  Array<const FrameNote> notes;
  Reals scores;  // of the result's shape and dtype; read only for cross-entropy
  double ce_weight = 0;
};

// Where a row's columns [begin, end) go.
template <class T>
struct Window {
  T* first;
  int64_t begin;
  int64_t end;
};

// A row is written in three layers, each over the one before: the background, then the target or the
// numerator's cells, then the cells. Each write is an entry's whole value so far, so it is rounded once.
template <class T>
class Row {
 public:
  using Real = Wide<T>;

  TORCHEXT_HD Row(const RowsParams& p, int32_t item, int64_t t)
      : p_(&p), scores_(p.scores.at<const T>(item, t)) {
    const int32_t frame = p.cells.frame(item, t);
    if (frame < 0) return;
    const double factor = p.factors(item);
    const FrameNote note = p.notes[frame];
    const Range cells = p.cells.cells(frame);
    const int64_t target = p.targets.pdfs.given ? p.targets.pdf(item, static_cast<int32_t>(t)) : -1;
    if (factor == 0 || note.dropped != 0) return;
    scale_ = factor * p.scale;
    ce_scale_ = p.ce_weight == 0 ? 0.0 : factor * p.ce_weight;
    peak_ = static_cast<Real>(note.peak);
    log_sum_ = static_cast<Real>(note.log_sum);
    cells_ = cells;
    target_ = target;
    numerator_cells_ = p.numerator.cells(p.numerator.frame(item, t));
  }

  TORCHEXT_HD const Range& cells() const { return cells_; }
  // Otherwise the background is 0.
  TORCHEXT_HD bool has_softmax() const { return ce_scale_ != 0; }
  TORCHEXT_HD const T* scores() const { return scores_; }
  TORCHEXT_HD T score(int64_t pdf) const { return scores_[pdf * p_->scores.strides[2]]; }
  TORCHEXT_HD Real ce_scale() const { return static_cast<Real>(ce_scale_); }
  TORCHEXT_HD Real log_softmax(Real score) const { return (score - peak_) - log_sum_; }
  TORCHEXT_HD T background(T score) const { return static_cast<T>(ce_scale() * softmax(score)); }

  // The two sparse layers. Thread `first` of `stride` writes its share.
  TORCHEXT_HD void write_reference(const Window<T>& row, int32_t first, int32_t stride) const {
    if (first == 0) write(row, target_, 0);
    for (int64_t cell = int64_t{numerator_cells_.begin} + first; cell < numerator_cells_.end;
         cell += stride) {
      write(row, p_->numerator.pdfs.data[cell], -p_->numerator.values[static_cast<int32_t>(cell)]);
    }
  }
  TORCHEXT_HD void write_cells(const Window<T>& row, int32_t first, int32_t stride) const {
    for (int64_t cell = int64_t{cells_.begin} + first; cell < cells_.end; cell += stride) {
      const int32_t pdf = p_->cells.pdfs.data[cell];
      write(row, pdf,
            p_->cells.values[static_cast<int32_t>(cell)] - p_->numerator.find(numerator_cells_, pdf));
    }
  }

 private:
  TORCHEXT_HD Real softmax(T score) const { return std::exp(log_softmax(static_cast<Real>(score))); }

  TORCHEXT_HD void write(const Window<T>& row, int64_t pdf, double value) const {
    if (pdf < row.begin || pdf >= row.end) return;
    const double onehot = pdf == target_ ? 1 : 0;
    double entry = scale_ * (value - (p_->target_weight * onehot));
    if (has_softmax()) entry += ce_scale_ * (softmax(score(pdf)) - onehot);
    row.first[pdf - row.begin] = static_cast<T>(static_cast<Real>(entry));
  }

  const RowsParams* p_;
  const T* scores_;
  double scale_ = 0;
  double ce_scale_ = 0;
  Real peak_ = 0;
  Real log_sum_ = 0;
  Range cells_;
  Range numerator_cells_;
  int64_t target_ = -1;
};

void write_rows(const RowsParams& params, Queue queue);

// The same without cross-entropy, for a result that is kept by cell, as a projection's scores are.
void write_entries(const RowsParams& params, const Batch& batch, const Batch& numerators, Queue queue);

}  // namespace torchext::lattice
