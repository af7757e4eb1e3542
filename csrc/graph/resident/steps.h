// The recursions of resident.h. A Block is a thread on the CPU, and kScheduleWarps warps on the GPU. It
// offers
//
//   values                                the array of Sweep::state_size() entries
//   owner(port)                           the schedule's, checked
//   for_each(n, visit)
//   for_tiles(stage, rows, part, combine, finish)
//                                         finish(list, its lanes' part(Range of rows, lane, list), combined)
//                                         for each list of the stage, whose tiles lie within `rows` rows
//   with_arcs(Range of rows, use)         use(the first of them)
//   publish(slots, value, combine)        leaves its threads' values in some of kTileLanes slots
//   sync()
//   is_steward()                          true in the last warp, which the schedule leaves time for:
//   collect(slots, combine)               what was published, combined
//   prefetch_all(first, count)
//   leads_warp()
#pragma once

#include <iterator>

#include "graph/resident/resident.h"

namespace torchext::graph::resident {

// Applies an operation item by item.
template <class Operation>
struct ForEachItem {
  template <int kItems>
  TORCHEXT_HD Each<double, kItems> operator()(Each<double, kItems> a, const Each<double, kItems>& b) const {
    for (int k = 0; k < kItems; ++k) a.of[k] = Operation::combine(a.of[k], b.of[k]);
    return a;
  }
};

struct Summing {
  static constexpr double kNone = 0;
  TORCHEXT_HD static double combine(double a, double b) { return a + b; }
  TORCHEXT_HD static double add(double sum, double value, double weight) { return sum + (value * weight); }
};

// A NaN in the input has become +inf. Its sum with -inf is NaN, which wins no comparison.
struct Maximising {
  static constexpr double kNone = -kInfinity;
  TORCHEXT_HD static double combine(double a, double b) { return larger(a, b); }
  TORCHEXT_HD static double add(double best, double value, double weight) {
    return larger(best, value + weight);
  }
};

// The maximum of numbers of 0 or more, of which only the exponent matters.
struct Peak : Maximising {};

// For lanes that have nothing to combine.
struct Nothing {
  template <class Value>
  TORCHEXT_HD Value operator()(const Value& a, const Value& /*b*/) const {
    return a;
  }
};

TORCHEXT_HD Range rows_of(const Tile& tile, int32_t limit) {
  const int32_t first = clamped(tile.first_row, 0, limit);
  return {first, first + clamped(tile.rows, 0, limit - first)};
}

// Loads kRows rows of a lane's arcs before it uses any.
template <class Operation, int kRows, class Values>
TORCHEXT_DEVICE void add_rows(const ArcRow* arcs, int lane, const Values* values, Values (&sums)[2]) {
  ArcRow::Pair weights[kRows];
  uint32_t others[kRows];
  TORCHEXT_UNROLL
  for (int i = 0; i < kRows; ++i) {
    others[i] = arcs[i].others[lane];
    weights[i] = arcs[i].weights[lane];
  }
  TORCHEXT_UNROLL
  for (int i = 0; i < 2 * kRows; ++i) {
    const Values read = values[i % 2 == 0 ? others[i / 2] & 0xffffU : others[i / 2] >> 16U];
    for (size_t k = 0; k < std::size(read.of); ++k)
      sums[i % 2].of[k] = Operation::add(sums[i % 2].of[k], read.of[k], weights[i / 2].of[i % 2]);
  }
}

// Writes each list's sum of its arcs, and waits for the other threads.
template <class Operation, class Block>
TORCHEXT_DEVICE void gather(const Sweep& sweep, Block& block, Stage stage) {
  using Values = typename Block::Values;
  const auto part = [&](const Range& rows, int lane, int32_t /*list*/) {
    Values sums[2];
    for (double& sum : sums[0].of) sum = Operation::kNone;
    sums[1] = sums[0];
    block.with_arcs(rows, [&](const ArcRow* arcs) {
      int32_t left = rows.size();
      TORCHEXT_NO_UNROLL
      for (; left >= 4; left -= 4, arcs += 4) add_rows<Operation, 4>(arcs, lane, block.values, sums);
      if (left == 1) add_rows<Operation, 1>(arcs, lane, block.values, sums);
      if (left == 2) add_rows<Operation, 2>(arcs, lane, block.values, sums);
      if (left == 3) add_rows<Operation, 3>(arcs, lane, block.values, sums);
    });
    return ForEachItem<Operation>{}(sums[0], sums[1]);
  };
  block.for_tiles(stage, sweep.rows, part, ForEachItem<Operation>{}, [&](int32_t list, const Values& sum) {
    if (list < sweep.values()) block.values[list] = sum;
  });
  block.sync();
}

// One half of one direction, for a group of items. They run in step, so a shorter one starts its way back
// late. What it holds beyond its length is never used.
template <int kItems, bool kSecondHalf, class Block>
class SumSteps {
 public:
  TORCHEXT_DEVICE SumSteps(const SumSweep& sweep, Block& block, int32_t task)
      : sweep_(sweep), block_(block), group_(task / 2), direction_(task % 2) {
    for (int k = 0; k < kItems; ++k) lengths_[k] = item(k) < sweep.items ? sweep.lengths[item(k)] : 0;
  }

