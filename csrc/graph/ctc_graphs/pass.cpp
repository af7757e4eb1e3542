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

}  // namespace

void write_ctc_graphs(Workspace& work, const Transcripts& transcripts, const Tables<int32_t, double>& out,
                      FaultLog faults) {
  const Sorted<uint64_t> sorted = sort_labels(work, transcripts);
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
    const auto score = [&](int32_t from, int32_t to) {
      const bool exists =
          from >= 0 && to <= last && (to - from < 2 || (to % 2 == 1 && unit(to) != unit(from)));
      return exists ? 0.0 : -kInfinity;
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
    const double final = state == last || state + 1 == last ? 0.0 : -kInfinity;
    out.final_sum.set(at, final);
    out.final_best.set(at, final);
    const bool bad_label = state % 2 == 1 && state < last && unit(state) == blank;
    const bool bad_count = state == 0 && transcripts.has_bad_count(item);
    if (bad_label) faults.report(kBadLabel, item, state / 2, transcripts.labels(item, state / 2));
    if (bad_count) faults.report(kBadLabelCount, item, 0, transcripts.counts(item));
    const double initial = state == 0 ? 0.0 : -kInfinity;
    out.initial.set(at, bad_label || bad_count ? double{kNaN} : initial);
    if (state > 0) return;

    out.graph_state_end.set(item, (item + 1) * states);
    out.graph_segment_end.set(item, (item + 1) * (most + 1));
    for (int32_t entry = 0; entry < 2; ++entry) {
      out.final_score.set((2 * item) + entry, entry <= last ? 0.0 : -kInfinity);
      out.final_word_end.set((2 * item) + entry, 0);
    }
  };
  for_each(write, out.initial.size, work.queue());
}

}  // namespace torchext::graph
