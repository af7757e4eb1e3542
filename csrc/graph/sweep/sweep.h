// The forward and backward recursions over frames, with x the scaled scores:
//
//   forward[0] = initial      forward[t + 1][s] = sum over arcs r -> s of forward[t][r] + score + x[t, pdf]
//   backward[T] = final       backward[t][r] = sum over arcs r -> s of backward[t + 1][s] + score + x[t, pdf]
//
// in a semiring. With a leak c, each row then gains c * initial[s] * (its sum) going forward, and the
// transpose of that going backward. The values are float64 logs, so nothing underflows or is pruned.
//
// A Team runs one direction of one item: a thread on the CPU, a block on the GPU. It offers
//   for_each(n, visit)
//   any(n, test)
//   sum_all(part)                        the sum of part(first, stride) over its threads, given to all
//   sum_lists(n, range, part, store)     store(i, sum of part(i, range(i), first, stride)) for each i
//   buffer(which, n)                     fast memory for n doubles, or null
//   sync()
//   shortcut<Semiring>(trellis, item, forward, length)      writes the rows after the first, or returns false
#pragma once

#include "core/fault.h"
#include "graph/layout.h"
#include "math/semiring.h"

namespace torchext::graph {

// Asks for memory that will soon be read.
TORCHEXT_HD void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#else
  __builtin_prefetch(address);
#endif
}

// The network's side of a problem.
struct Frames {
  Reals scores;  // [B, T, V]
  Indices lengths;
  Reals log_prior;
  double acoustic_scale = 1;
  // An arc costs 1 where its pdf is the target, or else its entry of `costs` [B, T, V].
  Indices targets;
  Reals costs;

  // -1 for a bad length.
  TORCHEXT_HD int32_t length(int32_t item) const {
    const int64_t value = lengths(item);
    return in_range(value, scores.sizes[1] + 1) ? static_cast<int32_t>(value) : -1;
  }

  TORCHEXT_HD double score(int32_t item, int32_t t, int32_t pdf) const {
    if (!in_range(pdf, scores.sizes[2])) return kNaN;
    return scale(scores(item, t, pdf), prior(pdf));
  }

  TORCHEXT_HD double prior(int32_t pdf) const { return log_prior.given ? log_prior(pdf) : 0.0; }
  TORCHEXT_HD double scale(double value, double prior) const {
    return value == -kInfinity ? value : acoustic_scale * (value - prior);
  }

  TORCHEXT_HD double cost(int32_t item, int32_t t, int32_t pdf) const {
    if (targets.given) return targets(item, t) == pdf ? 1 : 0;
    return costs.given && in_range(pdf, costs.sizes[2]) ? costs(item, t, pdf) : 0.0;
  }
};

// One item's states at one frame. The costs are empty in the log semiring.
struct Row {
  Array<double> scores;
  Array<double> costs;

  TORCHEXT_HD Weight operator[](int32_t state) const { return {scores.get(state, -kInfinity), costs[state]}; }
  TORCHEXT_HD void set(int32_t state, const Weight& weight) const {
    scores.set(state, weight.score);
    costs.set(state, weight.cost);
  }
};

struct Trellis {
  Graphs graphs;
  Frames frames;
  // [directions, T + 1, width], the backward direction first. An item's rows end at its length.
  double* scores = nullptr;
  double* costs = nullptr;
  int64_t width = 0;
  Array<Weight> totals;            // by item; NaN for a bad one. The tropical cost is the best first state
  Array<const int32_t> done = {};  // by item: 1 where rescaled/ has left nothing to do

  TORCHEXT_HD Row row(int32_t item, bool forward, int32_t t) const {
    const Range states = graphs.states(item);
    const int64_t first = states.begin + (graphs.count() == 1 ? int64_t{item} * graphs.state_count() : 0);
    const int64_t offset = (((forward ? frames.scores.sizes[1] + 1 : 0) + t) * width) + first;
    return {{scores + offset, states.size()},
            {costs == nullptr ? nullptr : costs + offset, costs == nullptr ? 0 : states.size()}};
  }
};

struct SweepParams {
  Trellis trellis;
  SemiringKind semiring = SemiringKind::kLog;
  bool float64 = false;
  int32_t directions = 1;  // 2 adds the forward one
  double log_leak = -kInfinity;
  FaultLog faults;
};

template <class Semiring, class Team>
class Sweep {
 public:
  TORCHEXT_HD Sweep(const SweepParams& p, Team& team, int32_t task)
      : p_(p),
        team_(team),
        item_(task / p.directions),
        forward_(task % p.directions == 1),
        states_(p.trellis.graphs.states(item_)) {}

