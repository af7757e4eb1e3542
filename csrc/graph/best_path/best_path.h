// Reads the best paths off a trellis in which each state names its best arc onwards.
#pragma once

#include "graph/trellis.h"

namespace torchext::graph {

struct Paths {
  Reals scores;
  int64_t* pdfs = nullptr;   // [B, T]
  int64_t* words = nullptr;  // [B, most_words], like the next. Both start as zeros
  int64_t* word_frames = nullptr;
  int64_t* word_lengths = nullptr;
  int64_t most_words = 0;
};

void trace_paths(const Trellis& trellis, const Paths& paths, Queue queue);

}  // namespace torchext::graph
