// One GPU thread's share of a row.
#pragma once

#include "parallel/extent.h"
#include "parallel/lanes.cuh"

namespace torchext {

// Columns of a [width] tensor, fetched where they are used: they stay in the L1 cache.
template <class Real>
struct ColumnOperand {
  const Reals* view;
  Real fallback;
};

// kSlots packets of 16 bytes, which start at column `origin` and lie `step` columns apart. Packets are
// aligned with the output, so the first slot may start before column 0.
//
// In half precision a thread has time for only some twenty instructions an element. So no element is tested
// on the common path: whole packets move first, and a branch that few threads take mends the others.
template <class T, int kSlots>
class Tile {
 public:
  using Real = Wide<T>;
  static constexpr int kSize = Packet<T>::kSize;
  using Slot = Lanes<T, kSize>;
  struct Held {
    Slot slots[kSlots];
  };

  struct Columns : ColumnOperand<Real> {
    const void* at;
    uint32_t direct;  // the packets that can be loaded whole
  };

  // The tile covers no column from `end` on.
  TORCHEXT_DEVICE Tile(int64_t origin, int step, int64_t end) : origin_(origin), step_(step) {
    inside_ = below(end);
    valid_ = inside_;
    whole_ = whole_packets(inside_);
  }

  // A tile that lies wholly among valid columns. The compiler then drops every test.
  TORCHEXT_DEVICE Tile(int64_t origin, int step)
      : origin_(origin), step_(step), inside_(kEvery), whole_(kEvery), valid_(kEvery) {}

  TORCHEXT_DEVICE void restrict_to(const Extent& extent) {
    valid_ = inside_ & below(extent.length);
    if (extent.mask != nullptr) valid_ &= mask_bits(extent.mask, extent.mask_stride);
  }

  TORCHEXT_DEVICE uint32_t inside(int k) const { return of(inside_, k); }
  TORCHEXT_DEVICE uint32_t valid(int k) const { return of(valid_, k); }

  TORCHEXT_DEVICE bool ragged() const { return inside_ != whole_; }

  // Packets with nothing valid are not read. With `margins`, those at the row's ends are read whole.
  TORCHEXT_DEVICE Held load(const T* row, int64_t stride, bool margins = false) const {
    const T* at = row + (origin_ * stride);
    const uint32_t readable = margins ? kEvery : whole_;
    const uint32_t direct = Slot::fits(at, stride) ? readable : 0;
    Held held;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      if (of(valid_ & direct, k) != 0) held.slots[k].load(at + (k * step_));
    }
    if (const uint32_t rest = valid_ & ~direct; rest != 0) [[unlikely]] {
#pragma unroll
      for (int k = 0; k < kSlots; ++k) {
        if (of(rest, k) != 0) held.slots[k].gather(at, stride, of(rest, k));
        at += step_ * stride;
      }
    }
    return held;
  }

  TORCHEXT_DEVICE Columns columns(const ColumnOperand<Real>& operand) const {
    const Reals& view = *operand.view;
    const bool stored = view.dtype == dtype_of<T>();
    const auto* at =
        reinterpret_cast<const T*>(static_cast<const char*>(view.data) +
                                   (origin_ * static_cast<int>(stored ? sizeof(T) : sizeof(Real))));
    Columns columns{operand, at, Slot::fits(at) ? whole_ : 0};
    asm volatile("" : "+l"(columns.at), "+r"(columns.direct));  // or each packet works them out again
    return columns;
  }

