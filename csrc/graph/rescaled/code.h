// A positive number in 32 bits: float32's precision, less one bit, over four times its range.
//
// A code is a float64 from 2^-511 to 2^513 without its sign, the top bit of its exponent and the last 30 bits
// of its mantissa. Codes sort like their numbers. Nothing underflows: code 0 is kFloor, not zero.
#pragma once

#include <bit>

#include "core/portable.h"

namespace torchext::graph::rescaled {

using Code = uint32_t;

constexpr int kFloorExponent = -511;
constexpr double kFloor = 0x1p-511;
constexpr int kDroppedBits = 30;
constexpr int kMantissaBits = 52;
constexpr int kExponentBias = 1023;
constexpr uint64_t kFloorBits = uint64_t{kExponentBias + kFloorExponent} << kMantissaBits;

TORCHEXT_HD double decode(Code code) {
  return std::bit_cast<double>((uint64_t{code} << kDroppedBits) + kFloorBits);
}

// The nearest code to value + kFloor. What is too large, or NaN, gets the largest.
TORCHEXT_HD Code encode(double value) {
  constexpr uint64_t kHalf = uint64_t{1} << (kDroppedBits - 1);
  const uint64_t code = (std::bit_cast<uint64_t>(value + kFloor) - kFloorBits + kHalf) >> kDroppedBits;
  return static_cast<Code>(smaller<uint64_t>(code, std::numeric_limits<Code>::max()));
}

// The floor of log2.
TORCHEXT_HD int exponent_of(Code code) {
  return static_cast<int>(code >> (kMantissaBits - kDroppedBits)) + kFloorExponent;
}

TORCHEXT_HD double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(kExponentBias + exponent) << kMantissaBits);
}

}  // namespace torchext::graph::rescaled
