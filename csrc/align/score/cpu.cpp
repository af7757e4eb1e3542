// Pairs are tried in ever wider cells, from the bytes of bytes_cpu.h on. In the wider ones, a column of a
// stripe takes two passes. The first finds what each lane's own rows send down; a scan over the lanes then
// gives the gap that enters each, and the second pass is the exact recurrence.
#include "align/vectors.h"
// The line above turns off a warning in the ones below.
#include <array>
#include <bit>
#include <memory>

#include "align/score/bytes_cpu.h"
#include "parallel/wavefront.h"

namespace torchext::align {
namespace {

// The result of a pair that is left for wider cells.
constexpr int64_t kPending = std::numeric_limits<int64_t>::min();

// With fewer, the work between two columns takes most of the time, and bytes gain nothing.
constexpr int32_t kLeastByteRows = 200;

struct Pass {
  ScoreParams score;
  bool first = false;
  std::atomic<bool>* unfinished = nullptr;
};

template <class Cell, int kBytes>
class ScoreWorker {
 public:
  using Params = Pass;
  using Carry = ScoreCarry<Cell>;
  using Partial = int64_t;

  explicit ScoreWorker(const Pass& pass) : pass_(pass) {}

  [[gnu::flatten]] JobShape open(int64_t job) {
    const Scoring& scoring = pass_.score.scoring;
    pair_ = pass_.score.pair(job);
    wanted_ = pass_.first || pass_.score.results[pair_.output] == kPending;
    overflowed_ = false;
    if constexpr (kIsByte) {
      floor_ = -byte_bias(scoring);
      limit_ = byte_limit(scoring);
      fits_ = pair_.height >= kLeastByteRows && skips_ == 0;
      skips_ = larger(skips_ - 1, 0);
    } else {
      floor_ = score_floor(scoring, pair_.height, pair_.width);
      limit_ = kLargest;
      fits_ = cell_span(scoring, pair_.height, pair_.width) <= static_cast<double>(kLargest);
      // Local scores are mostly far below the bound. They rise by at most the highest entry in each column,
      // so narrow cells are proved safe for kChecked more columns whenever all are below `limit_`.
      const double rise = cell_span(scoring, 2 * kChecked, 2 * kChecked);
      if (!fits_ && scoring.local && 2 * rise < static_cast<double>(kLargest)) {
        limit_ = kLargest - static_cast<int64_t>(rise);
        fits_ = true;
      }
    }
    if (!wanted_ || !fits_ || pair_.width == 0) return {};
    return {static_cast<int32_t>(divide_up(pair_.height, kStripeRows)), pair_.width};
  }

  Carry top(int32_t column) const {
    const Cell cell = edge(column + 1);
    return {cell, static_cast<Cell>(cell - pass_.score.scoring.open)};
  }

  Partial cross(int32_t stripe, Carry* carries, const Baton& baton) {
    const Scoring& scoring = pass_.score.scoring;
    if (overflowed_) {
      baton.carry(pair_.width, [](int32_t /*begin*/, int32_t /*end*/) {});
      return 0;
    }
    const int32_t first_row = stripe * kStripeRows;
    stripe_->load(pair_, first_row);
    const Partial partial = with_vectors<kBytes>([&] {
      if constexpr (kIsByte) {
        return ByteSweep<kBytes>::cross(*stripe_, scoring, pair_, carries, baton);
      } else {
        if constexpr (std::is_same_v<Cell, int16_t>) {
          if (scoring.open >= scoring.extend) return cross_columns<true>(first_row, carries, baton);
        }
        return cross_columns<false>(first_row, carries, baton);
      }
    });
    overflowed_ = partial > limit_;
    return partial;
  }

  static Partial merge(Partial x, Partial y) { return larger(x, y); }
  void finish(Partial total) {
    if (!wanted_) return;
    if (kIsByte && fits_) {
      // Where pair after pair is too good for bytes, they are tried ever more rarely.
      constexpr int kMostSkips = 63;
      skips_ = overflowed_ ? patience_ : 0;
      patience_ = overflowed_ ? smaller((2 * patience_) + 1, kMostSkips) : 0;
    }
    if (fits_ && total <= limit_) {
      pass_.score.write(pair_, total, floor_);
    } else {
      pass_.score.results[pair_.output] = kPending;
      pass_.unfinished->store(true, std::memory_order_relaxed);
    }
  }

 private:
  using Vector = typename VectorOf<Cell, kBytes>::Type;
  using Slot = typename VectorOf<Cell, kBytes>::Slot;
  static constexpr int kLanes = kBytes / sizeof(Cell);
  static constexpr int kLevels = std::bit_width(unsigned{kLanes}) - 1;
  static constexpr int kStripeRows = Stripe<Cell, kBytes>::kRows;
  static constexpr bool kIsByte = sizeof(Cell) == 1;
  static constexpr int64_t kChecked = 64;
  static constexpr int64_t kLargest = std::numeric_limits<Cell>::max();

  static Vector all(int64_t value) { return Stripe<Cell, kBytes>::all(value); }
  Cell edge(int32_t length) const { return static_cast<Cell>(pass_.score.edge(length, floor_)); }

  template <int kLevel = 0>
  static Vector scan(const Vector& entering, const Vector* decays) {
    if constexpr (kLevel == kLevels) {
      return entering;
    } else {
      const Vector passed = shifted_up<(1 << kLevel)>(entering) - decays[kLevel];
      return scan<kLevel + 1>(larger(entering, passed), decays);
    }
  }

