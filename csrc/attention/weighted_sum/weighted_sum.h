// context[n, d] = sum over valid s of weights[n, s] * values[sentence of n, s, d], and its gradients.
#pragma once

#include "attention/shared_states.h"

namespace torchext::attention {

struct WeightedSum : SharedStates {
  Reals weights;  // [N, S]
  Reals out;      // [N, D], contiguous
};

// out[b, s, d] = sum over the hypotheses n of sentence b of weights[n, s] * grad[n, d].
struct ValueGradient : SharedStates {
  Reals weights;  // [N, S]
  Reals grad;     // [N, D]
  Reals out;      // [B, S, D], contiguous
};

// The weights' gradient is the PairSums of grad and values under this term.
struct Product {
  static constexpr bool kScaled = false;
  static constexpr bool kFactors = false;

  template <class Real>
  TORCHEXT_HD static Real of(Real grad, Real value, Real /*scale*/) {
    return grad * value;
  }
};

void weighted_sum(const WeightedSum& op, Workspace& work);
// Either `out` may have no rows.
void weighted_sum_gradients(const PairSums<Product>& weights, const ValueGradient& values, Workspace& work);

}  // namespace torchext::attention
