// A few neighbouring elements in one GPU thread's registers, moved by one instruction where memory allows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/views.h"
#include "parallel/team.cuh"

namespace torchext {

// Bits 0 to count - 1, for any count up to 31.
TORCHEXT_DEVICE uint32_t low_bits(int count) { return (1U << larger(count, 0)) - 1; }

TORCHEXT_DEVICE bool has_bit(uint32_t bits, int which) { return (bits & (1U << which)) != 0; }

// An assignment may be split into 32-bit stores.
TORCHEXT_DEVICE void store_move(uint4* at, const uint4& words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words.x), "r"(words.y), "r"(words.z),
               "r"(words.w));
}
TORCHEXT_DEVICE void store_move(uint2* at, const uint2& words) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(at), "r"(words.x), "r"(words.y));
}

// Half-precision elements stay packed in pairs until they are used.
template <class T, int kSize>
struct alignas(smaller<size_t>(sizeof(T) * kSize, 16)) Lanes {
  static constexpr bool kPacked = sizeof(T) == 2;
  static constexpr int kWords = kPacked ? kSize / 2 : kSize;
  static constexpr uint32_t kAll = (1U << kSize) - 1;

  std::conditional_t<kPacked, uint32_t, T> words[kWords] = {};

  TORCHEXT_DEVICE Wide<T> operator[](int j) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(j % 2 == 0 ? words[j / 2] << 16U : words[j / 2] & 0xffff0000U);
    } else if constexpr (kPacked) {
      return __half2float(__ushort_as_half(half_word(j)));
    } else {
      return words[j];
    }
  }

  TORCHEXT_DEVICE static Lanes rounded(const Wide<T> (&values)[kSize]) {
    Lanes lanes;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPacked) {
        lanes.words[i] = pack(values[2 * i], values[(2 * i) + 1]);
      } else {
        lanes.words[i] = values[i];
      }
    }
    return lanes;
  }

  // Whether one instruction can move all the elements.
  TORCHEXT_DEVICE static bool fits(const T* at, int64_t stride = 1) {
    return stride == 1 && reinterpret_cast<uintptr_t>(at) % alignof(Lanes) == 0;
  }

  // The two that need fits().
  TORCHEXT_DEVICE void load(const T* at) {
#pragma unroll
    for (int i = 0; i < kMoves; ++i) put(i, __ldg(reinterpret_cast<const Move*>(at) + i));
  }
  TORCHEXT_DEVICE void store(T* at) const {
#pragma unroll
    for (int i = 0; i < kMoves; ++i) store_move(reinterpret_cast<Move*>(at) + i, take(i));
  }

  // Element j becomes at[j * stride] if bit j is set. It must have been 0.
  TORCHEXT_DEVICE void gather(const T* at, int64_t stride, uint32_t bits) {
    asm volatile("" : "+l"(stride));
    gather_elements(at, stride, bits);
  }
  TORCHEXT_DEVICE void gather(const T* at, uint32_t bits) { gather_elements(at, 1, bits); }

  // Writes at[j] if bit j is set.
  TORCHEXT_DEVICE void scatter(T* at, uint32_t bits) const {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (!has_bit(bits, j)) continue;
      if constexpr (kPacked) {
        at[j].x = half_word(j);
      } else {
        at[j] = words[j];
      }
    }
  }

  // Element j becomes `fill` unless bit j is set.
  TORCHEXT_DEVICE void fill_others(uint32_t bits, Wide<T> fill) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPacked) {
        // The product moves the pair's second bit to bit 16.
        const uint32_t kept = ((((bits >> (2 * i)) & 3U) * 0x8001U) & 0x10001U) * 0xffffU;
        words[i] = (words[i] & kept) | (pack(fill, fill) & ~kept);
      } else {
        words[i] = has_bit(bits, i) ? words[i] : fill;
      }
    }
  }

  // The same elements, in a way that stops the compiler from keeping them unpacked between two uses.
  TORCHEXT_DEVICE Lanes afresh() const {
    Lanes lanes = *this;
    if constexpr (kPacked) {
#pragma unroll
      for (uint32_t& word : lanes.words) asm volatile("" : "+r"(word));
    }
    return lanes;
  }

 private:
  using Move = std::conditional_t<sizeof(T) * kSize >= sizeof(uint4), uint4, uint2>;
  static constexpr int kMoves = sizeof(T) * kSize / sizeof(Move);

  TORCHEXT_DEVICE void gather_elements(const T* at, int64_t stride, uint32_t bits) {
    asm volatile("" : "+l"(at), "+r"(bits));  // or this rare path's set-up moves to the common one
#pragma unroll
    for (int j = 0; j < kSize; ++j, at += stride) {
      if (!has_bit(bits, j)) continue;
      if constexpr (kPacked) {
        words[j / 2] |= uint32_t{__ldg(&at->x)} << (16 * (j % 2));
      } else {
        words[j] = __ldg(at);
      }
    }
  }

  TORCHEXT_DEVICE static uint32_t pack(float low, float high) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __builtin_bit_cast(uint32_t, __nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
    } else {
      return __builtin_bit_cast(uint32_t, __half2_raw(__floats2half2_rn(low, high)));
    }
  }
  TORCHEXT_DEVICE uint16_t half_word(int j) const {
    return static_cast<uint16_t>(words[j / 2] >> (16 * (j % 2)));
  }
  TORCHEXT_DEVICE void put(int i, const Move& move) {
    memcpy(&words[i * (kWords / kMoves)], &move, sizeof(Move));
  }
  TORCHEXT_DEVICE Move take(int i) const {
    Move move;
    memcpy(&move, &words[i * (kWords / kMoves)], sizeof(Move));
    return move;
  }
};

// Calls body(view.data), as a pointer to the view's dtype, which must be one that accumulates in Real.
// Small operands go through this, so that kernels multiply only by the dtype of the large one.
template <class Real, class Body>
TORCHEXT_DEVICE void with_elements(const Strided& view, const Body& body) {
  if (std::is_same_v<Real, double> || view.dtype == DType::kFloat32) {
    body(static_cast<Real*>(view.data));
  } else if constexpr (std::is_same_v<Real, float>) {
    if (view.dtype == DType::kBFloat16) {
      body(static_cast<BFloat16*>(view.data));
    } else {
      body(static_cast<Half*>(view.data));
    }
  }
}

}  // namespace torchext
