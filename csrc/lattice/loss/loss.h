// What turns the sweeps' totals into each item's loss, and the last step of the edge scores' gradient.
#pragma once

#include "lattice/scatter/rows.h"
#include "math/loss_reduction.h"

namespace torchext::lattice {

// The order of torchext.lattice._loss.Criterion.
enum class Criterion : int8_t { kLogPartition, kMmi, kExpectedErrors };

// Rows of the statistics tensor, in the order of torchext.lattice.LossStats.
enum Statistic : int8_t { kStatFrames, kStatCorrect, kStatDropped, kStatNoPath, kStatGap, kStatCount };

// Sets each frame's peak and log_sum.
struct NormalizeParams {
  Lists item_frames;
  Reals scores;
  Array<FrameNote> notes;

  // The frame's scores, or null if the tables are damaged.
  template <class T>
  TORCHEXT_HD const T* row(int32_t frame) const {
    const int32_t item = item_frames.find(frame);
    const int32_t t = frame - item_frames[item].begin;
    return in_range(t, scores.sizes[1]) ? scores.at<const T>(item, t) : nullptr;
  }

  template <class Real>
  TORCHEXT_HD void finish(int32_t frame, const OnlineSoftmax<Real>& softmax) const {
    // As in PyTorch, a row that is all -inf or holds +inf has no softmax.
    const double sum = std::isinf(softmax.peak) ? kNaN : softmax.sum;
    notes.set(frame, FrameNote{softmax.peak, std::log(sum), 0});
  }
};

void normalize_frames(const NormalizeParams& params, Queue queue);

// A sum_groups step: adds up what the reference contributes in each frame, then settles the item.
struct SettleItems {
  Items items;
  Array<const Weight> nodes;
  bool has_numerators = false;
  Items numerator_items;
  Array<const Weight> numerator_nodes;
  Criterion criterion = Criterion::kLogPartition;
  Scoring scoring;
  Targets targets;
  double ce_weight = 0;
  bool drop_frames = false;
  double drop_threshold = 0;
  CellValues posteriors;  // read only to drop frames
  Array<FrameNote> notes;
  Array<double> losses;
  Array<double> weights;
  Array<double> stats;

  struct Sums {
    double numerator = 0;
    double cross_entropy = 0;
    double dropped = 0;

    TORCHEXT_HD friend Sums operator+(const Sums& a, const Sums& b) {
      return {a.numerator + b.numerator, a.cross_entropy + b.cross_entropy, a.dropped + b.dropped};
    }
  };

  TORCHEXT_HD int32_t size(int32_t item) const { return targets.pdfs.given ? items.frames[item].size() : 0; }

  TORCHEXT_HD Sums term(int32_t item, int32_t t) const {
    const int64_t pdf = targets.pdf(item, t);
    const int32_t frame = items.frames[item].begin + t;
    FrameNote note = ce_weight != 0 ? notes[frame] : FrameNote{};
    Sums sums{.numerator = kNaN};
    if (pdf >= 0 && t < scoring.scores.sizes[1]) {
      sums.numerator = criterion == Criterion::kMmi ? scoring.acoustic(item, t, pdf) : 0.0;
      if (ce_weight != 0) sums.cross_entropy = note.log_sum - (scoring.scores(item, t, pdf) - note.peak);
      if (drop_frames && posteriors.find(posteriors.frame_cells[frame], pdf) < drop_threshold) {
        note.dropped = sums.dropped = 1;
      }
    }
    notes.set(frame, note);
    return sums;
  }

  TORCHEXT_HD void finish(int32_t item, const Sums& sums) const {
    const Weight total = Sweep(items, 2 * item).total(nodes);
    const int32_t frames = items.frames[item].size();
    const double numerator = has_numerators ? numerator_total(item) : sums.numerator;
    // A reference that cross-entropy finds impossible leaves no path either.
    const Outcome outcome(total.score, numerator - sums.cross_entropy);
    const bool no_path = outcome.no_path;
    const double loss = criterion == Criterion::kMmi ? total.score - numerator : frames - total.cost;
    losses.set(item, criterion == Criterion::kLogPartition
                         ? total.score
                         : outcome.loss(loss + (ce_weight * sums.cross_entropy)));
    weights.set(item, outcome.weight());

    const auto record = [&](Statistic row, double value) { stats.set((row * items.count()) + item, value); };
    const double backward = Sweep(items, (2 * item) + 1).total(nodes).score;
    record(kStatFrames, frames);
    record(kStatCorrect, no_path ? 0.0 : outcome.weight() * total.cost);
    record(kStatDropped, no_path ? 0.0 : sums.dropped);
    record(kStatNoPath, no_path ? 1 : 0);
    record(kStatGap, no_path ? 0.0 : std::fabs(total.score - backward));
  }

 private:
  TORCHEXT_HD double numerator_total(int32_t item) const {
    const int32_t frames = numerator_items.frames[item].size();
    const double total = Sweep(numerator_items, 2 * item).total(numerator_nodes).score;
    const bool either_empty = items.nodes[item].size() == 0 || numerator_items.nodes[item].size() == 0;
    if (either_empty || frames == items.frames[item].size()) return total;
    targets.faults.report(kUnequalLengths, item, items.frames[item].size(), frames);
    return kNaN;
  }
};

struct ScaleEdges {
  Lists item_edges;
  ItemFactors factors;
  double scale = 1;
  Array<const double> values;
  Reals result;

  TORCHEXT_HD void operator()(int64_t index) const {
    const auto edge = static_cast<int32_t>(index);
    const double factor = factors(item_edges.find(edge));
    result.set(edge, factor == 0 || values[edge] == 0 ? 0.0 : factor * scale * values[edge]);
  }
};

}  // namespace torchext::lattice
