#include "parallel/lines_cpu.h"

namespace torchext {
namespace {

// static_cast<T>(x), but for bfloat16 without the branch that stops a loop from vectorising.
template <class T>
T rounded(Wide<T> x) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = std::bit_cast<uint32_t>(choose(std::isnan(x), static_cast<float>(kNaN), x));
    const uint32_t nearest_even = bits + 0x7fffU + ((bits >> 16U) & 1U);
    return {static_cast<uint16_t>(nearest_even >> 16U), BFloat16::from_bits()};
  } else {
    return static_cast<T>(x);
  }
}

}  // namespace

template <class Real>
void widen(const Strided& view, int64_t offset, int64_t stride, int64_t count, Real* to) {
  dispatch_floating(view.dtype, [&]<class T>() {
    const T* from = static_cast<const T*>(view.data) + offset;
    const auto copy = [=](int64_t step) {
      for (int64_t i = 0; i < count; ++i) to[i] = static_cast<Real>(static_cast<Wide<T>>(from[i * step]));
    };
    if (stride == 1) {
      vectorised([=] { copy(1); });
    } else {
      copy(stride);
    }
  });
}

template <class Real>
void narrow(const Real* from, int64_t count, const Strided& view, int64_t offset) {
  dispatch_floating(view.dtype, [&]<class T>() {
    T* to = static_cast<T*>(view.data) + offset;
    vectorised([=] {
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (sizeof(T) == 2) {
          to[i].x = rounded<T>(static_cast<Wide<T>>(from[i])).x;
        } else {
          to[i] = static_cast<T>(from[i]);
        }
      }
    });
  });
}

template void widen(const Strided&, int64_t, int64_t, int64_t, float*);
template void widen(const Strided&, int64_t, int64_t, int64_t, double*);
template void narrow(const float*, int64_t, const Strided&, int64_t);
template void narrow(const double*, int64_t, const Strided&, int64_t);

}  // namespace torchext
