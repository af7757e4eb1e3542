#include "lattice/loss/loss.h"
#include "parallel/log_sum_exp.h"

namespace torchext::lattice {
namespace {

// Sets each frame's peak and log_sum.
void normalize_frames(Workspace& work, const Lists& item_frames, const Reals& scores,
                      Array<FrameNote> notes) {
  log_sum_exp_rows(
      scores,
      TORCHEXT_LAMBDA(int64_t frame) {
        const int32_t item = item_frames.find(static_cast<int32_t>(frame));
        const int64_t t = frame - item_frames[item].begin;
        return in_range(t, scores.sizes[1]) ? scores.offset(item, t) : int64_t{-1};
      },
      TORCHEXT_LAMBDA(int64_t frame, auto softmax) {
        // As in PyTorch, a row that is all -inf or holds +inf has no softmax.
        const double sum = std::isinf(softmax.peak) ? kNaN : softmax.sum;
        notes.set(static_cast<int32_t>(frame), FrameNote{softmax.peak, std::log(sum), 0});
      },
      notes.size, work.queue());
}

// What the reference contributes in some frames.
struct Sums {
  double numerator = 0;
  double cross_entropy = 0;
  double dropped = 0;

  TORCHEXT_HD friend Sums operator+(const Sums& a, const Sums& b) {
    return {a.numerator + b.numerator, a.cross_entropy + b.cross_entropy, a.dropped + b.dropped};
  }
};

// A sum_groups step, over each item's frames.
struct SettleItems : LossParams {
  Array<double> losses;

  TORCHEXT_HD int32_t size(int32_t item) const {
    return targets.pdfs.given ? batch.rows(kFrames)[item].size() : 0;
  }

  TORCHEXT_HD Sums term(int32_t item, int32_t t) const {
    const Range frames = batch.rows(kFrames)[item];
    const int64_t pdf = targets.pdf(item, t, frames.size());
    const int32_t frame = frames.begin + t;
    FrameNote note = ce_weight != 0 ? notes[frame] : FrameNote{};
    Sums sums{.numerator = pdf == Targets::kAbsent ? -kInfinity : kNaN};
    if (pdf >= 0 && (scoring.by_cell || t < scoring.scores.sizes[1])) {
      const int64_t entry = int64_t{batch.totals[kCells]} + frame;
      sums.numerator = criterion == Criterion::kMmi ? scoring.acoustic(item, t, pdf, entry) : 0.0;
      if (ce_weight != 0) sums.cross_entropy = note.log_sum - (scoring.scores(item, t, pdf) - note.peak);
      if (drop_frames && posteriors.find(posteriors.cells(frame), pdf) < drop_threshold) {
        note.dropped = sums.dropped = 1;
      }
    }
    notes.set(frame, note);
    return sums;
  }

  TORCHEXT_HD void finish(int32_t item, const Sums& sums) const {
    const Lattice lattice(batch, item);
    const Weight total = total_of(lattice, kForward, nodes);
    const double backward = total_of(lattice, kBackward, nodes).score;
    const int32_t frames = lattice.rows(kFrames).size();
    const double numerator = numerators.items > 0 ? numerator_total(lattice) : sums.numerator;
    // A reference that cross-entropy finds impossible leaves no path either.
    const Outcome outcome(total.score, numerator - sums.cross_entropy);
    const bool no_path = outcome.no_path;
    const double loss = criterion == Criterion::kMmi ? total.score - numerator : frames - total.cost;
    losses.set(item, criterion == Criterion::kLogPartition
                         ? total.score
                         : outcome.loss(loss + (ce_weight * sums.cross_entropy)));
    weights.set(item, outcome.weight());

    const auto record = [&](Statistic row, double value) { stats.set((row * batch.items) + item, value); };
    record(kStatFrames, frames);
    record(kStatCorrect, no_path ? 0.0 : outcome.weight() * total.cost);
    record(kStatDropped, no_path ? 0.0 : sums.dropped);
    record(kStatNoPath, no_path ? 1 : 0);
    record(kStatGap, no_path ? 0.0 : std::fabs(total.score - backward));
  }

  TORCHEXT_HD double numerator_total(const Lattice& denominator) const {
    const Lattice own(numerators, denominator.item());
    const int32_t frames = own.rows(kFrames).size();
    const int32_t expected = denominator.rows(kFrames).size();
    const bool either_empty =
        nodes_of(denominator, kForward).size() == 0 || nodes_of(own, kForward).size() == 0;
    if (either_empty || frames == expected) return total_of(own, kForward, numerator_nodes).score;
    targets.faults.report(kUnequalLengths, own.item(), expected, frames);
    return kNaN;
  }
};

}  // namespace

void settle_losses(Workspace& work, const LossParams& p) {
  const int32_t items = p.batch.items;
  if (p.ce_weight != 0) normalize_frames(work, p.batch.rows(kFrames), p.scoring.scores, p.notes);
  const Array<double> losses = work.scratch<double>(items);
  sum_groups(SettleItems{p, losses}, items, work.queue());
  const Array<const double> frames{p.stats.data + (int64_t{kStatFrames} * items), items};
  sum_groups(ReduceLosses{losses, frames, p.reduction, p.zero_infinity, p.result, p.weights.data + items}, 1,
             work.queue());
}

}  // namespace torchext::lattice
