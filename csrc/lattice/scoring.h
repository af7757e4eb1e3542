// What a path's score is made of.
#pragma once

#include "core/views.h"
#include "math/semiring.h"

namespace torchext::lattice {

struct Scoring {
  Reals scores;  // [B, T, V]; if not given, the stored acoustic scores stand in
  Reals log_prior;
  Reals edge_scores;
  double acoustic_scale = 1;
  double graph_scale = 1;
  double word_penalty = 0;
  // Then `scores` is a vector, as projection.h lists it, and the batch's cells begin at `first_entry`.
  bool by_cell = false;
  int64_t first_entry = 0;

  // Of a (frame, pdf) that is also the batch's `entry`. NaN outside the scores, where only damage leads.
  TORCHEXT_HD double acoustic(int32_t item, int32_t t, int64_t pdf, int64_t entry) const {
    const bool inside = by_cell ? in_range(first_entry + entry, scores.sizes[0])
                                : in_range(t, scores.sizes[1]) && in_range(pdf, scores.sizes[2]);
    if (!inside || (log_prior.given && !in_range(pdf, log_prior.sizes[0]))) return kNaN;
    const double score = scores(by_cell ? first_entry + entry : item, t, pdf);
    const double prior = log_prior.given ? log_prior(pdf) : 0.0;
    // A pdf that was never counted is ruled out, whether its prior says so by -inf or by a huge mask.
    if (score == -kInfinity || std::fabs(prior) > kLargestTotal) return -kInfinity;
    return acoustic_scale * (score - prior);
  }

  // Of totals and losses, and the precision of exp and log.
  DType result_dtype() const {
    return !scores.given || scores.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  }
};

}  // namespace torchext::lattice
