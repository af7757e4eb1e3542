// The joiner's hidden values, eight at a time, as every kernel of both passes forms them.
#pragma once

#include "math/exponentials.h"
#include "parallel/run.h"
#include "transducer/joint/joint.h"

namespace torchext::transducer {

constexpr int kOctet = 8;

// Eight neighbours, from a multiple of eight on.
#ifdef __CUDACC__
template <class T>
using Octet = Lanes<T, kOctet>;
#else
template <class T>
struct Octet {
  T values[kOctet] = {};

  T operator[](int e) const { return values[e]; }
  void load(const T* at) { __builtin_memcpy(values, at, sizeof(values)); }
  void store(T* at) const { __builtin_memcpy(at, values, sizeof(values)); }
  static Octet rounded(const T (&from)[kOctet]) {
    Octet octet;
    octet.load(from);
    return octet;
  }
};
#endif

// A unit is dropped if 16 bits of a hash of (seed, item, frame, position, unit) are below a threshold. So the
// mask depends on neither the padding nor the order of the work.
struct Dropout {
  const int64_t* seed = nullptr;  // null for none
  uint32_t threshold = 0;

  // The finaliser of SplitMix64.
  TORCHEXT_DEVICE static uint64_t mixed(uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31U);
  }

  TORCHEXT_DEVICE uint64_t item_key(int32_t item) const {
    return seed == nullptr ? 0 : mixed(static_cast<uint64_t>(*seed) + item);
  }
  TORCHEXT_DEVICE uint64_t key(uint64_t of_item, int32_t frame, int32_t position) const {
    return seed == nullptr ? 0 : mixed(of_item + (static_cast<uint64_t>(frame) << 32U) + position);
  }
  TORCHEXT_DEVICE uint64_t key(const Spot& spot) const {
    return key(item_key(spot.item), spot.frame, spot.position);
  }

  // For units 2 * pair and 2 * pair + 1 of a node.
  TORCHEXT_DEVICE static uint32_t bits(uint64_t key, uint32_t pair) {
    uint32_t x = static_cast<uint32_t>(key) + (pair * 0x9e3779b9U);
    x = (x ^ (x >> 16U)) * 0x7feb352dU;
    x = (x ^ (x >> 15U) ^ static_cast<uint32_t>(key >> 32U)) * 0x846ca68bU;
    return x ^ (x >> 16U);
  }
};

template <class T>
struct Hidden {
  using Real = Wide<T>;

  // Contiguous and aligned, with rows of `size` elements: J and then zeros, up to a multiple of eight or
  // more.
  const T* encoded = nullptr;
  const T* predicted = nullptr;
  int32_t size = 0;
  Activation activation = Activation::kTanh;
  Dropout dropout;
  Real kept = 1;  // 1 / (1 - p)

  TORCHEXT_DEVICE int64_t encoded_row(const Lattices& lattices, const Spot& spot) const {
    return int64_t{(spot.item * lattices.frames) + spot.frame} * size;
  }
  TORCHEXT_DEVICE int64_t predicted_row(const Lattices& lattices, const Spot& spot) const {
    return int64_t{(spot.item * lattices.positions) + spot.position} * size;
  }

  TORCHEXT_DEVICE void activate(const Octet<T>& a, const Octet<T>& b, Real (&values)[kOctet]) const {
    TORCHEXT_UNROLL
    for (int e = 0; e < kOctet; ++e) values[e] = a[e] + b[e];
    if (activation == Activation::kTanh) {
      TORCHEXT_UNROLL
      for (Real& value : values) value = hyperbolic_tangent(value);
    } else {
      TORCHEXT_UNROLL
      for (Real& value : values) value = choose(value < 0, Real{0}, value);  // NaN stays
    }
  }

  TORCHEXT_DEVICE void drop(uint64_t key, int32_t unit, Real (&values)[kOctet]) const {
    if (dropout.seed == nullptr) return;
    TORCHEXT_UNROLL
    for (int e = 0; e < kOctet; e += 2) {
      const uint32_t bits = Dropout::bits(key, (static_cast<uint32_t>(unit) / 2) + (e / 2));
      values[e] *= choose((bits & 0xffffU) < dropout.threshold, Real{0}, kept);
      values[e + 1] *= choose((bits >> 16U) < dropout.threshold, Real{0}, kept);
    }
  }

  // `a` and `b` are the two inputs from `unit` on, in either order.
  TORCHEXT_DEVICE Octet<T> values(const Octet<T>& a, const Octet<T>& b, uint64_t key, int32_t unit) const {
    Real found[kOctet];
    activate(a, b, found);
    drop(key, unit, found);
    return Octet<T>::rounded(found);
  }

  // The derivatives of those values by either input.
  TORCHEXT_DEVICE void slopes(const Octet<T>& a, const Octet<T>& b, uint64_t key, int32_t unit,
                              Real (&found)[kOctet]) const {
    activate(a, b, found);
    const bool is_tanh = activation == Activation::kTanh;
    TORCHEXT_UNROLL
    for (Real& value : found)
      value = choose(is_tanh, 1 - (value * value), choose(value > 0, Real{1}, Real{0}));
    drop(key, unit, found);
  }
};

}  // namespace torchext::transducer
