// Writes the tables of CTC graphs. For L labels, states 0 .. 2L stand for blank, label 1, blank, ... blank.
//
// Every item gets the room of the longest: 2L + 1 states with three arcs each, L + 1 segments and two final
// entries. Arcs that it lacks score -inf. A thread writes one state's part.
#pragma once

#include "core/fault.h"
#include "graph/layout.h"

namespace torchext::graph {

constexpr int kCtcMoves = 3;  // stay, step, skip

struct WriteCtc {
  Indices labels;  // [B, L]
  Indices label_counts;
  int32_t blank = 0;
  FaultLog faults;
  Tables<int32_t, double> out;

  TORCHEXT_HD void operator()(int64_t index) const {
    const auto most = static_cast<int32_t>(labels.sizes[1]);
    const int32_t states = (2 * most) + 1;
    const auto item = static_cast<int32_t>(index / states);
    const auto state = static_cast<int32_t>(index % states);
    const auto at = static_cast<int32_t>(index);
    const bool bad_count = !in_range(label_counts(item), most + 1);
    const int32_t count = bad_count ? 0 : static_cast<int32_t>(label_counts(item));
    const auto unit = [&](int32_t s) { return s % 2 == 1 && s < 2 * count ? label(item, s / 2) : blank; };
    const auto score = [&](int32_t from, int32_t to) {
      const bool exists =
          from >= 0 && to <= 2 * count && (to - from < 2 || (to % 2 == 1 && unit(to) != unit(from)));
      return exists ? 0.0 : -kInfinity;
    };

    const int32_t by_pdf = state % 2 == 0 ? state / 2 : place_label(item, state / 2, count);
    for (int32_t move = 0; move < kCtcMoves; ++move) {
      const int32_t arc = (kCtcMoves * at) + move;
      const int32_t from = larger(state - move, 0);
      out.entering_source.set(arc, from);
      out.entering_pdf.set(arc, unit(state));
      out.entering_score.set(arc, score(state - move, state));
      out.leaving_target.set(arc, smaller(state + move, states - 1));
      out.leaving_pdf.set(arc, unit(state + move));
      out.leaving_score.set(arc, score(state, state + move));
      out.leaving_phone.set(arc, 0);
      out.leaving_word_end.set(arc, 0);
      const int32_t sorted = (kCtcMoves * ((item * states) + by_pdf)) + move;
      out.segment_source.set(sorted, from);
      out.segment_target.set(sorted, state);
      out.segment_score.set(sorted, score(state - move, state));
    }
    out.entering_end.set(at, kCtcMoves * (at + 1));
    out.leaving_end.set(at, kCtcMoves * (at + 1));
    const double final = state == 2 * count || state + 1 == 2 * count ? 0.0 : -kInfinity;
    out.final_sum.set(at, final);
    out.final_best.set(at, final);
    out.initial.set(at, -kInfinity);
    if (state == 0) write_item(item, count, bad_count);
  }

 private:
  // The blank for a bad label.
  TORCHEXT_HD int32_t label(int32_t item, int32_t position) const {
    const int64_t value = labels(item, position);
    return in_range(value, std::numeric_limits<int32_t>::max()) ? static_cast<int32_t>(value) : blank;
  }

  // Writes a label's segment, and returns its state's place in the order by pdf, which follows the blanks.
  // Of equal labels, the last one's segment holds all their arcs.
  TORCHEXT_HD int32_t place_label(int32_t item, int32_t position, int32_t count) const {
    const auto most = static_cast<int32_t>(labels.sizes[1]);
    int32_t rank = position;
    int32_t end = position + 1;
    int32_t pdf = -1;
    if (position < count) {
      const int32_t own = label(item, position);
      int32_t lower = 0;
      int32_t earlier = 0;
      bool last = true;
      for (int32_t other = 0; other < count; ++other) {
        const int32_t value = label(item, other);
        lower += value < own ? 1 : 0;
        earlier += value == own && other < position ? 1 : 0;
        last &= value != own || other <= position;
      }
      rank = lower + earlier;
      end = last ? rank + 1 : lower;
      pdf = last && own != blank ? own : -1;
    }
    write_segment(item, 1 + rank, pdf, most + 1 + end);
    return most + 1 + rank;
  }

  TORCHEXT_HD void write_segment(int32_t item, int32_t segment, int32_t pdf, int32_t states_so_far) const {
    const auto most = static_cast<int32_t>(labels.sizes[1]);
    out.segment_pdf.set((item * (most + 1)) + segment, pdf);
    out.segment_end.set((item * (most + 1)) + segment,
                        kCtcMoves * ((item * ((2 * most) + 1)) + states_so_far));
  }

  TORCHEXT_HD void write_item(int32_t item, int32_t count, bool bad) const {
    const auto most = static_cast<int32_t>(labels.sizes[1]);
    if (bad) faults.report(kBadLabelCount, item, 0, label_counts(item));
    for (int32_t position = 0; position < count; ++position) {
      if (label(item, position) != blank) continue;
      faults.report(kBadLabel, item, position, labels(item, position));
      bad = true;
    }
    out.initial.set(item * ((2 * most) + 1), bad ? kNaN : 0.0);
    out.graph_state_end.set(item, (item + 1) * ((2 * most) + 1));
    out.graph_segment_end.set(item, (item + 1) * (most + 1));
    out.graph_final_end.set(item, 2 * (item + 1));
    write_segment(item, 0, blank, most + 1);
    for (int32_t entry = 0; entry < 2; ++entry) {
      out.final_state.set((2 * item) + entry, larger((2 * count) - entry, 0));
      out.final_score.set((2 * item) + entry, entry <= 2 * count ? 0.0 : -kInfinity);
      out.final_word_end.set((2 * item) + entry, 0);
    }
  }
};

}  // namespace torchext::graph
