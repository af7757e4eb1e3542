// Non-negative numbers with an exponent of their own. Sums of path weights need the range of logarithms, but
// in this form an addition costs no exp or log.
#pragma once

#include <cstring>

#include "core/portable.h"

namespace torchext::align {

// mantissa * 2^exponent. The exponent is a whole number, or -inf for 0. A NaN lives in the mantissa.
struct Weight {
  double mantissa;
  double exponent;

  static TORCHEXT_HD Weight zero() { return {0, -kInfinity}; }
  static TORCHEXT_HD Weight one() { return {1, 0}; }
  static TORCHEXT_HD Weight from_log2(double value) {
    if (value == -kInfinity) return zero();
    const double whole = std::floor(value);
    return {std::exp2(value - whole), whole};
  }
  TORCHEXT_HD double log2() const { return exponent + std::log2(mantissa); }

  TORCHEXT_HD Weight operator*(const Weight& other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  TORCHEXT_HD Weight operator+(const Weight& other) const {
    const double top = larger(exponent, other.exponent);
    return {(mantissa * scale(exponent - top)) + (other.mantissa * scale(other.exponent - top)), top};
  }
  // The same number with a mantissa from 1 to 2. A few sums and products may pass between two calls.
  TORCHEXT_HD Weight normalised() const {
    uint64_t bits = 0;
    memcpy(&bits, &mantissa, sizeof(bits));
    const int shift = clamped(static_cast<int>((bits >> kFractionBits) & 0x7ffU) - kBias, 0, kFurthest);
    return {mantissa * power_of_two(-shift), exponent + shift};
  }

 private:
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr int kFurthest = 500;  // a term this many bits below another changes nothing

  static TORCHEXT_HD double power_of_two(int power) {
    const uint64_t bits = static_cast<uint64_t>(power + kBias) << kFractionBits;
    double value = 0;
    memcpy(&value, &bits, sizeof(value));
    return value;
  }
  // `difference` is at most 0, or NaN between two zeros.
  static TORCHEXT_HD double scale(double difference) {
    return power_of_two(static_cast<int>(difference > -kFurthest ? difference : -kFurthest));
  }
};

}  // namespace torchext::align
