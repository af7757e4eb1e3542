// CTC's loss, by the recursion of ctc/problem.h in Numbers, and its gradient.
//
// The backward direction is the same recursion on reversed frames and labels. Only labels' values are kept:
// forward with the frame's score, and backward without. Their product over the total is a label's posterior,
// and the blank's is what those leave of 1. With c the posteriors by class,
//
//   d loss / d scores = -c           d loss / d logits = softmax(logits) - c
//
// Logits are swept less their row's peak, and the rest of the normaliser is added to the loss.
#pragma once

#include "graph/ctc/problem.h"
#include "graph/ctc_loss/number.h"
#include "math/loss_reduction.h"

namespace torchext::graph::ctc {

// What the forward pass leaves.
struct Sums : Problem {
  // [B, T, 2] in the accumulation type: a row's peak, and the log of its sum under that. Null but for logits.
  void* normalisers = nullptr;
  uint64_t* values = nullptr;  // [direction, item, t, label] stored Numbers; null if no gradient is wanted
  double* totals = nullptr;    // [B, 2]: the mantissa, or NaN, and the exponent

  TORCHEXT_HD int directions() const { return values == nullptr ? 1 : 2; }
  TORCHEXT_HD Number total(int32_t item) const {
    const double* own = totals + (2 * int64_t{item});
    return {own[0], static_cast<int32_t>(std::fmin(std::fmax(own[1], Number::kZero), -Number::kZero))};
  }

  template <class Real>
  TORCHEXT_HD Real* normaliser(int32_t item, int32_t t) const {
    return static_cast<Real*>(normalisers) + (2 * ((int64_t{item} * frames()) + t));
  }
  template <class Real>
  TORCHEXT_HD Real shift(int32_t item, int32_t t) const {
    return normalisers == nullptr ? Real{0} : *normaliser<Real>(item, t);
  }
  template <class Real>
  TORCHEXT_HD uint64_t* value(bool backward, const Utterance& item, int32_t t, int32_t u) const {
    const int64_t first = int64_t{frames()} * ((backward ? labels.size : 0) + item.first);
    return values + (Number::kWords<Real> * (first + (int64_t{t} * item.labels) + u));
  }
};

struct Column {
  Number blank, label;
  bool may_skip = false;

  // Returns the label's value before its score.
  TORCHEXT_HD Number advance(const Number& left, const Number& of_blank, const Number& of_label) {
    const Number either = blank + left;
    const Number entering = label + Number::one_of(may_skip, either, blank);
    blank = either * of_blank;
    label = entering * of_label;
    return entering;
  }
};

// One direction of one item. Its steps and columns count in that direction.
template <class Real>
class Sweep {
 public:
  TORCHEXT_HD Sweep(const Sums& sums, int64_t task)
      : index(static_cast<int32_t>(task / sums.directions())),
        backward(task % sums.directions() == 1),
        item(sums.items[index]),
        sums_(sums),
        largest_(static_cast<Real>(Number::kLargestScore / (item.frames + 1))) {}

  int32_t index;
  bool backward;
  Utterance item;

  TORCHEXT_HD int32_t frame(int32_t step) const { return backward ? item.frames - 1 - step : step; }
  TORCHEXT_HD int32_t position(int32_t column) const { return backward ? item.labels - 1 - column : column; }
  TORCHEXT_HD int32_t label(int32_t column) const { return sums_.label(item, position(column)); }

  // False for NaN, and for a score so large that an exponent could overflow.
  TORCHEXT_HD bool fits(Real score) const { return score <= largest_; }
  TORCHEXT_HD Number emission(Real score) const { return Number::exp(choose(fits(score), score, Real{0})); }

  TORCHEXT_HD Column start(int32_t column) const {
    return {column == 0 ? Number::one() : Number{}, {}, label(column) != label(column - 1)};
  }

