// energy[n, s] = sum over a of v[a] * tanh(query[n, a] + keys[sentence of n, s, a]), and its gradients.
// The backward pass computes each tanh again: storing them would take the [N, S, A] tensor.
#pragma once

#include "attention/shared_states.h"
#include "math/exponentials.h"

namespace torchext::attention {

// The energies are the PairSums of query and keys under this term.
struct Energy {
  static constexpr bool kScaled = true;

  template <class Real>
  TORCHEXT_HD static Real of(Real query, Real key, Real v) {
    return v * hyperbolic_tangent(query + key);
  }

  // Adds one term's gradients, given its tanh. Those of query and key still lack their factor v.
  template <class Real>
  TORCHEXT_HD static void add_gradients(Real grad, Real activation, Real& of_query, Real& of_key,
                                        Real& of_v) {
    const Real slope = 1 - (activation * activation);
    of_query += grad * slope;
    of_key += grad * slope;
    of_v += grad * activation;
  }

  // tanh(q + k) = 1 - 2 / (exp(2q) exp(2k) + 1) takes one exponential for each query and key, not for each
  // pair. In float32 its error is within 3e-6 as long as no query is large; a key's factor may overflow,
  // because tanh is then 1. That error is absolute, so it also takes one query that is not small.
  static constexpr bool kFactors = true;
  TORCHEXT_HD static bool forbids_factors(float query) { return !(std::fabs(query) <= 12.0F); }
  TORCHEXT_HD static bool warrants_factors(float query) { return std::fabs(query) >= 0.125F; }
  TORCHEXT_HD static float factor(float x) { return power_of_two(x * (2 * kLog2E<float>)); }
  TORCHEXT_HD static float tanh_of_factors(float query, float key) { return tanh_from((query * key) + 1); }
  TORCHEXT_HD static float of_factors(float query, float key, float v) {
    return v * tanh_of_factors(query, key);
  }
};

struct EnergyGradients : SharedStates {
  Reals grad;  // [N, S], contiguous, in the accumulation type
  Reals query;
  Reals v;
  Reals grad_query;  // the three results are contiguous
  Reals grad_keys;
  Reals grad_v;
};

void energy_gradients(const EnergyGradients& op, Workspace& work);

}  // namespace torchext::attention