  TORCHEXT_HD void run() const {
    const Trellis& trellis = p_.trellis;
    if (trellis.done[item_] != 0) return;
    const int32_t length = trellis.frames.length(item_);
    Weight total{kNaN};
    if (is_sound(length)) {
      const auto& finals = kTropical ? trellis.graphs.final_best : trellis.graphs.final_sum;
      Row row = trellis.row(item_, forward_, forward_ ? 0 : length);
      team_.for_each(states_.size(),
                     [&](int32_t s) { row.set(s, {forward_ ? initial(s) : finals[states_.begin + s]}); });
      leak(row);
      bool swept = false;
      if constexpr (!kExpectation) {
        swept =
            p_.log_leak == -kInfinity && team_.template shortcut<Semiring>(trellis, item_, forward_, length);
      }
      for (int32_t done = 0; !swept && done < length; ++done) {
        const int32_t t = forward_ ? done : length - 1 - done;
        const Row next = trellis.row(item_, forward_, forward_ ? t + 1 : t);
        step(row, t, next);
        row = next;
        leak(row);
      }
      if (!forward_) total = sum_row(trellis.row(item_, false, 0), true);
    }
    if (!forward_) team_.for_each(1, [&](int32_t) { trellis.totals.set(item_, total); });
  }

 private:
  static constexpr bool kTropical = std::is_same_v<Semiring, TropicalSemiring>;
  static constexpr bool kExpectation = std::is_same_v<typename Semiring::Share, Weight>;
  static constexpr int kArcsInFlight = 4;

  TORCHEXT_HD double initial(int32_t state) const { return p_.trellis.graphs.initial[states_.begin + state]; }

  TORCHEXT_HD bool is_sound(int32_t length) const {
    const Graphs& graphs = p_.trellis.graphs;
    const Frames& frames = p_.trellis.frames;
    const auto bad = [&](bool condition, FaultKind kind, int32_t position, int64_t value) {
      if (condition) p_.faults.report(kind, item_, position, value);
      return condition;
    };
    const Range segments = graphs.segments(item_);
    const int64_t width = frames.scores.sizes[2];
    return !bad(length < 0, kBadLength, 0, frames.lengths(item_)) &&
           !team_.any(segments.size(),
                      [&](int32_t i) {
                        const int32_t pdf = graphs.segment_pdf[segments.begin + i];
                        return bad(pdf >= width, kBadPdf, 0, pdf);
                      }) &&
           !team_.any(frames.targets.given ? length : 0, [&](int32_t t) {
             const int64_t pdf = t < frames.targets.sizes[1] ? frames.targets(item_, t) : kPadding;
             return bad(!in_range(pdf, width), kBadTarget, t, pdf);
           });
  }

  TORCHEXT_HD Weight sum_row(const Row& row, bool from_initial) const {
    team_.sync();
    const auto part = [&](int32_t first, int32_t stride) {
      RunningSum<Semiring> sum;
      for (int32_t s = first; s < states_.size(); s += stride) {
        const Weight path[] = {
            {extended(row[s].score, from_initial ? initial(s) : 0.0), kTropical ? s : row[s].cost}};
        sum.add(path);
      }
      return sum;
    };
    return team_.sum_all(part).result();
  }

  TORCHEXT_HD void leak(const Row& row) const {
    if (p_.log_leak == -kInfinity) return;
    const Weight total = sum_row(row, !forward_);
    team_.for_each(states_.size(), [&](int32_t s) {
      const Weight paths[] = {row[s],
                              {extended(total.score + p_.log_leak, forward_ ? initial(s) : 0.0), total.cost}};
      RunningSum<Semiring> sum;
      sum.add(paths);
      row.set(s, sum.result());
    });
  }

