// One step of rescaled.h's recursions, for one lane.
#pragma once

#include "graph/rescaled/rescaled.h"

namespace torchext::graph::rescaled {

// Here a Weight is a probability, and that times its paths' mean cost.
using Sums = Quad<Weight>;

template <Mode kMode>
class RowStep : public RowPlace<kQuad> {
 public:
  TORCHEXT_HD RowStep(const Rows& rows, int which, int32_t step, int32_t own_lane)
      : RowPlace(rows, which, step, own_lane), rows_(rows) {}

  // Reads what the previous step left. Call it once, before the functions below.
  TORCHEXT_HD void begin() {
    if (is_first) return;
    const int64_t items = rows_.at(direction, from(), lane * kQuad);
    values_ = rows_.codes + rows_.row(direction, from(), lane);
    emissions_ = rows_.emissions + rows_.emission_row(frame(), lane);
    peak_ = quad_at(rows_.peaks + items);
    for (int k = 0; kLeaky && k < kQuad; ++k) leak_.of[k] = rows_.leak * rows_.sums[items + k].score;
    if constexpr (kCosts) {
      costs_ = rows_.costs + rows_.row(direction, from(), lane);
      wanted_ = quad_at(rows_.wanted + rows_.at(0, frame(), lane * kQuad));
    }
  }

  // Loads kInFlight arcs' values before it uses any. The arcs are padded to a multiple of that.
  template <int kInFlight>
  TORCHEXT_HD void add(const Arc* arcs, const double* leaks, int32_t count, Sums& sums) const {
    if (is_first) return;
    for (int32_t first = 0; first < count; first += kInFlight) {
      Quad<Code> value[kInFlight];
      Quad<Code> emission[kInFlight];
      Quad<double> cost[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        const Arc& arc = arcs[first + i];
        value[i] = values_[arc.state];
        emission[i] = emissions_[arc.second];
        if constexpr (kCosts) cost[i] = costs_[arc.state];
      }
      issue_loads();
      for (int i = 0; i < kInFlight; ++i) {
        const Arc& arc = arcs[first + i];
        for (int k = 0; k < kQuad; ++k) {
          double before = decode(value[i].of[k]);
          if constexpr (kLeaky) before += leaks[first + i] * leak_.of[k];
          const double path = before * decode(emission[i].of[k]) * arc.weight;
          sums.of[k].score += path;
          if constexpr (kCosts)
            sums.of[k].cost += path * (cost[i].of[k] + (arc.second == wanted_.of[k] ? 1 : 0));
        }
      }
    }
  }

  // Gives the row's summary each item's raise(k, code) and, if `with_sums`, add(k, weight).
  template <class Summary>
  TORCHEXT_HD void write(int32_t state, const Sums& sums, bool with_sums, Summary& summary) const {
    const double share = with_sums && direction == kBackward ? rows_.starts[rows_.states + state] : 1.0;
    Quad<Code> codes;
    Quad<double> costs{};
    for (int k = 0; k < kQuad; ++k) {
      const Weight& sum = sums.of[k];
      codes.of[k] = encode(sum.score * power_of_two(-exponent_of(peak_.of[k])));
      if (kCosts && sum.score > 0) costs.of[k] = sum.cost / sum.score;
    }
    if (starting != 0) {
      const Code start = encode(kTop * rows_.starts[(direction * rows_.states) + state]);
      for (int k = 0; k < kQuad; ++k) {
        if ((starting & (1U << k)) == 0) continue;
        codes.of[k] = start;
        costs.of[k] = 0;
      }
    }
    const int64_t place = rows_.row(direction, to, lane) + (int64_t{state} * rows_.lanes);
    rows_.codes[place] = codes;
    if constexpr (kCosts) rows_.costs[place] = costs;

    for (int k = 0; k < kQuad; ++k) summary.raise(k, codes.of[k]);
    for (int k = 0; with_sums && k < kQuad; ++k) {
      const double mass = share * decode(codes.of[k]);
      summary.add(k, {mass, kCosts ? mass * costs.of[k] : 0.0});
    }
  }

 private:
  static constexpr bool kLeaky = kMode == Mode::kLeaky;
  static constexpr bool kCosts = kMode == Mode::kCosts;

  const Rows& rows_;
  const Quad<Code>* values_ = nullptr;
  const Quad<Code>* emissions_ = nullptr;
  const Quad<double>* costs_ = nullptr;
  Quad<Code> peak_{};
  Quad<double> leak_{};
  Quad<uint32_t> wanted_{};
};

}  // namespace torchext::graph::rescaled
