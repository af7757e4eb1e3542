// sum over entries of weight * log(probs[row, column]), and the sum of the weights.
//
// A cell's gradient needs the sum of its entries' weights, with the same bits every time. Sorting would cost
// as much as the rest together, so entries meet in a hash table. The first to reach a cell leads it, and any
// others are added to it in fixed point, in units that suit the cell's largest weight whichever leads.
#pragma once

#include "math/semiring.h"
#include "matrix/atomics.h"

namespace torchext::matrix {

enum SparseFault : int8_t { kBadRow = 1, kBadColumn };

struct Entries {
  Reals probs;
  Indices rows;
  Indices columns;
  Reals weights;
  FaultLog faults;

  struct Entry {
    int64_t cell;  // its number, or -1 for a bad index
    double probability;
    double weight;
  };

  TORCHEXT_HD int64_t cell(int64_t row, int64_t column) const { return (row * probs.sizes[1]) + column; }

  TORCHEXT_HD Entry read(int64_t entry) const {
    const int64_t row = rows(entry);
    const int64_t column = columns(entry);
    const double weight = weights(entry);
    const bool good_row = in_range(row, probs.sizes[0]);
    if (good_row && in_range(column, probs.sizes[1])) return {cell(row, column), probs(row, column), weight};
    faults.report(good_row ? kBadColumn : kBadRow, entry, 0, good_row ? column : row);
    return {-1, kNaN, weight};
  }

  // 0 * log 0 is 0.
  TORCHEXT_HD Weight operator()(int64_t entry) const {
    const auto [number, p, weight] = read(entry);
    return {weight == 0 && p == 0 ? 0 : weight * std::log(p), weight};
  }
};

// The entries that came to a cell after its leader, whose weight is `lead`. It starts as zeros.
class alignas(16) Followers {
 public:
  TORCHEXT_STEP void announce(double weight) {
    add_to(count_, 1U);
    raise_to(exponent_, exponent_of(weight));
  }

  // Once all are announced.
  TORCHEXT_STEP void add(double weight, double lead) {
    if (finite(lead)) {
      add_to(units_, units_of(weight, lead));
    } else {
      set_bits(units_, infinities_of(weight));
    }
  }

  // Of all the cell's weights.
  TORCHEXT_STEP double sum(double lead) const {
    if (count_ == 0) return lead;
    if (finite(lead)) {
      return std::ldexp(static_cast<double>(static_cast<int64_t>(units_ + units_of(lead, lead))),
                        -scale(lead));
    }
    const Word signs = units_ | infinities_of(lead);
    return signs == kPlus ? kInfinity : (signs == kMinus ? -kInfinity : kNaN);
  }

 private:
  static constexpr uint32_t kNotFinite = 2047;
  static constexpr Word kPlus = 1;
  static constexpr Word kMinus = 2;

  // As a float64 stores it: the weight's size is below 2^(exponent - 1022).
  TORCHEXT_STEP static uint32_t exponent_of(double weight) {
    return static_cast<uint32_t>(__builtin_bit_cast(Word, weight) >> 52U) & kNotFinite;
  }
  // A NaN counts as both.
  TORCHEXT_STEP static Word infinities_of(double weight) {
    return std::isfinite(weight) ? 0 : (weight < 0 ? 0 : kPlus) | (weight > 0 ? 0 : kMinus);
  }
  TORCHEXT_STEP uint32_t top(double lead) const { return larger(exponent_, exponent_of(lead)); }
  TORCHEXT_STEP bool finite(double lead) const { return top(lead) != kNotFinite; }

  // Weights times 2^scale add up to less than 2^62.
  TORCHEXT_STEP int scale(double lead) const {
    return 62 - (static_cast<int>(top(lead)) - 1022) - (static_cast<int>(exponent_of(count_ + 1.0)) - 1022);
  }
  TORCHEXT_STEP Word units_of(double weight, double lead) const {
    return static_cast<Word>(std::llrint(std::ldexp(weight, scale(lead))));
  }

  Word units_;  // the weights' sum in two's complement, or if any is not finite, the infinities among them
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

  // The longest search sets the time of the pass, so each cell has its own stride, and cells do not cluster.
  TORCHEXT_STEP int64_t leader(const Entries& entries, int64_t index, int64_t cell) const {
    constexpr Word kGoldenRatio = 0x9e3779b97f4a7c15ULL;
    const Word hash = (cell + 1) * kGoldenRatio;
    const Word stride = (hash >> 3U) | 1U;
    for (Word at = hash >> (64 - bits);; at = (at + stride) & ((Word{1} << bits) - 1)) {
      const int64_t other = int64_t{swap_if(slots[at], 0, static_cast<uint32_t>(index + 1))} - 1;
      if (other < 0) return index;
      if (entries.cell(entries.rows(other), entries.columns(other)) == cell) return other;
    }
  }
};

// An incoming gradient, which is not given for a result that nobody used.
TORCHEXT_HD double incoming(const Reals& grad) { return grad.given ? grad(0) : 0; }

// The first of three passes over the entries. Without a table it gives only the weights' gradient.
struct MeetEntries {
  Entries entries;
  CellTable table;
  Reals grad_sum;
  Reals grad_total;
  Reals grad_weights;

  TORCHEXT_STEP void operator()(int64_t index) const {
    const Entries::Entry entry = entries.read(index);
    if (table.slots != nullptr) {
      const int64_t leader = entry.cell < 0 ? -1 : table.leader(entries, index, entry.cell);
      table.records[index] = {entry, leader};
      if (leader >= 0 && leader != index) table.followers[leader].announce(entry.weight);
    }
    const double grad = incoming(grad_sum);
    const double own = grad == 0 && entry.cell >= 0 ? 0 : grad * std::log(entry.probability);
    grad_weights.set(index, own + incoming(grad_total));
  }
};

struct AddFollowers {
  CellTable table;

  TORCHEXT_STEP void operator()(int64_t index) const {
    const int64_t leader = table.records[index].leader;
    if (leader < 0 || leader == index) return;
    table.followers[leader].add(table.records[index].entry.weight, table.records[leader].entry.weight);
  }
};

// Once the gradient is zeros.
struct WriteCells {
  CellTable table;
  Reals grad_sum;
  Reals grad_probs;  // flat

  TORCHEXT_STEP void operator()(int64_t index) const {
    const auto [entry, leader] = table.records[index];
    const Followers followers = table.followers[index];
    const double grad = incoming(grad_sum);
    const double sum = followers.sum(entry.weight);
    if (leader == index && grad != 0 && sum != 0) grad_probs.set(entry.cell, grad * sum / entry.probability);
  }
};

}  // namespace torchext::matrix
