// The products read and write their rows in packets of 16 bytes, a lane's widest access.
#pragma once

#include <cuda_fp16.h>

#include "lattice/projection/projection.h"
#include "parallel/pass.h"

namespace torchext::lattice::projection {

constexpr int kThreads = 256;

// A packet's values, in the type that they are summed in.
template <class T>
struct alignas(16) Unpacked {
  using Real = Wide<T>;
  static constexpr int kSize = Packet<T>::kSize;
  Real values[kSize];

  TORCHEXT_DEVICE static Unpacked of(const uint4& bits) {
    Unpacked result;
    if constexpr (sizeof(T) == 2) {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const uint32_t word = words[i / 2];
        if constexpr (std::is_same_v<T, BFloat16>) {
          result.values[i] = __uint_as_float(i % 2 == 0 ? word << 16U : word & 0xffff0000U);
        } else {
          const auto pair = __builtin_bit_cast(__half2_raw, word);
          result.values[i] = i % 2 == 0 ? __low2float(pair) : __high2float(pair);
        }
      }
    } else {
      memcpy(result.values, &bits, sizeof(bits));
    }
    return result;
  }

  TORCHEXT_DEVICE void add(Real scale, const uint4& bits) {
    const Unpacked other = of(bits);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += scale * other.values[i];
  }

  TORCHEXT_DEVICE uint4 packed() const {
    Packet<T> packet;
#pragma unroll
    for (int i = 0; i < kSize; ++i) packet.values[i] = static_cast<T>(values[i]);
    uint4 bits;
    memcpy(&bits, &packet, sizeof(bits));
    return bits;
  }
};

// A contiguous gradient. Columns beyond its width are dropped.
template <class T>
struct Result {
  T* data;
  int64_t width;

  TORCHEXT_DEVICE void set(int64_t row, int64_t column, Wide<T> value) const {
    if (column < width) data[(row * width) + column] = static_cast<T>(value);
  }
  TORCHEXT_DEVICE void set(int64_t row, int64_t column, const Unpacked<T>& sum) const {
    if (width % Packet<T>::kSize == 0) {
      if (column < width) *reinterpret_cast<uint4*>(data + (row * width) + column) = sum.packed();
    } else {
#pragma unroll
      for (int i = 0; i < Packet<T>::kSize; ++i) set(row, column + i, sum.values[i]);
    }
  }
};

TORCHEXT_DEVICE uint4 load_if(bool wanted, const uint4* from, const uint4& otherwise = {}) {
  uint4 bits = otherwise;
  if (wanted) bits = __ldg(from);
  return bits;
}

// A [B, T, D] view whose rows are whole, aligned packets: itself, or a copy that is padded with zeros.
template <class T>
Reals in_packets(Workspace& work, const Reals& view) {
  constexpr int kSize = Packet<T>::kSize;
  const auto whole = [&](int dim) { return view.sizes[dim] <= 1 || view.strides[dim] % kSize == 0; };
  if (view.strides[2] == 1 && view.sizes[2] % kSize == 0 && whole(0) && whole(1) &&
      reinterpret_cast<uintptr_t>(view.data) % sizeof(Packet<T>) == 0) {
    return view;
  }
  const int64_t frames = view.sizes[1];
  const int64_t packets = divide_up(view.sizes[2], kSize);
  auto* copy = work.allocate<Packet<T>>(view.sizes[0] * frames * packets);
  // Neighbouring threads read neighbouring elements of a transposed tensor.
  const bool transposed = view.strides[1] == 1;
  for_each(
      TORCHEXT_LAMBDA(int64_t index) {
        const int64_t item = index / (frames * packets);
        const int64_t rest = index % (frames * packets);
        const int64_t t = transposed ? rest % frames : rest / packets;
        const int64_t own = transposed ? rest / frames : rest % packets;
        Packet<T> packet;
        TORCHEXT_UNROLL
        for (int i = 0; i < kSize; ++i) {
          const int64_t column = (own * kSize) + i;
          packet.values[i] = column < view.sizes[2] ? *view.at<T>(item, t, column) : static_cast<T>(0.0F);
        }
        copy[(((item * frames) + t) * packets) + own] = packet;
      },
      view.sizes[0] * frames * packets, work.queue());
  Reals result = view;
  result.data = copy;
  result.strides[0] = frames * packets * kSize;
  result.strides[1] = packets * kSize;
  result.strides[2] = 1;
  return result;
}

template <class T>
Layer in_packets(Workspace& work, Layer layer, bool hidden, bool weight) {
  if (hidden) layer.hidden = in_packets<T>(work, layer.hidden);
  if (!weight) return layer;
  Reals& own = layer.weight;
  const Reals copy = in_packets<T>(
      work,
      {{own.data, own.dtype, true, {1, own.sizes[0], own.sizes[1]}, {0, own.strides[0], own.strides[1]}}});
  own.data = copy.data;
  own.strides[0] = copy.strides[1];
  return layer;
}

template <class T>
TORCHEXT_HD int packets_of(const Layer& layer) {
  return static_cast<int>(divide_up(layer.width(), Packet<T>::kSize));
}

}  // namespace torchext::lattice::projection
