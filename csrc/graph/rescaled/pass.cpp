// Turns the graph and the scores into the probabilities of rescaled.h, and runs its steps.
#include "parallel/pass.h"

#include <numbers>

#include "graph/rescaled/rescaled.h"

namespace torchext::graph::rescaled {
namespace {

// NaN for a score so large that the bound on the error would not hold. No item is then done.
TORCHEXT_DEVICE double probability(double score) {
  constexpr double kLargestScore = 13;
  return score <= kLargestScore ? std::exp(score) : double{kNaN};
}

TORCHEXT_DEVICE double larger_or_nan(double a, double b) { return std::isnan(a) || a > b ? a : b; }

void prepare_graph(const Rows& rows, const Graphs& graphs, const Plan& plan, Queue queue) {
  const auto write = TORCHEXT_LAMBDA(int32_t i) {
    if (i < rows.states) {
      rows.starts[i] = probability(graphs.final_sum[i]);
      rows.starts[rows.states + i] = probability(graphs.initial[i]);
    }
    if (i >= rows.arcs) return;
    for (int direction = 0; direction < 2; ++direction) {
      double& weight = rows.arc_list[(direction * rows.arcs) + i].weight;
      weight = probability(weight);
    }
    const int32_t term = plan.term_entries[i];
    rows.terms[i] = {rows.state_index(graphs.segment_source[term]),
                     rows.state_index(graphs.segment_target[term]), probability(graphs.segment_score[term])};
    if (rows.mode != Mode::kLeaky) return;
    rows.arc_leaks[i] = 1;
    rows.arc_leaks[rows.arcs + i] = probability(graphs.initial[graphs.entering_source[i]]);
    rows.arc_leaks[(2 * rows.arcs) + i] = probability(graphs.initial[graphs.segment_source[term]]);
  };
  for_each(write, larger(rows.arcs, rows.states), queue);
}

template <class T>
void prepare_frames(Workspace& work, const Rows& rows, const Frames& frames, Array<const int32_t> pdfs) {
  // Frames::score in two halves, so that a step can load several scores before it waits for any.
  const auto load = TORCHEXT_LAMBDA(int32_t item, int32_t t, int32_t pdf) {
    return in_range(pdf, frames.scores.sizes[2]) ? *frames.scores.at<T>(item, t, pdf) : T{};
  };
  const auto scale = TORCHEXT_LAMBDA(T value, int32_t pdf) {
    return in_range(pdf, frames.scores.sizes[2])
               ? frames.scale(static_cast<Wide<T>>(value), frames.prior(pdf))
               : double{kNaN};
  };
  const int32_t parts = rows.parts();
  const int64_t count = frames.scores.sizes[0] * rows.frames * parts;
  Workspace passing = work.nested();
  auto* maxima = passing.allocate<double>(count);  // [item, t, part]
  const auto find_maximum = TORCHEXT_LAMBDA(int64_t index) {
    const auto row = static_cast<int32_t>(index / parts);
    const int32_t item = row / rows.frames;
    const int32_t t = row % rows.frames;
    if (t >= rows.lengths[item]) return;
    double top = -kInfinity;
    constexpr int64_t kLoads = 8;
    for (int64_t first = index - (int64_t{row} * parts); first < pdfs.size; first += kLoads * parts) {
      int32_t own[kLoads];
      T values[kLoads];
      for (int64_t i = 0; i < kLoads; ++i)
        own[i] = pdfs.data[smaller<int64_t>(first + (i * parts), pdfs.size - 1)];
      for (int i = 0; i < kLoads; ++i) values[i] = load(item, t, own[i]);
      TORCHEXT_UNROLL
      for (int i = 0; i < kLoads; ++i) top = larger_or_nan(top, scale(values[i], own[i]));
    }
    maxima[index] = top;
  };
  for_each(find_maximum, count, work.queue());

  const auto write_shift = TORCHEXT_LAMBDA(int64_t index) {
    const auto t = static_cast<int32_t>(index / rows.items);
    const auto item = static_cast<int32_t>(index % rows.items);
    const bool counts = t < rows.lengths[item];
    double top = -kInfinity;
    for (int32_t part = 0; counts && part < parts; ++part)
      top = larger_or_nan(top, maxima[(((int64_t{item} * rows.frames) + t) * parts) + part]);
    bool sound = std::isfinite(top);
    if (rows.mode == Mode::kCosts) {
      const int64_t pdf = counts ? frames.target(item, t) : -1;
      sound = sound && in_range(pdf, frames.scores.sizes[2]);
      const int32_t segment = sound ? Lists{pdfs}.find(static_cast<int32_t>(pdf - 1)) : 0;
      rows.wanted[index] = pdfs[segment] == pdf ? static_cast<uint32_t>(segment) * rows.lanes : ~0U;
    }
    // A shift that varies with the frame makes rounding errors random. On scores that repeat, they would add
    // up.
    const double turns = t * std::numbers::phi;
    rows.shifts[index] = sound ? top + (turns - std::floor(turns)) : double{kNaN};
  };
  for_each(write_shift, rows.at(0, rows.frames, 0), work.queue());

  const auto write_emissions = TORCHEXT_LAMBDA(int64_t index) {
    const auto [t, segment, lane] = rows.cell(index);
    const int32_t pdf = pdfs.data[segment];
    const Quad<double> shifts = quad_at(rows.shifts + rows.at(0, t, lane * kQuad));
    T values[kQuad] = {};
    for (int k = 0; k < kQuad; ++k) {
      if (!std::isnan(shifts.of[k])) values[k] = load((lane * kQuad) + k, t, pdf);
    }
    Quad<Code> codes{};
    TORCHEXT_UNROLL
    for (int k = 0; k < kQuad; ++k) {
      if (!std::isnan(shifts.of[k]))
        codes.of[k] = encode(kTop * std::exp(scale(values[k], pdf) - shifts.of[k]));
    }
    rows.emissions[index] = codes;
  };
  for_each(write_emissions, rows.cells(), work.queue());
}

}  // namespace

Array<const bool> finish_items(Workspace& work, const Trellis& trellis, int64_t cells, const Plan& plan,
                               double leak, const Signal& signal) {
  const Array<bool> left = work.scratch<bool>(trellis.totals.size);
  Workspace passing = work.nested();
  const Mode without_costs = leak > 0 ? Mode::kLeaky : Mode::kPlain;
  Rows rows{tile(passing, trellis, plan, kQuad), trellis.costs != nullptr ? Mode::kCosts : without_costs,
            leak};
  const auto allocate = [&]<class T>(T*& array, int64_t count, double* spare = nullptr) {
    const bool fits = spare != nullptr && count * sizeof(T) <= cells * sizeof(double);
    array = fits ? reinterpret_cast<T*>(spare) : passing.allocate<T>(count);
  };
  const int64_t by_frame = rows.at(0, rows.frames, 0);
  const int64_t by_row = rows.at(2, 0, 0);
  allocate(rows.terms, rows.arcs);
  if (rows.mode == Mode::kLeaky) allocate(rows.arc_leaks, 3 * int64_t{rows.arcs});
  allocate(rows.starts, 2 * int64_t{rows.states});
  allocate(rows.shifts, by_frame);
  allocate(rows.emissions, rows.cells());
  allocate(rows.codes, rows.row(2, 0, 0), trellis.scores);
  if (rows.mode == Mode::kCosts) {
    allocate(rows.wanted, by_frame);
    allocate(rows.costs, rows.row(2, 0, 0), trellis.costs);
  }
  allocate(rows.peaks, by_row);
  allocate(rows.sums, by_row);
  allocate(rows.inverse_overlaps, by_row / 2);
  backend::fill_bytes(rows.peaks, 0, by_row * sizeof(Code), work.queue());

  prepare_graph(rows, trellis.graphs, plan, work.queue());
  dispatch_floating(trellis.frames.scores.dtype, [&]<class T>() {
    prepare_frames<T>(passing, rows, trellis.frames, trellis.graphs.segment_pdf);
  });
  sweep_rows(passing, rows);
  settle(rows, trellis, left, work.queue());
  if (signal.rows.given) add_signal(passing, rows, trellis, plan, left, signal);
  return left;
}

}  // namespace torchext::graph::rescaled
