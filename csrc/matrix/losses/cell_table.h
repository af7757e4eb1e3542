// A cell's gradient needs the sum of its entries' weights, with the same bits every time. Sorting would cost
// as much as the rest together, so entries meet in a hash table. The first to reach a cell leads it, and any
// others are added to it in fixed point, in units that suit the cell's largest weight whichever leads.
#pragma once

#include "matrix/losses/losses.h"
#include "parallel/pass.h"

namespace torchext::matrix {

// The entries that came to a cell after its leader, whose weight is `lead`. It starts as zeros.
class alignas(16) Followers {
 public:
  TORCHEXT_DEVICE void announce(double weight) {
    atomic_add(&count_, 1U);
    atomic_max(&exponent_, exponent_of(weight));
  }

  // Once all are announced.
  TORCHEXT_DEVICE void add(double weight, double lead) {
    if (finite(lead)) {
      atomic_add(&units_, units_of(weight, lead));
    } else {
      atomic_or(&units_, infinities_of(weight));
    }
  }

  // Of all the cell's weights.
  TORCHEXT_DEVICE double sum(double lead) const {
    if (count_ == 0) return lead;
    if (finite(lead)) {
      return std::ldexp(static_cast<double>(static_cast<int64_t>(units_ + units_of(lead, lead))),
                        -scale(lead));
    }
    const uint64_t signs = units_ | infinities_of(lead);
    return signs == kPlus ? kInfinity : (signs == kMinus ? -kInfinity : kNaN);
  }

 private:
  static constexpr uint32_t kNotFinite = 2047;
  static constexpr uint64_t kPlus = 1;
  static constexpr uint64_t kMinus = 2;

  // As a float64 stores it: the weight's size is below 2^(exponent - 1022).
  TORCHEXT_DEVICE static uint32_t exponent_of(double weight) {
    return static_cast<uint32_t>(__builtin_bit_cast(uint64_t, weight) >> 52U) & kNotFinite;
  }
  // A NaN counts as both.
  TORCHEXT_DEVICE static uint64_t infinities_of(double weight) {
    return std::isfinite(weight) ? 0 : (weight < 0 ? 0 : kPlus) | (weight > 0 ? 0 : kMinus);
  }
  TORCHEXT_DEVICE uint32_t top(double lead) const { return larger(exponent_, exponent_of(lead)); }
  TORCHEXT_DEVICE bool finite(double lead) const { return top(lead) != kNotFinite; }

  // Weights times 2^scale add up to less than 2^62.
  TORCHEXT_DEVICE int scale(double lead) const {
    return 62 - (static_cast<int>(top(lead)) - 1022) - (static_cast<int>(exponent_of(count_ + 1.0)) - 1022);
  }
  TORCHEXT_DEVICE uint64_t units_of(double weight, double lead) const {
    return static_cast<uint64_t>(std::llrint(std::ldexp(weight, scale(lead))));
  }

  uint64_t
      units_;  // the weights' sum in two's complement, or if any is not finite, the infinities among them
  uint32_t count_;
  uint32_t exponent_;  // the largest
};

struct alignas(16) Record {
  Entries::Entry entry;
  int64_t leader;  // -1 for a bad index
};

// An entry alone in its cell touches one random word, and otherwise only the elements with its own number.
struct CellTable {
  Record* records = nullptr;
  Followers* followers = nullptr;
  uint32_t* slots = nullptr;  // 2^bits of them, mostly 0, or else a leader's number + 1
  int bits = 0;

  static CellTable empty(Workspace& work, int64_t entries) {
    const int bits = bits_for((3 * entries) + 1);
    const auto bytes = static_cast<int64_t>((entries * sizeof(Followers)) + (sizeof(uint32_t) << bits));
    auto* followers = reinterpret_cast<Followers*>(work.allocate<char>(bytes));
    backend::fill_bytes(followers, 0, bytes, work.queue());
    return {work.allocate<Record>(entries), followers, reinterpret_cast<uint32_t*>(followers + entries),
            bits};
  }

  // The longest search sets the time of the pass, so each cell has its own stride, and cells do not cluster.
  TORCHEXT_DEVICE int64_t leader(const Entries& entries, int64_t index, int64_t cell) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15ULL;
    const uint64_t hash = (cell + 1) * kGoldenRatio;
    const uint64_t stride = (hash >> 3U) | 1U;
    for (uint64_t at = hash >> (64 - bits);; at = (at + stride) & ((uint64_t{1} << bits) - 1)) {
      const int64_t other = int64_t{atomic_cas(&slots[at], 0, static_cast<uint32_t>(index + 1))} - 1;
      if (other < 0) return index;
      if (entries.cell(entries.rows(other), entries.columns(other)) == cell) return other;
    }
  }
};

}  // namespace torchext::matrix
