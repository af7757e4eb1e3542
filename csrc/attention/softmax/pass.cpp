#include "attention/softmax/softmax.h"
#include "math/exponentials.h"
#include "parallel/rows.h"

namespace torchext::attention {

template <bool kLog>
struct Softmax : SoftmaxRows {
  static constexpr int kOperands = 1;
  static constexpr int kKept = 1;

  Reals scores;

  template <class Row>
  TORCHEXT_HD void operator()(Row& row) const {
    using Real = typename Row::Value;
    constexpr auto kLowest = -static_cast<Real>(kInfinity);
    // The peak comes off before the scale goes on, or scores near -20,000 would lose their last digits.
    const auto factor = static_cast<Real>(scale);
    const Real sign = factor < 0 ? -1 : 1;
    const Real size = larger(sign * factor, std::numeric_limits<Real>::min());  // 0 * -inf would be NaN
    const Real rate = size * kLog2E<Real>;

    auto x = row.keep(scores);
    row.pad(sign * kLowest, x);
    const Real peak = row.max([=](Real score) { return sign * score; }, x);
    const Real shift = peak == kLowest ? 0 : peak;
    const auto power = [=](Real score) { return power_of_two(((sign * score) - shift) * rate); };
    const Real sum = row.sum(power, x);
    const Real total = sum == 0 ? 1 : sum;  // a row of -inf is like one with nothing valid
    if constexpr (kLog) {
      const Real log_total = std::log(total);
      row.write(kLowest, [=](Real score) { return (((sign * score) - shift) * size) - log_total; }, x);
    } else {
      const Real inverse = 1 / total;
      row.write(Real{0}, [=](Real score) { return power(score) * inverse; }, x);
    }
  }
};

template <bool kLog>
struct SoftmaxGradient : SoftmaxRows {
  static constexpr int kOperands = 2;
  static constexpr int kKept = kLog ? 1 : 2;

  Reals grad;
  Reals result;

  template <class Row>
  TORCHEXT_HD void operator()(Row& row) const {
    using Real = typename Row::Value;
    const auto factor = static_cast<Real>(scale);
    auto grads = row.keep(grad);
    if constexpr (kLog) {
      const auto results = row.read(result);
      row.pad(Real{0}, grads);
      const Real sum = row.sum([](Real g) { return g; }, grads);
      row.write(
          Real{0}, [=](Real g, Real y) { return factor * (g - (exponential(y) * sum)); }, grads, results);
    } else {
      auto results = row.keep(result);
      row.pad(Real{0}, grads, results);
      // Rounded results do not quite sum to 1. Dividing by their sum keeps a common level in g from leaking.
      const auto sums = row.sums([](Real g, Real y) { return g * y; }, [](Real /*g*/, Real y) { return y; },
                                 grads, results);
      const Real mean = sums.second == 0 ? 0 : sums.first / sums.second;
      row.write(Real{0}, [=](Real g, Real y) { return (g - mean) * y * factor; }, grads, results);
    }
  }
};

void softmax(const SoftmaxRows& rows, const Reals& scores, bool log, Queue queue) {
  if (log) return for_each_row(Softmax<true>{rows, scores}, queue);
  for_each_row(Softmax<false>{rows, scores}, queue);
}

void softmax_gradient(const SoftmaxRows& rows, const Reals& grad, const Reals& result, bool log,
                      Queue queue) {
  if (log) return for_each_row(SoftmaxGradient<true>{rows, grad, result}, queue);
  for_each_row(SoftmaxGradient<false>{rows, grad, result}, queue);
}

}  // namespace torchext::attention
