#include "parallel/pass.h"

#include "transducer/sweep.h"

namespace torchext::transducer {
namespace {

// log_softmax, given a row's peak and sum. A row of -inf alone has no arcs, and +inf makes it NaN.
template <class Real>
TORCHEXT_DEVICE Real normalised(Real logit, Real peak, Real sum) {
  if (sum == 0) return -static_cast<Real>(kInfinity);
  return std::isinf(sum) ? static_cast<Real>(kNaN) : (logit - peak) - std::log(sum);
}

template <class Real>
TORCHEXT_DEVICE void score_arcs(const Lattices& lattices, Real sigma, int32_t index) {
  const Spot spot = lattices.spot(index);
  const Lengths lengths = lattices.lengths[spot.item];
  if (!lengths.has(spot)) return;
  Node<Real> node = lattices.node<Real>(index);
  const auto score = [&](Real logit) {
    return (lattices.normalise ? normalised(logit, node.peak, node.sum) : logit) - sigma;
  };
  node.blank = score(node.blank);
  node.label = spot.position < lengths.labels ? score(node.label) : -static_cast<Real>(kInfinity);
  lattices.node<Real>(index) = node;

  Real* durations = lattices.durations_of<Real>(index);
  OnlineSoftmax<Real> softmax;
  for (int k = 0; k < lattices.duration_count; ++k) softmax.add({durations[k]});
  for (int k = 0; k < lattices.duration_count; ++k) {
    durations[k] = normalised(durations[k], softmax.peak, softmax.sum);
  }
}

TORCHEXT_DEVICE double total_of(const Sweep& sweep, int32_t item) {
  return sweep.lattices.lengths[item].bad ? kNaN : resolved(sweep.totals[item]);
}

// An arc's posterior is exp(alpha + score + beta - total).
template <class Real>
TORCHEXT_DEVICE void weigh_arcs(const Sweep& sweep, int32_t index) {
  const Lattices& lattices = sweep.lattices;
  const Spot spot = lattices.spot(index);
  const Lengths lengths = lattices.lengths[spot.item];
  const double total = total_of(sweep, spot.item);
  Real* durations = lattices.durations_of<Real>(index);
  if (!lengths.has(spot) || total == -kInfinity) {
    lattices.node<Real>(index) = {};
    for (int k = 0; k < lattices.duration_count; ++k) durations[k] = 0;
    return;
  }
  const auto posterior = [&](double onward) {
    return std::exp(static_cast<Real>(extended(sweep.alpha[index], onward) - total));
  };
  Real blank = 0;
  Real label = 0;
  for (int choice = 0; choice < sweep.choices(); ++choice) {
    const ArcPair paths = sweep.onward<Real>(lengths, spot, choice);
    blank += posterior(paths.blank);
    label += posterior(paths.label);
  }
  for (int k = 0; k < lattices.duration_count; ++k) {
    const ArcPair paths = sweep.onward<Real>(lengths, spot, k);
    durations[k] =
        ((blank + label) * std::exp(durations[k])) - (posterior(paths.blank) + posterior(paths.label));
  }
  Node<Real> node = lattices.node<Real>(index);
  node.blank = blank;
  node.label = label * static_cast<Real>(1 + sweep.options.fastemit);
  node.sum = lattices.normalise && node.mass() != 0 ? node.mass() / node.sum : 0;
  lattices.node<Real>(index) = node;
}

template <class Real>
void sweep_and_weigh(const Sweep& sweep, Queue queue) {
  constexpr int64_t kCost = 8;  // of a few exponentials
  const Lattices& lattices = sweep.lattices;
  const auto sigma = static_cast<Real>(sweep.options.sigma);
  for_each(
      TORCHEXT_LAMBDA(int32_t index) { score_arcs(lattices, sigma, index); }, lattices.size(), queue, kCost);
  run_sweep(sweep, queue);
  if (sweep.beta == nullptr) return;
  for_each(TORCHEXT_LAMBDA(int32_t index) { weigh_arcs<Real>(sweep, index); }, lattices.size(), queue, kCost);
}

// A group is an item, and its sum counts the bad labels.
struct Measure {
  Lattices lattices;
  Indices frame_counts;
  Indices label_counts;
  FaultLog faults;

  TORCHEXT_DEVICE bool labels_fit(int32_t item) const {
    return in_range(label_counts(item), smaller<int64_t>(lattices.positions, lattices.targets.sizes[1] + 1));
  }
  TORCHEXT_DEVICE int32_t size(int32_t item) const {
    return labels_fit(item) ? static_cast<int32_t>(label_counts(item)) : 0;
  }
  TORCHEXT_DEVICE int32_t term(int32_t item, int32_t position) const {
    if (lattices.label({item, 0, position}) != lattices.blank) return 0;
    faults.report(kBadLabel, item, position, lattices.targets(item, position));
    return 1;
  }
  TORCHEXT_DEVICE void finish(int32_t item, int32_t bad_labels) const {
    const bool frames_fit = in_range(frame_counts(item), int64_t{lattices.frames} + 1);
    if (!frames_fit) faults.report(kBadFrameCount, item, 0, frame_counts(item));
    if (!labels_fit(item)) faults.report(kBadLabelCount, item, 0, label_counts(item));
    lattices.lengths[item] =
        frames_fit && labels_fit(item)
            ? Lengths{static_cast<int32_t>(frame_counts(item)), size(item), bad_labels > 0}
            : Lengths{lattices.frames, lattices.positions - 1, true};
  }
};

// One group. Unlike in ReduceLosses, the mean is over items, whatever zero_infinity does to them.
struct ReduceItems {
  Sweep sweep;
  Reals result;

  TORCHEXT_DEVICE int32_t size(int32_t /*group*/) const { return sweep.lattices.items; }
  TORCHEXT_DEVICE double term(int32_t /*group*/, int32_t item) const {
    const double total = total_of(sweep, item);
    const double loss = sweep.options.zero_infinity && total == -kInfinity ? 0.0 : 0.0 - total;
    if (sweep.options.reduction == Reduction::kNone) result.set(item, loss);
    return loss;
  }
  TORCHEXT_DEVICE void finish(int32_t group, double sum) const {
    if (sweep.options.reduction == Reduction::kSum) result.set(0, sum);
    if (sweep.options.reduction == Reduction::kMean) result.set(0, sum / larger(size(group), 1));
  }
};

}  // namespace

void measure(const Lattices& lattices, const Indices& frame_counts, const Indices& label_counts,
             FaultLog faults, Queue queue) {
  sum_groups(Measure{lattices, frame_counts, label_counts, faults}, lattices.items, queue);
}

void sum_paths(Workspace& work, const Lattices& lattices, const PathOptions& options, bool want_gradient,
               const Reals& result) {
  const Sweep sweep{lattices, options, work.allocate<double>(lattices.size()),
                    work.allocate<double>(want_gradient ? lattices.size() : 0),
                    work.allocate<double>(lattices.items)};
  lattices.float64 ? sweep_and_weigh<double>(sweep, work.queue())
                   : sweep_and_weigh<float>(sweep, work.queue());
  sum_groups(ReduceItems{sweep, result}, 1, work.queue());
}

}  // namespace torchext::transducer
