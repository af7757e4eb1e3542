#include "parallel/pass.h"

#include "graph/ctc_graphs/ctc_graphs.h"

namespace torchext::graph {
namespace {

constexpr int kLabelBits = 31;

// Each item's positions in the order of their labels, with the padding last.
Sorted<uint64_t> sort_labels(Workspace& work, const Transcripts& transcripts) {
  const int64_t items = transcripts.labels.sizes[0];
  const int32_t most = transcripts.most();
  const Array<uint64_t> keys = work.scratch<uint64_t>(items * most);
  const auto write_key = TORCHEXT_LAMBDA(int32_t i) {
    const int32_t item = i / most;
    const int32_t label = i % most < transcripts.count(item) ? transcripts.label(item, i % most) : kNoLabel;
    keys.set(i, (uint64_t(item) << kLabelBits) | label);
  };
  for_each(write_key, keys.size, work.queue());
  return stable_sort(work, Array<const uint64_t>(keys), kLabelBits + bits_for(items));
}

// The first of the keys that equal the one at `last`.
TORCHEXT_DEVICE int32_t first_equal(const Array<uint64_t>& keys, int32_t low, int32_t last) {
  for (int32_t high = last; low < high;) {
    const int32_t middle = low + ((high - low) / 2);
    if (keys[middle] < keys[last]) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// -1 if there is none.
TORCHEXT_DEVICE int32_t arc_with(const Graphs& graph, int32_t state, int32_t pdf) {
  const Range arcs = graph.leaving(state);
  if (arcs.size() == 0) return -1;
  const int32_t arc = arcs.begin + Lists{{graph.leaving_pdf.data + arcs.begin, arcs.size()}}.find(pdf - 1);
  return graph.leaving_pdf[arc] == pdf ? arc : -1;
}

// For each state of each item, the denominator's state after the same frames, or -1 if it has no such path.
Array<int32_t> follow(Workspace& work, const Transcripts& transcripts, const Graphs& denominator) {
  const int32_t states = (2 * transcripts.most()) + 1;
  const int64_t items = denominator.count() == 0 ? 0 : transcripts.labels.sizes[0];
  const Array<int32_t> twins = work.scratch<int32_t>(items * states);
  const auto walk = TORCHEXT_LAMBDA(int32_t item) {
    int32_t twin = 0;
    for (int32_t state = 0; state < states; ++state) {
      twins.set((item * states) + state, twin);
      if (state >= 2 * transcripts.count(item)) twin = -1;
      if (twin < 0) continue;
      const int32_t pdf = state % 2 == 0 ? transcripts.label(item, state / 2) : transcripts.blank;
      twin = denominator.leaving_target.get(arc_with(denominator, twin, pdf), -1);
    }
  };
  for_each_task(walk, items, work.queue());
  return twins;
}

}  // namespace

void write_ctc_graphs(Workspace& work, const Transcripts& transcripts, const Graphs& denominator,
                      const Tables<int32_t, double>& out, FaultLog faults) {
  const Sorted<uint64_t> sorted = sort_labels(work, transcripts);
  const Array<int32_t> twins = follow(work, transcripts, denominator);
  const int32_t most = transcripts.most();
  const int32_t blank = transcripts.blank;
  const int32_t states = (2 * most) + 1;

  // A thread writes one state's part, and that of the state with the same place in the order by pdf: the
  // blanks, then the sorted labels.
  const auto write = TORCHEXT_LAMBDA(int32_t at) {
    const int32_t item = at / states;
    const int32_t state = at % states;
    const int32_t count = transcripts.count(item);
    const int32_t last = 2 * count;
    const auto unit = [&](int32_t s) {
      return s % 2 == 1 && s < last ? transcripts.label(item, s / 2) : blank;
    };
    const auto twin = [&](int32_t s) { return twins[(item * states) + s]; };
    bool is_unlike_ctc = false;
    const auto score = [&](int32_t from, int32_t to) {
      const bool exists =
          from >= 0 && to <= last && (to - from < 2 || (to % 2 == 1 && unit(to) != unit(from)));
      if (!exists || twins.size == 0) return exists ? 0.0 : -kInfinity;
      if (twin(to) < 0) return -kInfinity;
      const int32_t arc = arc_with(denominator, twin(from), unit(to));
      is_unlike_ctc |= denominator.leaving_target.get(arc, -1) != twin(to);
      return denominator.leaving_score.get(arc, -kInfinity);
    };
    const auto final_score = [&](int32_t s) {
      if (s < 0 || s + 1 < last || s > last) return -kInfinity;
      return twins.size == 0 ? 0.0 : denominator.final_sum.get(twin(s), -kInfinity);
    };
    const int32_t first = item * most;
    const int32_t rank = first + state - most - 1;
    const int32_t by_pdf = state <= most ? 2 * state : (2 * (sorted.values[rank] - first)) + 1;

    for (int32_t move = 0; move < kCtcMoves; ++move) {
      const int32_t arc = (kCtcMoves * at) + move;
      out.entering_source.set(arc, larger(state - move, 0));
      out.entering_pdf.set(arc, unit(state));
      out.entering_score.set(arc, score(state - move, state));
      out.leaving_target.set(arc, smaller(state + move, states - 1));
      out.leaving_pdf.set(arc, unit(state + move));
      out.leaving_score.set(arc, score(state, state + move));
      out.leaving_phone.set(arc, 0);
      out.leaving_transition_id.set(arc, 0);
      out.leaving_word_end.set(arc, 0);
      out.segment_source.set(arc, larger(by_pdf - move, 0));
      out.segment_target.set(arc, by_pdf);
      out.segment_score.set(arc, score(by_pdf - move, by_pdf));
    }
    // Of equal labels, the last one's segment holds all their arcs.
    if (state >= most) {
      const bool holds = state == most || sorted.keys[rank] != sorted.keys.get(rank + 1, ~uint64_t{0});
      const int32_t end = holds ? at + 1 : at - (rank - first_equal(sorted.keys, first, rank));
      const int32_t segment = (item * (most + 1)) + state - most;
      out.segment_pdf.set(segment, holds && (state == most || unit(by_pdf) != blank) ? unit(by_pdf) : -1);
      out.segment_end.set(segment, kCtcMoves * end);
    }

    out.entering_end.set(at, kCtcMoves * (at + 1));
    out.leaving_end.set(at, kCtcMoves * (at + 1));
    out.final_end.set(at, (2 * item) + clamped(state + 2 - last, 0, 2));
    out.final_sum.set(at, final_score(state));
    out.final_best.set(at, final_score(state));
    const bool bad_label = state % 2 == 1 && state < last && unit(state) == blank;
    const bool bad_count = state == 0 && transcripts.has_bad_count(item);
    if (bad_label) faults.report(kBadLabel, item, state / 2, transcripts.labels(item, state / 2));
    if (bad_count) faults.report(kBadLabelCount, item, 0, transcripts.counts(item));
    if (is_unlike_ctc) faults.report(kBadDenominator, item, 0, 0);
    const double initial = state == 0 ? denominator.initial[0] : -kInfinity;
    out.initial.set(at, bad_label || bad_count || is_unlike_ctc ? double{kNaN} : initial);
    if (state > 0) return;

    out.graph_state_end.set(item, (item + 1) * states);
    out.graph_segment_end.set(item, (item + 1) * (most + 1));
    for (int32_t entry = 0; entry < 2; ++entry) {
      out.final_score.set((2 * item) + entry, final_score(last - 1 + entry));
      out.final_word_end.set((2 * item) + entry, 0);
    }
  };
  for_each(write, out.initial.size, work.queue());
}

}  // namespace torchext::graph
