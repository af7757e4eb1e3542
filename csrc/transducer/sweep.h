// The sums over a lattice's paths, from its start and from its end:
//
//   alpha(0, 0) = 0    alpha(n) = log sum over arcs p -> n of exp(alpha(p) + score)
//   beta(end) = 0      beta(n)  = log sum over arcs n -> s of exp(score + beta(s))
//
// Both are float64, because they grow with the length of a path. exp and log only see differences, so they
// run in Real. Every arc raises t + u, so the nodes of one anti-diagonal are independent.
#pragma once

#include "math/semiring.h"
#include "transducer/lattices.h"

namespace torchext::transducer {

template <class Real>
TORCHEXT_HD double log_add(double a, double b) {
  const auto gap = static_cast<Real>(a == b ? 0.0 : -std::fabs(a - b));  // two -inf must not give NaN
  return larger(a, b) + std::log1p(std::exp(gap));
}

struct ArcPair {
  double blank = -kInfinity;
  double label = -kInfinity;
};

struct Sweep {
  Lattices lattices;
  PathOptions options;
  double* alpha = nullptr;
  double* beta = nullptr;    // null if only the totals are wanted
  double* totals = nullptr;  // alpha at each item's end

  TORCHEXT_HD int directions() const { return beta == nullptr ? 1 : 2; }

  // A node has a pair of arcs for each choice of duration. The regular lattice has one choice.
  TORCHEXT_HD bool regular() const { return lattices.duration_count == 0; }
  TORCHEXT_HD int choices() const { return larger(lattices.duration_count, 1); }
  TORCHEXT_HD int32_t blank_step(int choice) const { return regular() ? 1 : options.durations[choice]; }
  TORCHEXT_HD int32_t label_step(int choice) const { return regular() ? 0 : options.durations[choice]; }

  TORCHEXT_HD double delay_bonus(const Lengths& lengths, int32_t frame) const {
    return options.delay_penalty * ((0.5 * (lengths.frames - 1)) - frame);
  }

  template <class Real>
  TORCHEXT_HD ArcPair scores(const Lengths& lengths, const Spot& from, int choice) const {
    const int32_t index = lattices.index(from);
    const Node<Real>& node = lattices.node<Real>(index);
    const double duration = regular() ? 0 : lattices.durations_of<Real>(index)[choice];
    return {node.blank + duration, node.label + duration + delay_bonus(lengths, from.frame)};
  }

  // The scores of a pair of arcs that land on a node or the end, each plus alpha where it starts.
  template <class Real>
  TORCHEXT_HD ArcPair inward(const Lengths& lengths, const Spot& to, int choice) const {
    const Spot above{to.item, to.frame - blank_step(choice), to.position};
    const Spot left{to.item, to.frame - label_step(choice), to.position - 1};
    const bool has_above = in_range(above.frame, to.frame);
    const bool has_left = left.frame >= 0 && left.position >= 0 && to.frame < lengths.frames;
    if (!has_above && !has_left) return {};
    // A missing arc reads the other's node, so that no branch holds the loads back.
    const Spot first = has_above ? above : left;
    const Spot second = has_left ? left : above;
    const double blank = extended(alpha[lattices.index(first)], scores<Real>(lengths, first, choice).blank);
    const double label = extended(alpha[lattices.index(second)], scores<Real>(lengths, second, choice).label);
    return {has_above ? blank : -kInfinity, has_left ? label : -kInfinity};
  }

  // The scores of a pair of arcs, each plus beta where it lands.
  template <class Real>
  TORCHEXT_HD ArcPair onward(const Lengths& lengths, const Spot& from, int choice) const {
    const ArcPair arcs = scores<Real>(lengths, from, choice);
    const int32_t left = lengths.frames - from.frame;
    const bool last = from.position == lengths.labels;
    const int32_t step = blank_step(choice);
    const bool has_blank = step > 0 && step < left;
    const bool has_label = label_step(choice) < left && !last;
    ArcPair paths{step == left && last ? arcs.blank : -kInfinity};
    if (!has_blank && !has_label) return paths;
    const int32_t below = has_blank ? lattices.index({from.item, from.frame + step, from.position}) : -1;
    const int32_t right =
        has_label ? lattices.index({from.item, from.frame + label_step(choice), from.position + 1}) : below;
    const double blank = extended(arcs.blank, beta[has_blank ? below : right]);
    const double label = extended(arcs.label, beta[right]);
    return {has_blank ? blank : paths.blank, has_label ? label : paths.label};
  }

  // The node that lies as many frames and labels from where a direction starts as `steps` says.
  TORCHEXT_HD static Spot reached(const Lengths& lengths, bool backward, const Spot& steps) {
    return backward ? Spot{steps.item, lengths.frames - 1 - steps.frame, lengths.labels - steps.position}
                    : steps;
  }

  // Two terms whose log-sum is the part of a node's beta or alpha from choices first, first + step and so on.
  template <class Real>
  TORCHEXT_HD ArcPair terms(const Lengths& lengths, bool backward, const Spot& spot, int first = 0,
                            int step = 1) const {
    if (!backward && spot.frame == 0 && spot.position == 0) return {first == 0 ? 0 : -kInfinity};
    ArcPair sums;
    for (int choice = first; choice < choices(); choice += step) {
      const ArcPair paths =
          backward ? onward<Real>(lengths, spot, choice) : inward<Real>(lengths, spot, choice);
      sums = choice == first
                 ? paths
                 : ArcPair{log_add<Real>(sums.blank, paths.blank), log_add<Real>(sums.label, paths.label)};
    }
    return sums;
  }

  template <class Real>
  TORCHEXT_HD double sum_at(const Lengths& lengths, bool backward, const Spot& spot) const {
    const ArcPair sums = terms<Real>(lengths, backward, spot);
    return log_add<Real>(sums.blank, sums.label);
  }

  TORCHEXT_HD double& value(bool backward, const Spot& spot) const {
    return (backward ? beta : alpha)[lattices.index(spot)];
  }

  template <class Real>
  TORCHEXT_HD void finish(const Lengths& lengths, int32_t item) const {
    totals[item] = sum_at<Real>(lengths, false, {item, lengths.frames, lengths.labels});
  }
};

void run_sweep(const Sweep& sweep, Queue queue);

}  // namespace torchext::transducer
