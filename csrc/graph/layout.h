// The tables of one graph or a batch of them, which torchext/structures/_graph_tables.py and ctc/ctc.h make.
// A table is a tensor [rows, entries]. Lists' ends count over the whole batch, and states within their graph.
//
// The arcs are stored three times: by the state they enter, by the state they leave, and by pdf. A segment
// is one graph's arcs with one pdf. Every sum then has a fixed order, and needs no atomics.
#pragma once

#include "core/views.h"

namespace torchext::graph {

// The order of GraphTables. The last four are [n + kSizeBias, 0].
enum Table : int8_t {
  kGraphs,
  kStates,
  kStateScores,
  kArcs,
  kArcScores,
  kSegments,
  kFinals,
  kFinalScores,
  kArcWords,
  kFinalWords,
  kPlan,      // see rescaled/rescaled.h. Without one it has kSizeBias entries
  kPdfCount,  // 0 where only the device knows it
  kMostArcWords,
  kMostFinalWords,
  kHasPhones,
  kTableCount,
};

// Int and Real are const for readers.
template <class Int, class Real>
struct Tables {
  Array<Int> graph_state_end, graph_segment_end, graph_final_end;
  Array<Int> entering_end, leaving_end;
  Array<Real> initial, final_sum, final_best;
  Array<Int> entering_source, entering_pdf, leaving_target, leaving_pdf, segment_source, segment_target;
  Array<Int> leaving_phone, leaving_word_end;
  Array<Real> entering_score, leaving_score, segment_score;
  Array<Int> segment_pdf;  // -1 marks a segment to skip
  Array<Int> segment_end;
  Array<Int> final_state, final_word_end;
  Array<Real> final_score;
  Array<Int> arc_words, final_words;
};

struct Graphs : Tables<const int32_t, const double> {
  TORCHEXT_HD int32_t count() const { return graph_state_end.size; }
  TORCHEXT_HD int32_t state_count() const { return initial.size; }
  TORCHEXT_HD int32_t arc_count() const { return leaving_pdf.size; }

  // A single graph serves every item.
  TORCHEXT_HD int32_t graph_of(int32_t item) const { return count() == 1 ? 0 : item; }
  TORCHEXT_HD Range states(int32_t item) const {
    return Lists{graph_state_end, state_count()}[graph_of(item)];
  }
  TORCHEXT_HD Range segments(int32_t item) const {
    return Lists{graph_segment_end, segment_pdf.size}[graph_of(item)];
  }
  TORCHEXT_HD Range finals(int32_t item) const {
    return Lists{graph_final_end, final_state.size}[graph_of(item)];
  }
  TORCHEXT_HD Range arcs_of_segment(int32_t segment) const {
    return Lists{segment_end, arc_count()}[segment];
  }
};

enum FaultKind : int8_t { kBadLength = 1, kBadPdf, kBadTarget, kBadLabelCount, kBadLabel };

}  // namespace torchext::graph