  // Where a label's value at a step is kept, if values are. The next step's is kept_step() words on.
  TORCHEXT_HD uint64_t* kept(int32_t step, int32_t column) const {
    if (sums_.values == nullptr || column >= item.labels || step >= item.frames) return nullptr;
    return sums_.template value<Real>(backward, item, frame(step), position(column));
  }
  TORCHEXT_HD int64_t kept_step() const {
    return (backward ? -int64_t{item.labels} : item.labels) * Number::kWords<Real>;
  }

  TORCHEXT_HD void finish(const Number& total, bool is_spoilt) const {
    if (backward) return;
    double* own = sums_.totals + (2 * int64_t{index});
    own[0] = is_spoilt || item.is_bad ? double{kNaN} : total.mantissa;
    own[1] = total.exponent;
  }

 private:
  const Sums& sums_;
  Real largest_;
};

void sweep(Workspace& work, const Sums& sums);

struct Losses {
  Reduction reduction = Reduction::kNone;
  bool zero_infinity = false;
  Reals result;
  Array<double> weights;  // as in ItemFactors
};

void write_losses(Workspace& work, const Sums& sums, const Losses& out);

struct Gradient : Sums {
  ItemFactors factors;
  Reals out;  // [B, T, V], with contiguous rows
};

// A posterior in fixed point, where the order of a sum does not matter.
using Share = uint64_t;

// One frame of one item.
template <class Real>
class GradientRow {
 public:
  TORCHEXT_HD GradientRow(const Gradient& p, int32_t index, int32_t t)
      : item(p.items[index]), p_(p), index_(index), t_(t), total_(p.total(index)) {
    factor = t < item.frames || item.is_bad ? static_cast<Real>(p.factors(index)) : Real{0};
    if (factor != 0 && item.is_bad) factor = static_cast<Real>(kNaN);
    total_.mantissa = 1 / total_.mantissa;
    if (is_constant() || p.normalisers == nullptr) return;
    shift_ = p.normaliser<Real>(index, t)[0];
    log_sum_ = p.normaliser<Real>(index, t)[1];
  }

  Utterance item;
  Real factor;

  // Then the whole row is the factor.
  TORCHEXT_HD bool is_constant() const { return factor == 0 || std::isnan(factor); }

  TORCHEXT_HD Share share(int32_t u) const {
    const Number before = Number::load<Real>(p_.template value<Real>(false, item, t_, u));
    const Number after = Number::load<Real>(p_.template value<Real>(true, item, t_, u));
    const int64_t exponent = int64_t{before.exponent} + after.exponent - total_.exponent + kShareBits;
    const double share =
        Number::shifted(before.mantissa * after.mantissa * total_.mantissa,
                        static_cast<int32_t>(clamped<int64_t>(exponent, -8, kShareBits + 8)));
    return share >= 1 ? static_cast<Share>(smaller(share, static_cast<double>(kWhole))) : 0;
  }

  // Less than the labels' rounding is nothing.
  TORCHEXT_HD Share share_of_blank(Share of_labels) const {
    constexpr Share kRounding = kWhole >> (sizeof(Real) == sizeof(float) ? 30 : 46);
    const bool possible = p_.scores(index_, t_, p_.blank) - shift_ > -2 * Number::kLargestScore;
    return possible && of_labels < kWhole - kRounding ? kWhole - of_labels : 0;
  }

  TORCHEXT_HD Real softmax(Real logit) const { return exponential((logit - shift_) - log_sum_); }
  TORCHEXT_HD Real entry(Real softmax, Share share) const {
    return factor * (softmax - (static_cast<Real>(share) * (Real{1} / kWhole)));
  }

 private:
  static constexpr int kShareBits = 62;
  static constexpr Share kWhole = Share{1} << kShareBits;

  const Gradient& p_;
  int32_t index_;
  int32_t t_;
  Number total_;  // with the inverse of its mantissa
  Real shift_ = 0;
  Real log_sum_ = 0;
};

void write_gradient(const Gradient& p, Queue queue);

}  // namespace torchext::graph::ctc
