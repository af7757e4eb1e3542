// From the rows of rescaled.h to totals and posteriors.
#include <numbers>

#include "graph/rescaled/rescaled.h"
#include "parallel/pass.h"

namespace torchext::graph::rescaled {
namespace {

// An arc r -> s gives f'[t][r] * w * b'[t + 1][s].
// A state stands for all its arcs: f[t + 1][s] * b'[t + 1][s].
template <Mode kMode, bool kArcs>
TORCHEXT_DEVICE Quad<Weight> sum_terms(const Rows& rows, int32_t t, int32_t lane, const Range& terms) {
  constexpr int kInFlight = kMode == Mode::kCosts ? 2 : 4;
  constexpr bool kLeaky = kMode == Mode::kLeaky;
  const int64_t before = rows.row(kForward, kArcs ? t : t + 1, lane);
  const int64_t after = rows.row(kBackward, t + 1, lane);
  if (terms.size() == 0) return {};
  // It comes first in each product, which could otherwise overflow or vanish.
  Quad<double> factor = quad_at(rows.inverse_overlaps + rows.at(0, t + 1, lane * kQuad));
  for (int k = 0; kArcs && k < kQuad; ++k)
    factor.of[k] *=
        power_of_two(kTopExponent - exponent_of(rows.peaks[rows.at(kForward, t, (lane * kQuad) + k)]));
  Quad<double> leak_before{};
  Quad<double> leak_after{};
  for (int k = 0; kLeaky && k < kQuad; ++k) {
    leak_before.of[k] = rows.leak * rows.sums[rows.at(kForward, t, (lane * kQuad) + k)].score;
    leak_after.of[k] = rows.leak * rows.sums[rows.at(kBackward, t + 1, (lane * kQuad) + k)].score;
  }

  // A batch's states are read with the values of the one before. The last term fills a batch, at no weight.
  struct alignas(8) Ends {
    uint32_t state, second;
  } next[kInFlight];
  const auto term_at = [&](int32_t index) { return smaller(index, terms.end - 1); };
  const auto read_next = [&](int32_t first) {
    for (int i = 0; i < kInFlight; ++i) {
      const Arc& term = rows.terms[term_at(first + i)];
      next[i] = {kArcs ? term.state : term.second, term.second};
    }
  };
  read_next(terms.begin);

  Quad<Weight> sums{};
  for (int32_t first = terms.begin; first < terms.end; first += kInFlight) {
    Arc arc[kInFlight];
    double initial[kInFlight];
    Quad<Code> from[kInFlight];
    Quad<Code> to[kInFlight];
    for (int i = 0; i < kInFlight; ++i) {
      arc[i] = {next[i].state, next[i].second, first + i < terms.end ? 1.0 : 0.0};
      from[i] = rows.codes[before + arc[i].state];
      to[i] = rows.codes[after + arc[i].second];
      if (kArcs && first + i < terms.end) arc[i].weight = rows.terms[first + i].weight;
      initial[i] = kLeaky && kArcs ? rows.arc_leaks[(2 * int64_t{rows.arcs}) + term_at(first + i)] : 0.0;
    }
    read_next(first + kInFlight);
    issue_loads();
    for (int i = 0; i < kInFlight; ++i) {
      for (int k = 0; k < kQuad; ++k) {
        double past = decode(from[i].of[k]);
        double future = decode(to[i].of[k]);
        if constexpr (kLeaky && kArcs) past += initial[i] * leak_before.of[k];
        if constexpr (kLeaky) future += leak_after.of[k];
        const double through = past * factor.of[k] * future * arc[i].weight;
        sums.of[k].score += through;
        if constexpr (kMode == Mode::kCosts) {
          sums.of[k].cost +=
              through * (rows.costs[before + arc[i].state].of[k] + rows.costs[after + arc[i].second].of[k]);
        }
      }
    }
  }
  return sums;
}

// Whether an item is done, and has this frame.
struct Counted {
  Array<const bool> left;
  const int32_t* lengths = nullptr;

  TORCHEXT_HD bool operator()(int32_t item, int32_t t) const {
    return !left.get(item, true) && t < lengths[item];
  }
};

// Overwrites each of the emissions with the bits of a float: its part of the signal.
template <Mode kMode>
void write_cell_values(const Rows& rows, const Plan& plan, Array<const Weight> totals, Counted counts,
                       Queue queue) {
  const auto write = TORCHEXT_LAMBDA(int64_t index) {
    const auto [t, segment, lane] = rows.cell(index);
    const int32_t first = lane * kQuad;
    if (!counts(first, t) && !counts(first + 1, t) && !counts(first + 2, t) && !counts(first + 3, t)) return;

    const Quad<Weight> of_states = sum_terms<kMode, false>(rows, t, lane, plan.terms[2 * segment]);
    const Quad<Weight> of_arcs = sum_terms<kMode, true>(rows, t, lane, plan.terms[(2 * segment) + 1]);
    Quad<Code> cell = rows.emissions[index];
    for (int k = 0; k < kQuad; ++k) {
      const double emission = decode(cell.of[k]) / kTop;
      const double by_arcs = of_arcs.of[k].score * emission;
      double value = of_states.of[k].score + by_arcs;
      if (kMode == Mode::kCosts) {
        const bool is_wanted =
            rows.wanted[rows.at(0, t, first + k)] == static_cast<uint32_t>(segment) * rows.lanes;
        value = of_states.of[k].cost + (of_arcs.of[k].cost * emission) + (is_wanted ? by_arcs : 0.0) -
                (value * totals[first + k].cost);
      }
      cell.of[k] = std::bit_cast<Code>(static_cast<float>(value));
    }
    rows.emissions[index] = cell;
  };
  for_each(write, rows.cells(), queue);
}

// Overwrites the shift of [t, item] with the factor of its cells. A frame's posteriors are divided by their
// own sum, which removes the rounding that the overlaps gather from frame to frame.
void write_frame_factors(Workspace& work, const Rows& rows, double sign) {
  const int32_t parts = rows.mode == Mode::kCosts ? 0 : rows.parts();
  const int64_t by_frame = rows.at(0, rows.frames, 0);
  auto* sums = work.allocate<double>(by_frame * parts);  // [t, part, item]
  const auto sum_part = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t line = index / rows.items;
    const auto item = static_cast<int32_t>(index - (line * rows.items));
    const Quad<Code>* cells =
        rows.emissions + rows.emission_row(static_cast<int32_t>(line / parts), item / kQuad);
    double sum = 0;
    for (int64_t segment = line % parts; segment < rows.segments; segment += parts)
      sum += std::bit_cast<float>(cells[segment * rows.lanes].of[item % kQuad]);
    sums[index] = sum;
  };
  for_each(sum_part, by_frame * parts, work.queue());
  const auto invert = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t first = ((index / rows.items) * (parts - 1) * rows.items) + index;
    double sum = parts == 0 ? 1 : 0;
    for (int64_t part = 0; part < parts; ++part) sum += sums[first + (part * rows.items)];
    rows.shifts[index] = sign / sum;
  };
  for_each(invert, by_frame, work.queue());
}

}  // namespace

