// The expected risk of an n-best list, with p = softmax(log_probs):
//
//   loss = sum of p[n] * risks[n]      d log_probs[n] = p[n] * (risks[n] - loss)      d risks[n] = p[n]
//
// Lists are short, so a thread takes a whole one. It works in float64, because the gradient is a difference
// of risks that may be large and alike.
#pragma once

#include "core/views.h"

namespace torchext::align {

struct RiskStep {
  Reals log_probs;
  Strided risks;  // floating, or int64 with kInvalidInteger or less for NaN
  Reals losses;
  Reals loss_gradients;     // given for the backward pass
  Reals log_prob_gradient;  // flat
  Reals risk_gradient;      // flat, and given if the risks are floating

  TORCHEXT_HD double risk(int64_t item, int64_t n) const {
    if (risks.dtype != DType::kInt64) return Reals{risks}(item, n);
    const int64_t count = *risks.at<int64_t>(item, n);
    return count <= kInvalidInteger ? kNaN : static_cast<double>(count);
  }

  TORCHEXT_HD void operator()(int64_t item) const {
    const int64_t size = log_probs.sizes[1];
    double top = -kInfinity;
    for (int64_t n = 0; n < size; ++n) top = larger(top, log_probs(item, n));
    double total = 0;
    double weighted = 0;
    for (int64_t n = 0; n < size; ++n) {
      if (log_probs(item, n) == -kInfinity) continue;
      const double weight = std::exp(log_probs(item, n) - top);
      total += weight;
      weighted += weight * risk(item, n);
    }
    const double loss = total == 0 ? 0 : weighted / total;
    if (!loss_gradients.given) {
      losses.set(item, loss);
      return;
    }
    for (int64_t n = 0; n < size; ++n) {
      const bool padding = log_probs(item, n) == -kInfinity;
      const double share = padding ? 0 : loss_gradients(item) * std::exp(log_probs(item, n) - top) / total;
      log_prob_gradient.set((item * size) + n, padding ? 0 : share * (risk(item, n) - loss));
      if (risk_gradient.given) risk_gradient.set((item * size) + n, share);
    }
  }
};

void expected_risks(const RiskStep& step, Queue queue);

}  // namespace torchext::align