  TORCHEXT_DEVICE void run() const {
    block_.for_each(sweep_.state_size(),
                    [&](int32_t i) { block_.values[i] = kSecondHalf ? middle_state()[i] : Values{}; });
    block_.sync();

    const int32_t longest = larger(lengths_[0], lengths_[kItems - 1]);
    const int32_t middle = is_forward() ? longest / 2 : longest - (longest / 2);
    for (int32_t step = kSecondHalf ? middle : 0; step < (kSecondHalf ? longest : middle); ++step) {
      const int32_t t = is_forward() ? step : longest - 1 - step;
      TORCHEXT_NO_UNROLL
      for (int stage = is_forward() ? kMembers : kLeaving; stage != kPdfs && stage >= 0; --stage) {
        if (stage != kMembers && block_.is_steward()) prepare(t);
        gather<Summing>(sweep_, block_, static_cast<Stage>(stage));
      }
      emit(t);
      block_.sync();
    }

    if constexpr (kSecondHalf) {
      block_.for_each(kItems, [&](int32_t k) {
        if (item(k) < sweep_.items)
          sweep_.exponents[(2 * int64_t{item(k)}) + direction_] = notes().exponents.of[k];
      });
    } else {
      block_.for_each(sweep_.state_size(), [&](int32_t i) { middle_state()[i] = block_.values[i]; });
    }
  }

 private:
  using Values = Each<double, kItems>;
  using Codes = Each<Code, kItems>;

  // What follows the values.
  struct Notes {
    // Each warp's largest port, and its part of what leaks.
    Values peaks[kTileLanes], leaks[kTileLanes];
    // A port's value is scale * (its sum) + start * (its Schedule::starts) + shared.
    Values scale, start, shared;
    Values exponents;
  };
  static_assert(sizeof(Notes) == Sweep::kNotes * sizeof(Values));

  TORCHEXT_DEVICE bool is_forward() const { return direction_ == kForward; }
  TORCHEXT_DEVICE int32_t item(int k) const { return (group_ * kItems) + k; }
  TORCHEXT_DEVICE Notes& notes() const { return *reinterpret_cast<Notes*>(block_.values + sweep_.values()); }
  TORCHEXT_DEVICE Values* middle_state() const {
    return reinterpret_cast<Values*>(sweep_.states) +
           (((2 * int64_t{group_}) + direction_) * sweep_.state_size());
  }
  TORCHEXT_DEVICE double* emissions(int k, int32_t t) const {
    return sweep_.emissions + sweep_.emission_row(item(k), t);
  }
  TORCHEXT_DEVICE Codes* stored_row(int32_t t) const {
    return reinterpret_cast<Codes*>(sweep_.stored) + (((int64_t{group_} * sweep_.frames) + t) * sweep_.ports);
  }
  TORCHEXT_DEVICE bool starts_at(int k, int32_t t) const {
    return is_forward() ? t == 0 : t == lengths_[k] - 1;
  }

  // Asks for what emit(t) will read, and works out its factors.
  TORCHEXT_DEVICE void prepare(int32_t t) const {
    // Below this, what underflowed in the sums could exceed the floor once it is scaled.
    constexpr int kLowestPeak = -100;
    if (kSecondHalf) block_.prefetch_all(stored_row(t), sweep_.ports);
    Notes& own = notes();
    const Values peak = block_.collect(own.peaks, ForEachItem<Peak>{});
    const Values leaked = sweep_.leak > 0 ? block_.collect(own.leaks, ForEachItem<Summing>{}) : Values{};
    for (int k = 0; k < kItems; ++k) {
      double scale = 0;
      double start = 0;
      double leak = 0;
      double gained = 0;
      if (t < lengths_[k]) {
        block_.prefetch_all(emissions(k, t), sweep_.segments);
        if (starts_at(k, t)) {
          start = kTop;
          leak = kTop * sweep_.leak * sweep_.masses[direction_];
        } else {
          const int exponent =
              static_cast<int>(std::bit_cast<uint64_t>(peak.of[k]) >> rescaled::kMantissaBits) -
              rescaled::kExponentBias;
          const int shift = kTopExponent - clamped(exponent, kLowestPeak, 2 * kTopExponent);
          gained = exponent < kLowestPeak ? double{kNaN} : is_forward() ? 0 : shift;
          scale = rescaled::power_of_two(shift);
          leak = scale * leaked.of[k] * sweep_.leak;
        }
      }
      if (!block_.leads_warp()) continue;
      own.scale.of[k] = scale;
      own.start.of[k] = is_forward() ? start + leak : start;
      own.shared.of[k] = is_forward() ? 0 : leak;
      own.exponents.of[k] += gained;
    }
  }