void settle(const Rows& rows, const Trellis& trellis, Array<bool> left, Queue queue) {
  // The overlap must exceed kFloor * (a row's peak) by this many bits: 100 for the counts of states, arcs
  // and frames, and 150 so that a posterior of 0 stays 0 in float32.
  constexpr int kMargin = 250;
  // Within these exponents, no product in sum_terms leaves the range of float64.
  constexpr int kLowestPeak = -100;
  constexpr int kHighestPeak = 500;
  constexpr int kHighestOverlap = 900;
  constexpr int kInFlight = 8;

  const Frames& frames = trellis.frames;
  const Array<Weight> totals = trellis.totals;
  const auto decide = TORCHEXT_LAMBDA(int32_t item) {
    const int32_t length = rows.lengths[item];
    const Weight first = rows.sums[rows.at(kBackward, 0, item)];
    const double leaked =
        rows.mode == Mode::kLeaky ? rows.leak * rows.sums[rows.at(kForward, 0, item)].score : 0;
    const double overlap = first.score * (kTop + leaked);
    bool sound = frames.length(item) >= 0 && !frames.has_extra_target(item, length) && overlap > 0 &&
                 overlap < kInfinity;
    int exponent = 0;
    const double mantissa = sound ? std::frexp(overlap, &exponent) : 1.0;
    double log2_total = exponent - (2 * kTopExponent);
    double shifts = 0;

    int before = 0;
    for (int32_t base = 0; sound && base <= length; base += kInFlight) {
      int forward[kInFlight];
      int backward[kInFlight];
      double shift[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t t = smaller(base + i, length);
        forward[i] = exponent_of(rows.peaks[rows.at(kForward, t, item)]);
        backward[i] = exponent_of(rows.peaks[rows.at(kBackward, t, item)]);
        shift[i] = t > 0 ? rows.shifts[rows.at(0, t - 1, item)] : 0.0;
      }
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t t = base + i;
        if (t > length) break;
        if (t > 0) {
          exponent += backward[i] - before;
          log2_total += backward[i] - kTopExponent;
          shifts += shift[i];
        }
        before = forward[i];
        const int peak = larger(forward[i], backward[i]);
        sound = sound && exponent > peak + kFloorExponent + kMargin && exponent < kHighestOverlap &&
                peak < kHighestPeak && forward[i] > kLowestPeak;
        if (sound) rows.inverse_overlaps[rows.at(0, t, item)] = power_of_two(-exponent) / mantissa;
      }
    }
    const double total = shifts + std::log(mantissa) + (log2_total * std::numbers::ln2);
    sound = sound && std::isfinite(resolved(total));
    left.set(item, !sound);
    if (sound) totals.set(item, {total, first.cost / first.score});
  };
  for_each(decide, left.size, queue);
}

void add_signal(Workspace& work, const Rows& rows, const Trellis& trellis, const Plan& plan,
                Array<const bool> left, const Signal& signal) {
  const Counted counts{left, rows.lengths};
  dispatch_mode(rows.mode, [&]<Mode kMode>() {
    write_cell_values<kMode>(rows, plan, trellis.totals, counts, work.queue());
  });
  write_frame_factors(work, rows, signal.sign);

  const Array<const int32_t> pdfs = trellis.graphs.segment_pdf;
  const Strided& out = signal.rows;
  const auto add = TORCHEXT_LAMBDA(int64_t index) {
    const auto [t, segment, lane] = rows.cell(index);
    const int32_t pdf = pdfs.data[segment];
    const Quad<Code> cell = rows.emissions[index];
    const Quad<double> factor = quad_at(rows.shifts + rows.at(0, t, lane * kQuad));
    float* places[kQuad];
    float before[kQuad];
    for (int k = 0; k < kQuad; ++k) {
      const int32_t item = (lane * kQuad) + k;
      places[k] = counts(item, t) && in_range(pdf, out.sizes[2]) ? out.at<float>(item, t, pdf) : nullptr;
      before[k] = places[k] == nullptr ? 0 : *places[k];
    }
    for (int k = 0; k < kQuad; ++k) {
      if (places[k] != nullptr)
        *places[k] = static_cast<float>(before[k] + (factor.of[k] * std::bit_cast<float>(cell.of[k])));
    }
  };
  for_each(add, rows.cells(), work.queue());
}

}  // namespace torchext::graph::rescaled
