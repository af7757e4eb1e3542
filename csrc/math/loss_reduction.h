// From the items' losses to the batch's, for losses whose mean is over frames.
#pragma once

#include "core/views.h"
#include "math/semiring.h"

namespace torchext {

// The order of torchext._ops.arguments.REDUCTIONS.
enum class Reduction : int8_t { kNone, kSum, kMean };

// What becomes of an item, given the log partitions that its loss needs.
struct Outcome {
  bool sound;
  bool no_path;

  // The comparisons fail for NaN. A score of +inf has no posteriors, and counts as NaN too.
  TORCHEXT_HD Outcome(double denominator, double numerator)
      : sound(denominator < kInfinity && numerator < kInfinity),
        no_path(sound && (denominator == -kInfinity || numerator == -kInfinity)) {}

  TORCHEXT_HD double loss(double otherwise) const { return no_path ? kInfinity : weight() * otherwise; }
  TORCHEXT_HD double weight() const {
    if (!sound) return kNaN;
    return no_path ? 0 : 1;
  }
};

// One group for sum_groups. It also gives the factor that the reduction puts on every item's gradient.
struct ReduceLosses {
  Array<const double> losses;
  Array<const double> frames;
  Reduction reduction = Reduction::kNone;
  bool zero_infinity = false;
  Reals result;
  double* factor = nullptr;

  TORCHEXT_HD int32_t size(int32_t /*group*/) const { return losses.size; }

  TORCHEXT_HD Weight term(int32_t /*group*/, int32_t item) const {
    const bool left_out = zero_infinity && losses[item] == kInfinity;
    const Weight counted = left_out ? Weight{} : Weight{losses[item], frames[item]};
    if (reduction == Reduction::kNone) result.set(item, counted.score);
    return counted;
  }

  TORCHEXT_HD void finish(int32_t /*group*/, const Weight& sum) const {
    const double per_frame = sum.cost > 0 ? 1 / sum.cost : 0.0;
    *factor = reduction == Reduction::kMean ? per_frame : 1.0;
    if (reduction != Reduction::kNone)
      result.set(0, std::isfinite(sum.score) ? sum.score * *factor : sum.score);
  }
};

// The derivative of the result by each item's loss.
struct ItemFactors {
  Reals incoming;               // [B], with stride 0 after a reduction; 1 if not given
  Array<const double> weights;  // 1, or 0 for no path, or NaN; last, the reduction's factor

  TORCHEXT_HD double operator()(int32_t item) const {
    if (!incoming.given) return 1;
    const double outer = incoming(item) * weights[weights.size - 1];
    return weights[item] == 0 ? 0.0 : outer * weights[item];
  }
};

}  // namespace torchext