  // Applies the frame's scores to the ports. kPlain leaves out the leak and the start.
  template <bool kPlain>
  TORCHEXT_DEVICE void emit_ports(int32_t t) const {
    constexpr int kInFlight = kSecondHalf ? Block::kPortsInFlight : 1;
    Each<uint32_t, kItems> peak{};  // the high words
    Values leaked{};
    const auto part = [&](const Range& rows, int lane, int32_t segment) {
      Values overlap{};
      Values emission{};
      for (int k = 0; k < kItems; ++k) {
        if (t < lengths_[k] && segment < sweep_.segments) emission.of[k] = emissions(k, t)[segment];
      }
      const Values scale = notes().scale;
      const auto emit_port = [&](int32_t port) {
        Values value = block_.values[is_forward() ? port : block_.owner(port)];
        for (int k = 0; k < kItems; ++k) value.of[k] *= scale.of[k];
        double share = 1;
        if constexpr (!kPlain) {
          const double start = sweep_.starts[(direction_ * sweep_.ports) + port];
          if (!is_forward()) share = sweep_.starts[sweep_.ports + port];
          for (int k = 0; k < kItems; ++k)
            value.of[k] += (notes().start.of[k] * start) + notes().shared.of[k];
        }
        Values emitted;
        for (int k = 0; k < kItems; ++k) {
          emitted.of[k] = (value.of[k] * emission.of[k]) + rescaled::kFloor;
          peak.of[k] =
              larger(peak.of[k], static_cast<uint32_t>(std::bit_cast<uint64_t>(emitted.of[k]) >> 32U));
          if constexpr (!kPlain) leaked.of[k] += emitted.of[k] * share;
        }
        block_.values[port] = emitted;
        return is_forward() ? emitted : value;
      };
      int32_t port = (rows.begin * kTileLanes) + lane;
      Codes* stored = stored_row(t) + port;
      TORCHEXT_NO_UNROLL
      for (int32_t left = rows.size(); left > 0; left -= kInFlight, stored += kInFlight * kTileLanes) {
        Codes codes[kInFlight] = {};
        TORCHEXT_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          if (kSecondHalf && i < left) codes[i] = stored[int64_t{i} * kTileLanes];
        }
        TORCHEXT_UNROLL
        for (int i = 0; i < kInFlight; ++i, port += kTileLanes) {
          if (i >= left) break;
          const Values own = emit_port(port);
          for (int k = 0; k < kItems; ++k) {
            if constexpr (kSecondHalf) {
              overlap.of[k] += own.of[k] * rescaled::decode(codes[i].of[k]);
            } else {
              codes[i].of[k] = rescaled::encode(own.of[k]);
            }
          }
          if (!kSecondHalf) *stored = codes[i];
        }
      }
      return overlap;
    };
    const auto finish = [&](int32_t segment, const Values& overlap) {
      for (int k = 0; k < kItems; ++k) {
        if (kSecondHalf && t < lengths_[k] && segment < sweep_.segments)
          emissions(k, t)[segment] = overlap.of[k];
      }
    };
    block_.for_tiles(kPdfs, sweep_.ports / kTileLanes, part,
                     std::conditional_t<kSecondHalf, ForEachItem<Summing>, Nothing>{}, finish);
    Values top;
    for (int k = 0; k < kItems; ++k) top.of[k] = std::bit_cast<double>(uint64_t{peak.of[k]} << 32U);
    block_.publish(notes().peaks, top, ForEachItem<Peak>{});
    if (!kPlain) block_.publish(notes().leaks, leaked, ForEachItem<Summing>{});
  }

  TORCHEXT_DEVICE void emit(int32_t t) const {
    sweep_.leak > 0 || starts_at(0, t) || starts_at(kItems - 1, t) ? emit_ports<false>(t)
                                                                   : emit_ports<true>(t);
  }

  const SumSweep& sweep_;
  Block& block_;
  int32_t group_;
  int direction_;
  int32_t lengths_[kItems] = {};
};

// The best scores of one item, from its end to its start.
template <class Block>
TORCHEXT_DEVICE void best_steps(const BestSweep& sweep, Block& block, int32_t item) {
  using Value = Each<double, 1>;
  block.for_each(sweep.values(), [&](int32_t i) {
    block.values[i].of[0] = i < sweep.ports ? 0 : sweep.best_finals[i - sweep.ports];
  });
  block.sync();
  for (int32_t t = sweep.lengths[item] - 1;; --t) {
    double* onward = sweep.row(item, t + 1);
    block.for_each(sweep.classes, [&](int32_t i) { onward[i] = block.values[sweep.ports + i].of[0]; });
    if (t < 0) return;
    const double* emissions = sweep.emissions + sweep.emission_row(item, t);
    if (t > 0 && block.is_steward()) block.prefetch_all(emissions - sweep.segments, sweep.segments);
    const auto emit = [&](const Range& rows, int lane, int32_t segment) {
      const double emission = segment < sweep.segments ? emissions[segment] : 0;
      for (int32_t port = (rows.begin * kTileLanes) + lane; port < rows.end * kTileLanes; port += kTileLanes)
        block.values[port].of[0] = block.values[block.owner(port)].of[0] + emission;
      return Value{};
    };
    block.for_tiles(kPdfs, sweep.ports / kTileLanes, emit, Nothing{}, [](int32_t, const Value&) {});
    block.sync();
    gather<Maximising>(sweep, block, kLeaving);
  }
}

}  // namespace torchext::graph::resident
