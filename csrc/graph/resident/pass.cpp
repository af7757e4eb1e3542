// What comes before and after the sweeps of resident.h.
#include "parallel/pass.h"

#include <numbers>

#include "graph/resident/resident.h"
#include "graph/warps.h"

namespace torchext::graph::resident {
namespace {

Sweep prepare(Workspace& work, const Trellis& trellis, const Schedule& schedule, bool probabilities) {
  const Frames& frames = trellis.frames;
  Sweep sweep{schedule, trellis.totals.size, static_cast<int32_t>(frames.scores.sizes[1]),
              trellis.graphs.segment_pdf.size};
  sweep.arcs = work.allocate<ArcRow>(sweep.rows);
  sweep.lengths = work.allocate<int32_t>(sweep.items);
  sweep.emissions = work.allocate<double>(sweep.emission_row(sweep.items, 0));
  const ArcRow* given = schedule.arcs;
  const auto write = TORCHEXT_LAMBDA(int32_t i) {
    if (i < sweep.items) sweep.lengths[i] = larger(frames.length(i), 0);
    const int32_t row = i / kTileLanes;
    const int32_t lane = i % kTileLanes;
    if (row >= sweep.rows) return;
    const uint32_t last = sweep.values() - 1;
    const uint32_t others = given[row].others[lane];
    sweep.arcs[row].others[lane] = smaller(others & 0xffffU, last) | (smaller(others >> 16U, last) << 16U);
    for (int j = 0; j < 2; ++j) {
      const double score = given[row].weights[lane].of[j];
      sweep.arcs[row].weights[lane].of[j] = probabilities ? std::exp(score) : score;
    }
  };
  for_each(write, larger(sweep.rows * kTileLanes, sweep.items), work.queue());
  return sweep;
}

// step(item, t, lane) for each frame within its item's length, by a warp.
template <class Step>
void for_each_frame(const Sweep& sweep, const Step& step, Queue queue) {
  const auto by_frame = TORCHEXT_LAMBDA(int32_t row, int lane) {
    const int32_t item = row / sweep.frames;
    if (row % sweep.frames < sweep.lengths[item]) step(item, row % sweep.frames, lane);
  };
  for_each_warp(by_frame, int64_t{sweep.items} * sweep.frames, queue, sweep.segments);
}

// A score, and as the cost what has it. The lower wins a tie.
struct Better {
  TORCHEXT_HD Weight operator()(const Weight& a, const Weight& b) const {
    return TropicalSemiring::better(a, b);
  }
};

}  // namespace

Array<const bool> finish_items(Workspace& work, const Trellis& trellis, int64_t cells,
                               const Schedule& schedule, double leak, const Signal& signal) {
  // 150 bits so that a posterior of 0 stays 0 in float32, and the rest for the count of frames.
  constexpr double kLeastOverlap = 0x1p190;
  const Queue queue = work.queue();
  const Frames& frames = trellis.frames;
  const Array<const int32_t> pdfs = trellis.graphs.segment_pdf;
  const Array<Weight> totals = trellis.totals;
  const Array<bool> left = work.scratch<bool>(totals.size);
  Workspace passing = work.nested();
  SumSweep sweep{prepare(passing, trellis, schedule, true), block_items_for(schedule, totals.size), leak};
  const int64_t padded = int64_t{sweep.groups()} * sweep.block_items;
  const int64_t codes = padded * sweep.frames * sweep.ports;
  sweep.stored = codes * sizeof(Code) <= cells * sizeof(double) ? reinterpret_cast<Code*>(trellis.scores)
                                                                : passing.allocate<Code>(codes);
  sweep.states = passing.allocate<double>(2 * padded * sweep.state_size());
  sweep.exponents = passing.allocate<double>(2 * int64_t{sweep.items});
  // [item, t]. A shift is NaN where a score is.
  auto* shifts = passing.allocate<double>(int64_t{sweep.items} * sweep.frames);
  auto* overlaps = passing.allocate<double>(int64_t{sweep.items} * sweep.frames);

  const auto write_emissions = TORCHEXT_LAMBDA(int32_t item, int32_t t, int lane) {
    double* row = sweep.emissions + sweep.emission_row(item, t);
    double top = -kInfinity;
    for (int32_t i = lane; i < pdfs.size; i += kWarpLanes) {
      row[i] = without_nan(frames.score(item, t, pdfs.data[i]));
      top = larger(top, row[i]);
    }
    top = across_warp(top, [](double a, double b) { return larger(a, b); });
    const bool sound = std::isfinite(top);
    for (int32_t i = lane; i < pdfs.size; i += kWarpLanes) row[i] = sound ? std::exp(row[i] - top) : 0.0;
    if (lane == 0) shifts[(item * sweep.frames) + t] = sound ? top : double{kNaN};
  };
  for_each_frame(sweep, write_emissions, queue);
  sweep_half(sweep, 0, queue);
  sweep_half(sweep, 1, queue);

  const auto write_overlap = TORCHEXT_LAMBDA(int32_t item, int32_t t, int lane) {
    const double* row = sweep.emissions + sweep.emission_row(item, t);
    double sum = 0;
    for (int32_t i = lane; i < pdfs.size; i += kWarpLanes) sum += row[i];
    sum = across_warp(sum, [](double a, double b) { return a + b; });
    if (lane == 0) overlaps[(item * sweep.frames) + t] = sum;
  };
  for_each_frame(sweep, write_overlap, queue);

  const auto length = TORCHEXT_LAMBDA(int32_t item) { return sweep.lengths[item]; };
  const auto shift = TORCHEXT_LAMBDA(int32_t item, int32_t t) {
    const double overlap = overlaps[(item * sweep.frames) + t];
    return overlap >= kLeastOverlap && overlap < kInfinity ? shifts[(item * sweep.frames) + t] : double{kNaN};
  };
  const auto settle = TORCHEXT_LAMBDA(int32_t item, double sum) {
    double total = kNaN;
    if (sweep.lengths[item] > 0) {
      int exponent = 0;
      const double mantissa = std::frexp(overlaps[int64_t{item} * sweep.frames], &exponent);
      double log2_scale = exponent - (2 * kTopExponent);
      for (int i = 0; i < 2; ++i) log2_scale -= sweep.exponents[(2 * int64_t{item}) + i];
      total = sum + std::log(mantissa) + (log2_scale * std::numbers::ln2);
    }
    left.set(item, !std::isfinite(resolved(total)));
    totals.set(item, {total});
  };
  sum_groups(length, shift, settle, sweep.items, queue);

  const Strided& out = signal.rows;
  const double sign = signal.sign;
  const auto add = TORCHEXT_LAMBDA(int32_t item, int32_t t, int lane) {
    if (left[item]) return;
    const double* row = sweep.emissions + sweep.emission_row(item, t);
    const double factor = sign / overlaps[(item * sweep.frames) + t];
    for (int32_t i = lane; i < pdfs.size; i += kWarpLanes) {
      if (in_range(pdfs.data[i], out.sizes[2]))
        *out.at<float>(item, t, pdfs.data[i]) += static_cast<float>(factor * row[i]);
    }
  };
  if (out.given) for_each_frame(sweep, add, queue);
  return left;
}

void find_paths(Workspace& work, Trellis& trellis, const Schedule& schedule, FaultLog faults) {
  const Graphs& graphs = trellis.graphs;
  const Frames& frames = trellis.frames;
  const Array<Weight> totals = trellis.totals;
  auto* path_arcs = work.allocate<int32_t>(totals.size * frames.scores.sizes[1]);
  trellis.path_arcs = path_arcs;
  Workspace passing = work.nested();
  BestSweep sweep{prepare(passing, trellis, schedule, false)};
  sweep.onward = passing.allocate<double>(sweep.items * (sweep.frames + int64_t{1}) * sweep.classes);

  const auto write_emissions = TORCHEXT_LAMBDA(int32_t item, int32_t t, int lane) {
    double* row = sweep.emissions + sweep.emission_row(item, t);
    for (int32_t i = lane; i < sweep.segments; i += kWarpLanes)
      row[i] = without_nan(frames.score(item, t, graphs.segment_pdf.data[i]));
  };
  for_each_frame(sweep, write_emissions, work.queue());
  sweep_best(sweep, work.queue());

  const DType dtype = frames.scores.dtype;
  const int64_t element_bytes = dtype == DType::kFloat64 ? 8 : (dtype == DType::kFloat32 ? 4 : 2);
  // The sweep keeps no arcs. Choosing again among those of the path's own states costs far less.
  const auto walk = TORCHEXT_LAMBDA(int32_t item, int lane) {
    const auto onward = [&](int32_t t, int32_t state) {
      const int32_t own = sweep.classes_of[clamped(state, 0, graphs.state_count() - 1)];
      return sweep.row(item, t)[smaller(own, sweep.classes - 1)];
    };
    const auto best_of = [&](const Range& range, const auto& score_of) {
      Weight best{-kInfinity, static_cast<double>(range.begin)};
      for (int32_t i = range.begin + lane; i < range.end; i += kWarpLanes) {
        const double score = score_of(i);
        if (score > best.score) best = {score, static_cast<double>(i)};
      }
      return across_warp(best, Better{});
    };
    const Weight first = best_of({0, graphs.state_count()},
                                 [&](int32_t state) { return onward(0, state) + graphs.initial[state]; });
    const bool bad = frames.length(item) < 0;
    const double total = bad ? double{kNaN} : resolved(first.score);
    if (lane == 0) {
      if (bad) faults.report(kBadLength, item, 0, frames.lengths(item));
      totals.set(item, {total, first.cost});
    }
    auto state = static_cast<int32_t>(first.cost);
    const int32_t length = total > -kInfinity ? sweep.lengths[item] : 0;
    for (int32_t t = 0; t < length; ++t) {
      // Each frame waits for the one before.
      constexpr int32_t kFramesAhead = 3;
      constexpr int32_t kLine = 16;
      if (kOnGpu && t + kFramesAhead < length) {
        for (int32_t i = lane * kLine; i < sweep.classes; i += kWarpLanes * kLine)
          prefetch(sweep.row(item, t + kFramesAhead) + i);
        const int64_t pdf = frames.scores.sizes[2] * lane / kWarpLanes;
        prefetch(frames.scores.at<char>(0) +
                 (frames.scores.offset(item, t + kFramesAhead, pdf) * element_bytes));
      }
      const auto arc = static_cast<int32_t>(best_of(graphs.leaving(state), [&](int32_t i) {
                                              return onward(t + 1, graphs.leaving_target.data[i]) +
                                                     frames.score(item, t, graphs.leaving_pdf.data[i]) +
                                                     graphs.leaving_score.data[i];
                                            }).cost);
      if (lane == 0) path_arcs[(item * sweep.frames) + t] = arc;
      state = graphs.leaving_target[arc];
    }
  };
  for_each_warp(walk, sweep.items, work.queue(), int64_t{sweep.frames} * kTileLanes);
}

}  // namespace torchext::graph::resident
