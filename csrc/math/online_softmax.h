// log(sum of exp(x)) in one pass, as the largest value and the sum relative to it.
#pragma once

#include "core/portable.h"

namespace torchext {

// What to subtract before exp: the peak, unless that is infinite and would turn -inf into NaN.
template <class Real>
TORCHEXT_HD Real shift_for(Real peak) {
  return std::fabs(peak) == std::numeric_limits<Real>::infinity() ? Real{0} : peak;
}

// fmax skips a NaN, which then shows in the sum.
template <class Real>
struct OnlineSoftmax {
  Real peak = -std::numeric_limits<Real>::infinity();
  Real sum = 0;  // of exp(x - shift_for(peak))

  TORCHEXT_HD void raise_peak(Real value) {
    if (!(value > peak)) return;
    sum *= std::exp(peak - value);
    peak = value;
  }

  template <int kCount>
  TORCHEXT_HD void add(const Real (&values)[kCount]) {
    Real top = values[0];
    for (int i = 1; i < kCount; ++i) top = std::fmax(top, values[i]);
    raise_peak(top);
    const Real shift = shift_for(peak);
    for (int i = 0; i < kCount; ++i) sum += std::exp(values[i] - shift);
  }

  TORCHEXT_HD friend OnlineSoftmax operator+(OnlineSoftmax a, OnlineSoftmax b) {
    a.raise_peak(b.peak);
    b.raise_peak(a.peak);
    return {a.peak, a.sum + b.sum};
  }
};

}  // namespace torchext
