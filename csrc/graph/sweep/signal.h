// From both directions of sweep.h to the Signal. A Team takes one frame of one item.
#pragma once

#include "graph/trellis.h"

namespace torchext::graph {

struct SignalParams {
  Trellis trellis;
  Signal signal;
};

template <class Real, class Team>
TORCHEXT_HD void add_frame_signal(const SignalParams& p, Team& team, int32_t index, int32_t t) {
  const Trellis& trellis = p.trellis;
  const Graphs& graphs = trellis.graphs;
  const int32_t item = trellis.item_at(index);
  const Weight total = trellis.totals[item];
  if (item < 0 || t >= trellis.frames.length(item) || total.score == -kInfinity) return;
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
