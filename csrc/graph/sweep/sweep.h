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

#include "graph/trellis.h"

namespace torchext::graph {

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
        item_(p.trellis.item_at(task / p.directions)),
        forward_(task % p.directions == 1),
        states_(p.trellis.graphs.states(item_)) {}

  TORCHEXT_HD void run() const {
    const Trellis& trellis = p_.trellis;
    if (item_ < 0) return;
    const int32_t length = trellis.frames.length(item_);
    Weight total{kNaN};
    if (lacks_targets(length)) {
      total = {-kInfinity};
    } else if (is_sound(length)) {
      const auto& finals = kTropical ? trellis.graphs.final_best : trellis.graphs.final_sum;
      Row row = trellis.row(item_, forward_, forward_ ? 0 : length);
      team_.for_each(states_.size(), [&](int32_t s) {
        row.set<Semiring>(s, {forward_ ? initial(s) : finals[states_.begin + s]});
      });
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
    if (!forward_)
      team_.for_each(1, [&](int32_t) { trellis.totals.set(item_, {resolved(total.score), total.cost}); });
  }

 private:
  static constexpr bool kTropical = std::is_same_v<Semiring, TropicalSemiring>;
  static constexpr bool kExpectation = std::is_same_v<typename Semiring::Share, Weight>;
  static constexpr int kArcsInFlight = 4;

  TORCHEXT_HD double initial(int32_t state) const { return p_.trellis.graphs.initial[states_.begin + state]; }

  // Such targets are what best_path gives an item without a path.
  TORCHEXT_HD bool lacks_targets(int32_t length) const {
    const Frames& frames = p_.trellis.frames;
    if (!kExpectation || !frames.targets.given || length <= 0) return false;
    return !team_.any(length + (frames.targets_must_end ? 1 : 0),
                      [&](int32_t t) { return frames.target(item_, t) != kPadding; });
  }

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
           !bad(frames.has_extra_target(item_, length), kExtraTarget, length, 0) &&
           !team_.any(segments.size(),
                      [&](int32_t i) {
                        const int32_t pdf = graphs.segment_pdf[segments.begin + i];
                        return bad(pdf >= width, kBadPdf, 0, pdf);
                      }) &&
           !team_.any(frames.targets.given ? length : 0, [&](int32_t t) {
             const int64_t pdf = frames.target(item_, t);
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
      row.set<Semiring>(s, sum.result());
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
      Weight weight{extended(extended(from.scores.get(other, -kInfinity), emission), scores[arc])};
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
        [&](int32_t s, const RunningSum<Semiring>& sum) { to.set<Semiring>(s, sum.result()); });
  }

  const SweepParams& p_;
  Team& team_;
  int32_t item_;
  bool forward_;
  Range states_;
};

void sweep(const SweepParams& params, Queue queue);

}  // namespace torchext::graph
