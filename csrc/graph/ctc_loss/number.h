// Probabilities with an exponent of their own. They have the range of logs, but a sum needs no exp or log,
// and rounds as float64 does however small it is. Unlike align's, the exponent is an integer, so that the
// arithmetic is short, and a stored one can take 8 bytes.
#pragma once

#include <bit>
#include <numbers>

#include "math/exponentials.h"

namespace torchext::graph::ctc {

// mantissa * 2^exponent. The mantissa is positive, and near 1. There is no true zero: what falls below
// 2^(-2 * kLimit) gets kZero, from where no factor up to 2^kLimit lifts it.
struct alignas(16) Number {
  static constexpr int32_t kLimit = 1 << 28;
  static constexpr int32_t kZero = 1 - (4 * kLimit);
  // kLimit, in nats.
  static constexpr double kLargestScore = kLimit * std::numbers::ln2;

  double mantissa = 1;
  int32_t exponent = kZero;

  TORCHEXT_HD static Number one() { return {1, 0}; }

  TORCHEXT_HD static Number one_of(bool first, const Number& a, const Number& b) {
    return {choose(first, a.mantissa, b.mantissa), choose(first, a.exponent, b.exponent)};
  }

  // The score is at most kLargestScore. NaN gives zero.
  template <class Real>
  TORCHEXT_HD static Number exp(Real score) {
    constexpr Real kLog2ERest = sizeof(Real) == sizeof(float) ? 1.925963033500011e-8 : 2.0355273740931033e-17;
    const bool counts = score > static_cast<Real>(-2 * kLargestScore);
    const Real x = choose(counts, score, Real{0});
    const Real whole = std::rint(x * kLog2E<Real>);
    return {power_of_two(std::fma(x, kLog2ERest, std::fma(x, kLog2E<Real>, -whole))),
            choose(counts, static_cast<int32_t>(whole), kZero)};
  }

  // -inf beyond the limit, within which both directions of a sweep keep the same paths.
  TORCHEXT_HD double log() const {
    return exponent < -kLimit ? -kInfinity : std::log(mantissa) + (exponent * std::numbers::ln2);
  }

  TORCHEXT_HD friend Number operator+(const Number& a, const Number& b) {
    constexpr int32_t kFurthest = -64;  // a term this many bits below another changes nothing
    const int32_t top = larger(a.exponent, b.exponent);
    return {shifted(a.mantissa, larger(a.exponent - top, kFurthest)) +
                shifted(b.mantissa, larger(b.exponent - top, kFurthest)),
            top};
  }

  TORCHEXT_HD friend Number operator*(const Number& a, const Number& b) {
    const int32_t exponent = a.exponent + b.exponent;
    const Number product = Number{a.mantissa * b.mantissa, 0}.normalised();
    return {product.mantissa,
            choose(exponent < -2 * kLimit, kZero, larger(exponent, kZero) + product.exponent)};
  }

  // With a mantissa from 1 to 2.
  TORCHEXT_HD Number normalised() const {
    const int32_t excess = static_cast<int32_t>(std::bit_cast<uint64_t>(mantissa) >> kFractionBits) - kBias;
    return {shifted(mantissa, -excess), exponent + excess};
  }

  // In memory a number is 64-bit words: two for float64 scores, and otherwise one, with 32 bits of fraction.
  template <class Real>
  static constexpr int kWords = std::is_same_v<Real, double> ? 2 : 1;

  template <class Real>
  TORCHEXT_HD void store(uint64_t* words) const {
    const Number own = normalised();
    const auto bits = std::bit_cast<uint64_t>(own.mantissa);
    if constexpr (kWords<Real> == 2) words[1] = bits;
    words[0] =
        (uint64_t{static_cast<uint32_t>(own.exponent)} << 32) | static_cast<uint32_t>(bits >> kDropped);
  }

  template <class Real>
  TORCHEXT_HD static Number load(const uint64_t* words) {
    uint64_t bits =
        (uint64_t{kBias} << kFractionBits) | (uint64_t{static_cast<uint32_t>(words[0])} << kDropped);
    if constexpr (kWords<Real> == 2) bits = words[1];
    return {std::bit_cast<double>(bits), static_cast<int32_t>(words[0] >> 32)};
  }

  // value * 2^by, which must stay a normal number.
  TORCHEXT_HD static double shifted(double value, int32_t by) {
    const uint32_t high = static_cast<uint32_t>(by) << (kFractionBits - 32);
    return std::bit_cast<double>(std::bit_cast<uint64_t>(value) + (uint64_t{high} << 32));
  }

 private:
  static constexpr int kFractionBits = 52;
  static constexpr int kDropped = kFractionBits - 32;
  static constexpr int32_t kBias = 1023;
};

}  // namespace torchext::graph::ctc
