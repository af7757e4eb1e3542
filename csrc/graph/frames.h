// The network's side of a problem, as every sweep reads it.
#pragma once

#include "core/fault.h"
#include "core/views.h"
#include "math/semiring.h"

namespace torchext::graph {

enum FaultKind : int8_t {
  kBadLength = 1,
  kBadPdf,
  kBadScore,
  kBadTarget,
  kExtraTarget,
  kBadLabelCount,
  kBadLabelSum,
  kBadLabel,
  kBadDenominator
};

struct Frames {
  Reals scores;  // [B, T, V]
  Indices lengths;
  Reals log_prior;
  double acoustic_scale = 1;
  // An arc costs 1 where its pdf is the target, or else its entry of `costs` [B, T, V].
  Indices targets;
  Reals costs;
  bool targets_must_end = false;  // where their item does, unless that has no frames

  // -1 for a bad length.
  TORCHEXT_HD int32_t length(int32_t item) const {
    const int64_t value = lengths(item);
    return in_range(value, scores.sizes[1] + 1) ? static_cast<int32_t>(value) : -1;
  }

  TORCHEXT_HD double score(int32_t item, int32_t t, int32_t pdf) const {
    if (!in_range(pdf, scores.sizes[2])) return kNaN;
    return scale(scores(item, t, pdf), prior(pdf));
  }

  TORCHEXT_HD double prior(int32_t pdf) const { return log_prior.given ? log_prior(pdf) : 0.0; }
  // An infinite prior rules its pdf out, and so does a huge one that the score does not cancel.
  TORCHEXT_HD double scale(double value, double prior) const {
    const bool never_counted = std::abs(prior) > kLargestTotal && !(std::abs(value - prior) <= kLargestTotal);
    return value == -kInfinity || never_counted ? -kInfinity : acoustic_scale * (value - prior);
  }

  TORCHEXT_HD int64_t target(int32_t item, int32_t t) const {
    return t < targets.sizes[1] ? targets(item, t) : int64_t{kPadding};
  }
  TORCHEXT_HD bool has_extra_target(int32_t item, int32_t length) const {
    return targets_must_end && length > 0 && target(item, length) != kPadding;
  }

  TORCHEXT_HD double cost(int32_t item, int32_t t, int32_t pdf) const {
    if (targets.given) return targets(item, t) == pdf ? 1 : 0;
    return costs.given && in_range(pdf, costs.sizes[2]) ? costs(item, t, pdf) : 0.0;
  }
};

// Spoils a best score as NaN would, and survives comparisons.
TORCHEXT_HD double without_nan(double score) { return std::isnan(score) ? double{kInfinity} : score; }

}  // namespace torchext::graph
