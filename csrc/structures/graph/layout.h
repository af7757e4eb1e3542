// The tables of one graph or a batch of them. Lists' ends count over the whole batch, and states within their
// graph.
//
// The arcs are stored three times: by the state they enter, by the state they leave, and by pdf. A segment
// is one graph's arcs with one pdf. Every sum then has a fixed order, and needs no atomics.
#pragma once

#include "core/views.h"

namespace torchext::graph {

// Int and Real are const for readers.
template <class Int, class Real>
struct Tables {
  Array<Int> graph_state_end, graph_segment_end;
  Array<Int> entering_end, leaving_end, final_end;
  Array<Real> initial, final_sum, final_best;
  Array<Int> entering_source, entering_pdf, leaving_target, leaving_pdf, segment_source, segment_target;
  Array<Int> leaving_phone, leaving_transition_id, leaving_word_end;
  Array<Real> entering_score, leaving_score, segment_score;
  Array<Int> segment_pdf;  // -1 marks a segment to skip
  Array<Int> segment_end;
  // A state may have several final entries, each with its own words.
  Array<Int> final_word_end;
  Array<Real> final_score;
  Array<Int> arc_words, final_words;
};

// What can be known of the tables without reading them.
struct Summary {
  int64_t pdf_count = 0;  // 0 where only the device knows it
  int64_t most_arc_words = 0;
  int64_t most_final_words = 0;
  bool has_phones = false;          // every graph has
  bool has_transition_ids = false;  // some graph has; they are 0 in the others
  // One graph, in which only state 0 starts, and the pdfs of the arcs that leave a state rise.
  bool is_deterministic = false;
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
  TORCHEXT_HD Range arcs_of_segment(int32_t segment) const {
    return Lists{segment_end, arc_count()}[segment];
  }

  // These states count over the whole batch.
  TORCHEXT_HD Range leaving(int32_t state) const { return Lists{leaving_end, arc_count()}[state]; }
  TORCHEXT_HD Range finals(int32_t state) const { return Lists{final_end, final_score.size}[state]; }

  TORCHEXT_HD Array<const int32_t> words_of_arc(int32_t arc) const {
    return list_in(arc_words, leaving_word_end, arc);
  }
  TORCHEXT_HD Array<const int32_t> words_of_final(int32_t entry) const {
    return list_in(final_words, final_word_end, entry);
  }

 private:
  TORCHEXT_HD static Array<const int32_t> list_in(Array<const int32_t> entries, Array<const int32_t> ends,
                                                  int32_t list) {
    const Range own = Lists{ends, entries.size}[list];
    return {entries.data + own.begin, own.size()};
  }
};

enum Direction : int8_t { kBackward, kForward };

// Some of the arcs that enter a state, or leave it. A state's tasks follow each other within one tile.
struct alignas(16) Task {
  Range arcs;
  int32_t state = -1;  // only in a state's first task
  int32_t count = 1;   // of the state's tasks
};

constexpr int kTaskFields = sizeof(Task) / sizeof(int32_t);
constexpr int kTileTasks = 32;

// How one large graph's arcs are divided among threads. Other graphs' plans are empty.
struct Plan {
  Array<const int32_t> tasks;  // [direction, task, field], in whole tiles
  // Each segment has two lists of terms: states that only its pdf enters, then its other arcs. An entry is
  // an arc in the order by pdf, and a state's first arc stands for the state.
  Lists terms;
  Array<const int32_t> term_entries;
};

}  // namespace torchext::graph
