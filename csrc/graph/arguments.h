// Checks the arguments that the graph operators share, and runs their sweeps.
#pragma once

#include "core/batch_arguments.h"
#include "graph/sweep/sweep.h"

namespace torchext::graph {

// Leaves room for the kernels' small index arithmetic.
constexpr int64_t kMostEntries = int64_t{1} << 28;

// How many rows each table has, and of which type.
constexpr int kRows[] = {3, 2, 3, 8, 3, 2, 2, 1, 1, 1, 1};
constexpr bool holds_scores(Table table) {
  return table == kStateScores || table == kArcScores || table == kFinalScores;
}

template <class Int, class Real>
Tables<Int, Real> view_tables(const Call& call, const TensorList& tensors, const char* name) {
  require_intact(tensors.size() == kTableCount, name);
  const auto rows = [&]<class T, class... Others>(Table table, Table sized_like, Array<T>& first,
                                                  Others&... others) {
    T* next = call.array<T>(tensors[table], name).data;
    const auto sizes = tensors[table].sizes();
    require_intact(sizes.size() == 2 && sizes[0] == kRows[table] && sizes[1] <= kMostEntries &&
                       sizes[1] == tensors[sized_like].size(1),
                   name);
    for (Array<T>* row : {&first, &others...}) {
      *row = {next, static_cast<int32_t>(sizes[1])};
      next += sizes[1];
    }
  };
  Tables<Int, Real> t;
  rows(kGraphs, kGraphs, t.graph_state_end, t.graph_segment_end, t.graph_final_end);
  rows(kStates, kStates, t.entering_end, t.leaving_end);
  rows(kStateScores, kStates, t.initial, t.final_sum, t.final_best);
  rows(kArcs, kArcs, t.entering_source, t.entering_pdf, t.leaving_target, t.leaving_pdf, t.segment_source,
       t.segment_target, t.leaving_phone, t.leaving_word_end);
  rows(kArcScores, kArcs, t.entering_score, t.leaving_score, t.segment_score);
  rows(kSegments, kSegments, t.segment_pdf, t.segment_end);
  rows(kFinals, kFinals, t.final_state, t.final_word_end);
  rows(kFinalScores, kFinals, t.final_score);
  rows(kArcWords, kArcWords, t.arc_words);
  rows(kFinalWords, kFinalWords, t.final_words);
  return t;
}

Frames view_frames(const Call& call, const Tensor& scores, const Tensor& lengths,
                   const OptionalTensor& log_prior, double acoustic_scale);

struct SweepOptions {
  SemiringKind semiring = SemiringKind::kLog;
  bool both_directions = false;
  double leak = 0;
  Signal signal = {};  // needs both directions
};

// A trellis with the tensors that hold it.
struct Swept {
  Trellis trellis;
  Tensor scores;
  OptionalTensor costs;
  Tensor totals;  // [B, 2]
};

Swept sweep_graphs(Call& call, const Frames& frames, const TensorList& graphs, const char* name,
                   const SweepOptions& options);

// Raises what the kernels reported, if anything.
void raise_fault(const Call& call, const Frames& frames);

}  // namespace torchext::graph
