// exp and tanh without branches, so that CPU loops vectorise and GPU threads stay together. In float32 the
// relative error is about 1e-6 at worst; float64 goes to the standard library.
#pragma once

#include <bit>
#include <initializer_list>
#include <numbers>
#include <type_traits>

#include "core/portable.h"

namespace torchext {

template <class Real>
constexpr Real kLog2E = std::numbers::log2e_v<Real>;

// condition ? a : b. GCC does not vectorise that expression while floating point may trap.
template <class Real>
TORCHEXT_HD Real choose(bool condition, Real a, Real b) {
#ifdef __CUDA_ARCH__
  return condition ? a : b;
#else
  using Bits = std::conditional_t<sizeof(Real) == sizeof(uint32_t), uint32_t, uint64_t>;
  const Bits mask = Bits{0} - static_cast<Bits>(condition);
  return std::bit_cast<Real>((std::bit_cast<Bits>(a) & mask) | (std::bit_cast<Bits>(b) & ~mask));
#endif
}

TORCHEXT_HD double power_of_two(double x) { return ::exp2(x); }

// Results too small for a normal float32 may be 0.
TORCHEXT_HD float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));  // the instruction behind exp2f: 2 ulp
  return result;
#else
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  x = choose(x < -127.0F, -127.0F, choose(x > 128.0F, 128.0F, x));
  const float rounded = x + kRounder;
  const float r = (x - (rounded - kRounder)) * kLn2;
  float series = 1.0F / 720;
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) series = (series * r) + term;
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127U) << 23U);
#endif
}

template <class Real>
TORCHEXT_HD Real exponential(Real x) {
  return power_of_two(x * kLog2E<Real>);
}

TORCHEXT_HD double hyperbolic_tangent(double x) { return ::tanh(x); }

// tanh(x), given exp(2x) + 1. Its error is small beside 1, not beside a result near 0.
TORCHEXT_HD float tanh_from(float denominator) {
#ifdef __CUDA_ARCH__
  float reciprocal = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(denominator));  // 1 ulp
  return fmaf(-2.0F, reciprocal, 1.0F);
#else
  return 1.0F - (2.0F / denominator);
#endif
}

TORCHEXT_HD float hyperbolic_tangent(float x) {
  constexpr float kSeriesBelow = 0.15F;  // where three terms of the series are the more accurate
  const float square = x * x;
  const float series = x + ((x * square) * ((square * (2.0F / 15)) - (1.0F / 3)));
  const float quotient = tanh_from(power_of_two(x * (2 * kLog2E<float>)) + 1.0F);
  return choose(square < kSeriesBelow * kSeriesBelow, series, quotient);
}

}  // namespace torchext
