#include "matrix/elementwise/elementwise.h"
#include "matrix/strips.h"

namespace torchext::matrix {
namespace {

struct Place {
  bool inside = false;  // false past the row's end, where the inputs are 0 and the results are dropped
  FaultLog faults;
  int64_t number = 0;
};

// Calls function(const Real (&in)[kIn], Real (&out)[kOut], Place) for each position.
template <int kIn, int kOut, bool kInPlace = false, class Function>
void map(const Operands& op, const Function& function, Queue queue) {
  const auto step = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Strip<T> strip(cell.k, op.results[0].sizes[2]);
    typename Strip<T>::Values loaded[kIn];
    TORCHEXT_UNROLL
    for (int n = 0; n < kIn; ++n) loaded[n] = strip.load(op.inputs[n], cell.i, cell.j);
    const int64_t first = ((cell.i * op.results[0].sizes[1]) + cell.j) * strip.width;
    Wide<T> values[kStrip][kOut];
    TORCHEXT_UNROLL
    for (int e = 0; e < kStrip; ++e) {
      Wide<T> in[kIn];
      TORCHEXT_UNROLL
      for (int n = 0; n < kIn; ++n) in[n] = loaded[n][e];
      function(in, values[e], Place{strip.column(e) < strip.width, op.faults, first + strip.column(e)});
    }
    TORCHEXT_UNROLL
    for (int n = 0; n < kOut; ++n) {
      if constexpr (kInPlace) {
        bool changed = false;
        TORCHEXT_UNROLL
        for (int e = 0; e < kStrip; ++e) changed = changed || values[e][n] != loaded[n][e];
        if (!changed) continue;
      }
      strip.store(op.results[n], cell.i, cell.j, 0, [&](int e) { return values[e][n]; });
    }
  };
  for_each_strip(step, op.results[0], queue);
}

template <class Real>
struct BiasFactor {
  Real value;
  Real slope;  // in the activity
};

// With the rule's constants worked out on the host, an element costs one division.
template <class Real>
struct BiasScale {
  Real shift;  // a power of two that brings the total near 1, so that the next two stay in range
  Real limit;
  Real unit;  // the shifted activity that keeps the bias
  Real slope;
  Real least;
  Real most;

  explicit BiasScale(const BiasRule& rule) {
    constexpr int kMostExponent = std::numeric_limits<Real>::max_exponent - 2;
    shift = std::ldexp(Real{1}, clamped(-std::ilogb(rule.total), -kMostExponent, kMostExponent));
    limit = static_cast<Real>(1.01 * (rule.total * shift));
    unit = static_cast<Real>(rule.target * (rule.total * shift));
    slope = 1 / static_cast<Real>(rule.target * rule.total);
    most = static_cast<Real>(rule.max_factor);
    least = 1 / most;
  }
};

struct BiasScales : BiasScale<float>, BiasScale<double> {
  explicit BiasScales(const BiasRule& rule) : BiasScale<float>(rule), BiasScale<double>(rule) {}
};

template <class Real>
TORCHEXT_DEVICE BiasFactor<Real> bias_factor(const BiasScales& scales, Real activity, Place place) {
  const BiasScale<Real>& scale = scales;
  const Real shifted = activity * scale.shift;
  const bool bad = !(activity >= 0 && shifted < scale.limit);
  if (bad && place.inside)
    place.faults.report(1, place.number, 0, __builtin_bit_cast(int64_t, double{activity}));
  const Real free = shifted / scale.unit;
  const Real held = clamped(free, scale.least, scale.most);
  return {held + nan_if<Real>(bad), (held == free ? scale.slope : 0) + nan_if<Real>(bad)};
}

}  // namespace

void mul_div(const Operands& a_b_c, Queue queue) {
  const auto function = TORCHEXT_LAMBDA<class Real>(const Real(&in)[3], Real(&out)[1], Place) {
    const auto [a, b, c] = in;
    // Where the product overflows or vanishes, the quotient comes first.
    const Real product = a * b;
    const Real size = std::fabs(product);
    const bool held =
        a == 0 || (size >= std::numeric_limits<Real>::min() && size <= std::numeric_limits<Real>::max());
    out[0] = c == 0 ? a : (held ? product : b) / c * (held ? 1 : a);
  };
  map<3, 1>(a_b_c, function, queue);
}

void mul_div_gradient(const Operands& operands, Queue queue) {
  const auto function = TORCHEXT_LAMBDA<class Real>(const Real(&in)[4], Real(&out)[3], Place) {
    const auto [a, b, c, grad] = in;
    const Real ratio = c == 0 ? 1 : b / c;
    out[0] = grad * ratio;
    out[1] = c == 0 ? 0 : grad * (a / c);
    out[2] = c == 0 ? 0 : -out[1] * ratio;
  };
  map<4, 3>(operands, function, queue);
}

void l1_step(const Operands& weight_grad, double l1, double lr, const double* rates, Queue queue) {
  const auto function = TORCHEXT_LAMBDA<class Real>(const Real(&in)[2], Real(&out)[2], Place) {
    const auto [weight, grad] = in;
    const auto penalty = static_cast<Real>(rates == nullptr ? l1 : rates[0]);
    const Real shrink = weight < 0 ? -penalty : penalty;
    const Real after = weight - (static_cast<Real>(rates == nullptr ? lr : rates[1]) * grad) - shrink;
    // As in Kaldi, a step that lands on zero counts as crossing it from above but not from below.
    const bool crosses = (weight > 0 && after <= 0) || (weight < 0 && after > 0);
    out[0] = crosses ? 0 : (weight == 0 ? weight : weight - shrink);
    out[1] = crosses ? 0 : grad;
  };
  map<2, 2, true>(weight_grad, function, queue);
}

void rescale_bias(const Operands& bias_activity, const BiasRule& rule, Queue queue) {
  const BiasScales scales(rule);
  const auto function = TORCHEXT_LAMBDA<class Real>(const Real(&in)[2], Real(&out)[1], Place place) {
    out[0] = in[0] * bias_factor(scales, in[1], place).value;
  };
  map<2, 1>(bias_activity, function, queue);
}

void rescale_bias_gradient(const Operands& operands, const BiasRule& rule, Queue queue) {
  const BiasScales scales(rule);
  const auto function = TORCHEXT_LAMBDA<class Real>(const Real(&in)[3], Real(&out)[2], Place place) {
    const auto [bias, activity, grad] = in;
    const auto factor = bias_factor(scales, activity, place);
    out[0] = grad * factor.value;
    out[1] = grad * bias * factor.slope;
  };
  map<3, 2>(operands, function, queue);
}

}  // namespace torchext::matrix
