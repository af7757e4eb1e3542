// Local scores in cells of one byte, which hold those of nearly all unrelated pairs.
//
// A cell holds its score plus a bias, which keeps every difference from falling below 0, so plain byte
// arithmetic serves. A sum can wrap round only after some cell has come within one substitution of 255. The
// largest cell shows that, and the pair is then left for wider cells.
//
// This is the short form of score.h. Where a gap across meets a gap down, either order scores the same, so
// only across-then-down is followed. A gap that comes down from another lane then changes nothing but `best`,
// and is applied as the next column reads it, for as many rows as it lasts.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "align/score/stripe_cpu.h"
#include "parallel/wavefront.h"

namespace torchext::align {

inline int64_t byte_bias(const Scoring& scoring) {
  return larger(scoring.open + scoring.extend, -scoring.range.lowest);
}

// The largest cell that proves that none wrapped round.
inline int64_t byte_limit(const Scoring& scoring) { return 255 - larger<int64_t>(scoring.range.highest, 0); }

// Whether bytes are right for this scoring, and leave room for ten of its best substitutions.
inline bool suits_bytes(const Scoring& scoring) {
  return scoring.local && scoring.open >= scoring.extend &&
         byte_limit(scoring) - byte_bias(scoring) >= 10 * larger<int64_t>(scoring.range.highest, 1);
}

template <int kBytes>
class ByteSweep {
  using Rows = Stripe<uint8_t, kBytes>;
  using Vector = typename Rows::Vector;
  using Carry = ScoreCarry<uint8_t>;

 public:
  // Returns the stripe's largest cell, and stops early once that is above the limit.
  static int64_t cross(Rows& stripe, const Scoring& scoring, const Pair& pair, Carry* carries,
                       const Baton& baton) {
    constexpr int32_t kRun = 16;  // rows between two looks at the gap, and columns between two at the limit
    const int32_t depth = stripe.depth();
    const Vector bias = Rows::all(byte_bias(scoring));
    const Vector limit = Rows::all(byte_limit(scoring));
    const Vector open = Rows::all(scoring.open);
    const Vector extend = Rows::all(scoring.extend);
    const auto decay = [&](int64_t rows) { return Rows::all(smaller<int64_t>(scoring.extend * rows, 255)); };
    const Vector to_last = decay(depth - 1);
    Vector decays[kLevels];
    for (int level = 0; level < kLevels; ++level) decays[level] = decay(depth << level);
    const int64_t lane_decay = scoring.extend * depth;
    auto* best = stripe.best;
    auto* across = stripe.across;
    for (int32_t k = 0; k < depth; ++k) best[k].value = across[k].value = bias;

    const Sequence columns = pair.columns;
    Vector highest = bias;
    Vector entering = bias;  // each lane's first row, in the column before
    Vector last = bias;      // each lane's last cell in that column
    uint8_t corner = bias[0];
    baton.carry(pair.width, [&](int32_t column, int32_t end) {
      for (; column < end; ++column) {
        if (column % kRun == 0 && any(less(highest, limit))) return;
        const auto* score = stripe.scores(scoring, columns[column]);
        Vector diagonal = shifted_up<1>(last) | Vector{corner};
        // Whatever outlives the call above is kept on the stack, which the loops below should not wait for.
        Vector down = bias;
        Vector peak = bias;
        Vector gap = larger(entering, bias);
        const auto step = [&](int32_t k) {
          const Vector not_down = larger(larger<Vector>(diagonal + score[k].value, bias), across[k].value);
          const Vector opened = not_down - open;
          peak = larger(peak, not_down);
          diagonal = best[k].value;
          best[k].value = larger(not_down, down);
          across[k].value = larger<Vector>(across[k].value - extend, opened);
          down = larger<Vector>(down - extend, opened);
        };
        int32_t k = 0;
        do {
#pragma GCC unroll 2
          for (const int32_t stop = smaller(k + kRun, depth); k < stop; ++k) {
            step(k);
            diagonal = larger(diagonal, gap);
            gap = larger<Vector>(gap - extend, bias);
          }
        } while (k < depth && (depth <= 2 * kRun || any(gap ^ bias)));
#pragma GCC unroll 2
        for (; k < depth; ++k) step(k);

        highest = larger(highest, peak);
        const Carry carry = carries[column];
        entering = shifted_up<1>(down) | Vector{carry.down};
        scan(entering, decays, lane_decay);
        last = larger(best[depth - 1].value, less(entering, to_last));
        corner = carry.best;
        carries[column] = {last[kBytes - 1], larger(down, less(entering, decays[0]))[kBytes - 1]};
      }
    });
    return std::ranges::max(std::bit_cast<std::array<uint8_t, kBytes>>(highest));
  }

 private:
  static constexpr int kLevels = std::bit_width(unsigned{kBytes}) - 1;

  // a - b, or 0.
  static Vector less(const Vector& a, const Vector& b) { return larger(a, b) - b; }

  static bool any(const Vector& bytes) {
    const auto words = reinterpret_cast<typename VectorOf<uint64_t, kBytes>::Type>(bytes);
    uint64_t bits = 0;
    for (int k = 0; k < kBytes / 8; ++k) bits |= words[k];
    return bits != 0;
  }

  // Passes each lane's gap on to the later lanes, as far as a byte can last.
  template <int kLevel = 0>
  static void scan(Vector& gaps, const Vector* decays, int64_t lane_decay) {
    if ((lane_decay << kLevel) >= 255) return;
    gaps = larger(gaps, less(shifted_up<(1 << kLevel)>(gaps), decays[kLevel]));
    if constexpr (kLevel + 1 < kLevels) scan<kLevel + 1>(gaps, decays, lane_decay);
  }
};

}  // namespace torchext::align