  TORCHEXT_HD void step(Row from, int32_t t, const Row& to) const {
    const Graphs& graphs = p_.trellis.graphs;
    const Frames& frames = p_.trellis.frames;
    const Lists arcs{forward_ ? graphs.entering_end : graphs.leaving_end, graphs.arc_count()};
    const int32_t* others = (forward_ ? graphs.entering_source : graphs.leaving_target).data;
    const int32_t* pdfs = (forward_ ? graphs.entering_pdf : graphs.leaving_pdf).data;
    const double* scores = (forward_ ? graphs.entering_score : graphs.leaving_score).data;

    // Arcs read the previous row and the frame's scores at random, so both go into fast memory if they fit.
    team_.sync();
    Array<double> x{team_.buffer(0, frames.scores.sizes[2]), 0};
    if (x.data != nullptr) x.size = static_cast<int32_t>(frames.scores.sizes[2]);
    team_.for_each(x.size, [&](int32_t pdf) { x.data[pdf] = frames.score(item_, t, pdf); });
    if (double* copy = team_.buffer(1, states_.size())) {
      team_.for_each(states_.size(), [&](int32_t s) { copy[s] = from.scores.data[s]; });
      from.scores.data = copy;
    }
    team_.sync();

    const auto path = [&](int32_t arc) {
      const int32_t other = others[arc];
      const int32_t pdf = pdfs[arc];
      const double emission = x.size > 0 ? x.get(pdf, -kInfinity) : frames.score(item_, t, pdf);
      Weight weight{extended(extended(from.scores.get(other, -kInfinity), scores[arc]), emission)};
      if constexpr (kTropical) weight.cost = arc;
      if constexpr (kExpectation) weight.cost = from.costs[other] + frames.cost(item_, t, pdf);
      return weight;
    };
    const auto part = [&](int32_t /*state*/, const Range& own, int32_t first, int32_t stride) {
      RunningSum<Semiring> sum;
      for (int32_t arc = own.begin + first; arc < own.end; arc += kArcsInFlight * stride) {
        Weight paths[kArcsInFlight];
        for (int k = 0; k < kArcsInFlight; ++k) {
          paths[k] = path(smaller(arc + (k * stride), own.end - 1));
          if (arc + (k * stride) >= own.end) paths[k] = {-kInfinity};
        }
        sum.add(paths);
      }
      return sum;
    };
    team_.sum_lists(
        states_.size(), [&](int32_t s) { return arcs[states_.begin + s]; }, part,
        [&](int32_t s, const RunningSum<Semiring>& sum) { to.set(s, sum.result()); });
  }

  const SweepParams& p_;
  Team& team_;
  int32_t item_;
  bool forward_;
  Range states_;
};

void sweep(const SweepParams& params, Queue queue);

// Adds sign * P to rows[b, t, pdf], where P is the pdf's posterior. If the trellis has costs, it adds
// sign * P * (the expected cost given that pdf - the expected cost) instead.
struct Signal {
  Strided rows;  // contiguous, float32 or float64
  double sign = 1;
};

struct SignalParams {
  Trellis trellis;
  Signal signal;
};

template <class Real, class Team>
TORCHEXT_HD void add_frame_signal(const SignalParams& p, Team& team, int32_t item, int32_t t) {
  const Trellis& trellis = p.trellis;
  const Graphs& graphs = trellis.graphs;
  const Weight total = trellis.totals[item];
  if (trellis.done[item] != 0 || t >= trellis.frames.length(item) || total.score == -kInfinity) return;
  const Range segments = graphs.segments(item);
  const Row before = trellis.row(item, true, t);
  const Row after = trellis.row(item, false, t + 1);
  const auto pdf_of = [&](int32_t i) { return graphs.segment_pdf[segments.begin + i]; };
  const auto range = [&](int32_t i) {
    return pdf_of(i) < 0 ? Range{} : graphs.arcs_of_segment(segments.begin + i);
  };

  const auto part = [&](int32_t i, const Range& arcs, int32_t first, int32_t stride) {
    double sum = 0;
    if (first >= arcs.size()) return sum;
    // The rows of a bad item were never written.
    if (std::isnan(total.score)) return total.score;
    const double score = trellis.frames.score(item, t, pdf_of(i)) - total.score;
    const double cost = trellis.frames.cost(item, t, pdf_of(i)) - total.cost;
    for (int32_t arc = arcs.begin + first; arc < arcs.end; arc += stride) {
      const Weight from = before[graphs.segment_source.data[arc]];
      const Weight to = after[graphs.segment_target.data[arc]];
      const double through =
          extended(extended(from.score, to.score), extended(graphs.segment_score.data[arc], score));
      const double posterior = std::exp(static_cast<Real>(smaller(through, 0.0)));
      sum +=
          trellis.costs == nullptr || posterior == 0 ? posterior : posterior * (from.cost + to.cost + cost);
    }
    return sum;
  };
  team.sum_lists(segments.size(), range, part, [&](int32_t i, double sum) {
    if (in_range(pdf_of(i), p.signal.rows.sizes[2]))
      *p.signal.rows.at<Real>(item, t, pdf_of(i)) += static_cast<Real>(p.signal.sign * sum);
  });
}

void add_signal(const SignalParams& params, Queue queue);

}  // namespace torchext::graph
