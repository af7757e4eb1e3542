// y = (x - mean) / sqrt(variance + eps) * weight + bias over each row, and its gradients.
#pragma once

#include "parallel/extent.h"
#include "parallel/partial_sums.h"

namespace torchext::attention {

// The mean is kept in two parts: the row's first element, and the mean of the differences from it. Those
// differences are exact when the mean dwarfs the spread, and all 0 in a constant row.
template <class Real>
struct Moments {
  Real pivot;
  Real offset;
  Real inverse_deviation;

  TORCHEXT_HD Real centre(Real x) const { return (x - pivot) - offset; }
  TORCHEXT_HD Real normalise(Real x) const { return centre(x) * inverse_deviation; }
  // x's gradient, from u = grad * weight, the normalised z, and the row's means of u and of u * z.
  TORCHEXT_HD Real gradient(Real u, Real z, const TwoSums<Real>& means) const {
    return (u - means.first - (z * means.second)) * inverse_deviation;
  }
};

constexpr int64_t kMomentFields = sizeof(Moments<float>) / sizeof(float);

struct LayerNormRows {
  static constexpr bool kMasked = false;
  static constexpr int kOperands = 3;

  Reals out;
  Reals x;
  Reals weight;
  void* moments = nullptr;  // one for each row

  TORCHEXT_HD Extent extent(int64_t /*outer*/) const { return {row_width(out)}; }
  template <class Real>
  TORCHEXT_HD Moments<Real>& moments_of(int64_t row) const {
    return static_cast<Moments<Real>*>(moments)[row];
  }
};

struct LayerNorm : LayerNormRows {
  static constexpr int kKept = 1;

  Reals bias;
  double eps = 0;

  template <class Row>
  TORCHEXT_HD void operator()(Row& row) const {
    using Real = typename Row::Value;
    const auto xs = row.keep(x);
    const Real share = 1 / static_cast<Real>(row_width(out));
    Moments<Real> m{row.first(x), 0, 1};
    m.offset = share * row.sum([=](Real value) { return value - m.pivot; }, xs);
    const Real variance = share * row.sum([=](Real value) { return m.centre(value) * m.centre(value); }, xs);
    m.inverse_deviation = 1 / std::sqrt(variance + static_cast<Real>(eps));
    if (row.leads()) moments_of<Real>(row.index()) = m;
    const auto affine = [=](Real value, Real w, Real b) { return (m.normalise(value) * w) + b; };
    row.write(Real{0}, affine, xs, row.columns(weight, 1), row.columns(bias, 0));
  }
};

struct LayerNormGradient : LayerNormRows {
  static constexpr int kKept = 2;

  Reals grad;

  // Ends with also(moments, x, grad), where a schedule can add the row to the parameters' gradients.
  template <class Row, class Also>
  TORCHEXT_HD void operator()(Row& row, const Also& also) const {
    using Real = typename Row::Value;
    Moments<Real> m = moments_of<Real>(row.index());
    if (row_width(out) == 1) m.inverse_deviation = 0;  // the gradient is 0, not a magnified rounding error
    const auto xs = row.keep(x);
    const auto grads = row.keep(grad);
    const auto weights = row.columns(weight, 1);
    const Real share = 1 / static_cast<Real>(row_width(out));
    const auto sums =
        row.sums([](Real /*value*/, Real g, Real w) { return g * w; },
                 [=](Real value, Real g, Real w) { return g * w * m.normalise(value); }, xs, grads, weights);
    const TwoSums<Real> means{share * sums.first, share * sums.second};
    const auto gradient = [=](Real value, Real g, Real w) {
      return m.gradient(g * w, m.normalise(value), means);
    };
    row.write(Real{0}, gradient, xs, grads, weights);
    also(m, xs, grads);
  }

  template <class Row>
  TORCHEXT_HD void operator()(Row& row) const {
    (*this)(row, [](const auto&... /*unused*/) {});
  }
};

void layer_norm(const LayerNorm& op, Queue queue);
// `parameters`, if given, is [2, width], for the sums over rows of grad * normalised x and of grad.
void layer_norm_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work);

}  // namespace torchext::attention