  template <bool kShort>
  Partial cross_columns(int32_t first_row, Carry* carries, const Baton& baton) {
    const Scoring& scoring = pass_.score.scoring;
    const int32_t depth = stripe_->depth();
    const Vector open = all(scoring.open);
    const Vector extend = all(scoring.extend);
    Slot* best = stripe_->best;
    Slot* across = stripe_->across;
    for (int32_t k = 0; k < depth; ++k) {
      for (int lane = 0; lane < kLanes; ++lane)
        best[k].value[lane] = edge(first_row + (lane * depth) + k + 1);
      across[k].value = best[k].value - open;
    }
    // What a gap loses over so many rows, or enough to end any.
    const auto decay = [&](int64_t rows) {
      return all(rows > 0 && scoring.extend > kLargest / rows ? kLargest : scoring.extend * rows);
    };
    Vector decays[kLevels];
    for (int level = 0; level < kLevels; ++level) {
      decays[level] = decay(depth << level);
    }

    const Vector first_decay = decay(depth - 1);

    Vector highest{};
    Vector down{};
    int64_t peak = 0;
    Cell corner = edge(first_row);
    // The second pass of the column before `column`, the first pass of `column`, or both in one loop.
    const auto sweep = [&]<bool kSecond, bool kFirst>(int32_t column, const Slot* score) {
      const auto second = [&](int32_t k) -> Vector {
        if (!kSecond) return best[k].value;
        if (!kShort) return gotoh(best[k].value, across[k].value, down, open, extend);
        const Vector cell = larger(best[k].value, down);
        across[k].value = larger<Vector>(across[k].value - extend, cell - open);
        down = larger<Vector>(down - extend, cell - open);
        return cell;
      };
      const auto first = [&](int32_t k, const Vector& diagonal, const Vector& gap) {
        const Vector pair = larger<Vector>(diagonal + score[k].value, Vector{});
        const Vector not_down = larger(pair, gap);
        best[k].value = kShort ? not_down : pair;
        highest = larger(highest, pair);
        return not_down;
      };
      Vector above = second(0);
      Vector sent{};
      if (!kFirst) best[0].value = above;
#pragma GCC unroll 4
      for (int32_t k = 1; k < depth; ++k) {
        const Vector cell = second(k);
        if constexpr (kFirst) {
          sent = larger<Vector>(sent - extend, first(k, above, Vector(across[k].value)));
        } else {
          best[k].value = cell;
        }
        above = cell;
      }
      if constexpr (kSecond) carries[column - 1] = {above[kLanes - 1], down[kLanes - 1]};
      if constexpr (kFirst) {
        const Carry carry = carries[column];
        const Vector diagonal = shifted_up<1>(above) | Vector{corner};
        corner = carry.best;
        sent = larger<Vector>(sent, first(0, diagonal, across[0].value) - first_decay);
        down = scan(larger<Vector>(shifted_up<1>(sent - open) | Vector{carry.down}, Vector{}), decays);
      }
    };
    const Sequence columns = pair_.columns;
    baton.carry(pair_.width, [&](int32_t column, int32_t block_end) {
      while (column < block_end && peak <= limit_) {
        const int32_t end = smaller<int32_t>(column + kChecked, block_end);
        const Slot* score = stripe_->scores(scoring, columns[column]);
        sweep.template operator()<false, true>(column, score);
        while (++column < end)
          sweep.template operator()<true, true>(column, stripe_->scores(scoring, columns[column]));
        sweep.template operator()<true, false>(column, nullptr);
        const Vector held = highest;
        for (int lane = 0; lane < kLanes; ++lane) peak = larger<int64_t>(peak, held[lane]);
      }
    });
    if (scoring.local) return peak;
    const int32_t last = pair_.height - 1 - first_row;
    return last < kStripeRows ? best[last % depth].value[last / depth] : 0;
  }

  Pass pass_;
  Pair pair_;
  int64_t floor_ = 0;
  int64_t limit_ = 0;
  bool wanted_ = false;
  bool fits_ = false;
  bool overflowed_ = false;
  int skips_ = 0;
  int patience_ = 0;  // the skips after the next overflow
  std::unique_ptr<Stripe<Cell, kBytes>> stripe_{
      new Stripe<Cell, kBytes>};  // not zeroed: short pairs touch little of it
};

// Returns whether every pair is done.
template <class Cell>
bool run_pass(const ScoreParams& params, bool first) {
  std::atomic<bool> unfinished = false;
  const double cost = (params.width() + 20.0) * (20 + (params.height() / 8.0));
  const auto run = use_wide_vectors() ? run_jobs<ScoreWorker<Cell, kWideBytes>>
                                      : run_jobs<ScoreWorker<Cell, kNarrowBytes>>;
  run({params, first, &unfinished}, params.count(), cost);
  return !unfinished;
}

}  // namespace

void alignment_scores(const ScoreParams& params, Workspace& /*work*/) {
  const bool bytes = suits_bytes(params.scoring) && params.height() >= kLeastByteRows;
  if (bytes && run_pass<uint8_t>(params, true)) return;
  if (!run_pass<int16_t>(params, !bytes) && !run_pass<int32_t>(params, false))
    run_pass<int64_t>(params, false);
}

}  // namespace torchext::align