  // Puts `fill` wherever `held` is not valid.
  TORCHEXT_DEVICE void pad(Held& held, Real fill) const {
    if (valid_ == kEvery) return;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      if (valid(k) != Slot::kAll) held.slots[k].fill_others(valid(k), fill);
    }
  }

  // Calls visit(slot, element, operands' values...) for each element, valid or not.
  template <class Visit, class... Operands>
  TORCHEXT_DEVICE void visit(const Visit& visit, const Operands&... operands) const {
#pragma unroll
    for (int k = 0; k < kSlots; ++k) visit_slot(k, visit, fetch<sizeof...(Operands)>(operands, k)...);
  }

  // With kPadded every element takes part, and otherwise those inside the row.
  template <bool kPadded, class Value, class Combine, class F, class... Operands>
  TORCHEXT_DEVICE Value reduce(Value identity, const Combine& combine, const F& f,
                               const Operands&... operands) const {
    Value total = identity;
    Value part = identity;
    const auto add_packets = [&](int k, int j, auto... values) {
      part = j == 0 ? f(values...) : combine(part, f(values...));
      if (j == kSize - 1 && (kPadded || of(whole_, k) != 0)) total = combine(total, part);
    };
    visit(add_packets, operands...);
    if constexpr (!kPadded) {
      if (const uint32_t rest = inside_ & ~whole_; rest != 0) [[unlikely]] {
        const auto add_rest = [&](int k, int j, auto... values) {
          if (has_bit(rest, (k * kSize) + j)) total = combine(total, f(values...));
        };
        visit(add_rest, operands...);
      }
    }
    return total;
  }

  template <class F, class... Operands>
  TORCHEXT_DEVICE Held map(const F& f, const Operands&... operands) const {
    Held held;
    Real results[kSize];
    const auto compute = [&](int k, int j, auto... values) {
      results[j] = f(values...);
      if (j == kSize - 1) held.slots[k] = Slot::rounded(results);
    };
    visit(compute, operands...);
    return held;
  }

  TORCHEXT_DEVICE void store(const Held& held, T* row) const {
    T* at = row + origin_;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      if (of(whole_, k) != 0) held.slots[k].store(at + (k * step_));
    }
    if (const uint32_t rest = inside_ & ~whole_; rest != 0) [[unlikely]] {
#pragma unroll
      for (int k = 0; k < kSlots; ++k) held.slots[k].scatter(at + (k * step_), of(rest, k));
    }
  }

 private:
  static_assert(kSlots * kSize <= 32, "a tile has one bit for each element");
  static constexpr uint32_t kEvery = ~0U >> (32 - (kSlots * kSize));

  TORCHEXT_DEVICE static uint32_t of(uint32_t bits, int k) { return (bits >> (k * kSize)) & Slot::kAll; }

  TORCHEXT_DEVICE static uint32_t whole_packets(uint32_t bits) {
    constexpr uint32_t kFirsts = kEvery / Slot::kAll;
    return (bits & (bits >> (kSize - 1)) & kFirsts) * Slot::kAll;  // a packet's bits are one run
  }

  // The elements in columns [0, end).
  TORCHEXT_DEVICE uint32_t below(int64_t end) const {
    const int left = static_cast<int>(clamped<int64_t>(end - origin_, 0, int64_t{1} << 30));
    uint32_t bits = 0;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) bits |= low_bits(smaller(left - (k * step_), kSize)) << (k * kSize);
    return origin_ < 0 ? bits & ~low_bits(smaller(static_cast<int>(-origin_), kSize)) : bits;
  }

  TORCHEXT_DEVICE uint32_t mask_bits(const uint8_t* mask, int64_t stride) const {
    constexpr int kBytes = sizeof(uint32_t);
    const uint8_t* at = mask + (origin_ * stride);
    uint32_t set = 0;
    uint32_t rest = inside_;
    if (kSize >= kBytes && stride == 1 && reinterpret_cast<uintptr_t>(at) % kBytes == 0) {
      rest &= ~whole_;
#pragma unroll
      for (int i = 0; i < kSlots * kSize; i += kBytes) {
        const auto* word = reinterpret_cast<const uint32_t*>(at + (int64_t{i / kSize} * step_) + (i % kSize));
        const uint32_t ones = __vsetne4(has_bit(whole_, i) ? __ldg(word) : 0, 0);
        set |= ((ones * 0x01020408U) >> 24U) << i;  // the product gathers a bit from each byte
      }
    }
    if (rest == 0) return set;
#pragma unroll 1
    for (int k = 0; k < kSlots; ++k) {
      const uint8_t* byte = at + (stride * step_ * k);
      uint32_t bits = 0;
#pragma unroll
      for (int j = 0; j < kSize; ++j, byte += stride) {
        bits |= (has_bit(of(rest, k), j) && __ldg(byte) != 0) ? 1U << j : 0;
      }
      set |= bits << (k * kSize);
    }
    return set;
  }

  // One operand may stay unpacked from pass to pass. Several would not fit in the registers.
  template <int kOperands>
  TORCHEXT_DEVICE static Slot fetch(const Held& held, int k) {
    return kOperands > 1 ? held.slots[k].afresh() : held.slots[k];
  }

  template <int kOperands>
  TORCHEXT_DEVICE Lanes<Real, kSize> fetch(const Columns& operand, int k) const {
    Lanes<Real, kSize> lanes;
    if (operand.view->dtype == dtype_of<T>()) {
      const Slot slot = fetch_as<T>(operand, k);
#pragma unroll
      for (int j = 0; j < kSize; ++j) lanes.words[j] = slot[j];
    } else if (sizeof(T) == 2 && operand.view->given) {
      lanes = fetch_as<Real>(operand, k);
    } else {
      lanes.fill_others(0, operand.fallback);
    }
    return lanes;
  }

  template <class Stored>
  TORCHEXT_DEVICE Lanes<Stored, kSize> fetch_as(const Columns& operand, int k) const {
    const Stored* at = static_cast<const Stored*>(operand.at) + (k * step_);
    Lanes<Stored, kSize> lanes;
    if (of(operand.direct, k) != 0) [[likely]] {
      lanes.load(at);
    } else {
      lanes.gather(at, inside(k));
    }
    return lanes;
  }

  template <class Visit, class... Slots>
  TORCHEXT_DEVICE static void visit_slot(int k, const Visit& visit, const Slots&... slots) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) visit(k, j, slots[j]...);
  }

  int64_t origin_;
  int step_;
  uint32_t inside_ = 0;
  uint32_t whole_ = 0;  // the packets that lie wholly inside
  uint32_t valid_ = 0;
};

}  // namespace torchext
