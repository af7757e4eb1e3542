#include "parallel/pass.h"

#include "graph/best_path/best_path.h"

namespace torchext::graph {
namespace {

TORCHEXT_DEVICE int32_t best_final(const Graphs& graphs, int32_t state) {
  const Range finals = graphs.finals(state);
  int32_t best = -1;
  for (int32_t entry = finals.begin; entry < finals.end; ++entry) {
    if (graphs.final_score[entry] > graphs.final_score.get(best, -kInfinity)) best = entry;
  }
  return best;
}

}  // namespace

void trace_paths(const Trellis& trellis, const Paths& paths, Queue queue) {
  const auto trace = TORCHEXT_LAMBDA(int32_t item) {
    const Graphs& graphs = trellis.graphs;
    const Range states = graphs.states(item);
    const Weight total = trellis.totals[item];
    const int64_t frames = trellis.frames.scores.sizes[1];
    const int32_t length = total.score > -kInfinity ? trellis.frames.length(item) : -1;
    int64_t count = 0;
    const auto say = [&](const Array<const int32_t>& words, int32_t t) {
      for (int32_t i = 0; i < words.size && count < paths.most_words; ++i, ++count) {
        paths.words[(item * paths.most_words) + count] = words[i];
        paths.word_frames[(item * paths.most_words) + count] = t;
      }
    };

    auto state = static_cast<int32_t>(total.cost);
    const int64_t first = trellis.place(item, false, 0);
    const auto best_arc = [&](int32_t t) {
      const int32_t* arcs = trellis.best_arcs + first + (t * trellis.width);
      // Each frame waits for the one before. A path through a transcript's graph moves slowly, and forwards.
      constexpr int32_t kFramesAhead = 4;
      state = clamped(state, 0, states.size() - 1);
      for (const int32_t likely : {state, state + kFramesAhead}) {
        if (t + kFramesAhead < length && likely < states.size())
          prefetch(arcs + (kFramesAhead * trellis.width) + (int64_t{likely} << trellis.shift));
      }
      return state < 0 ? -1 : arcs[int64_t{state} << trellis.shift];
    };
    for (int32_t t = 0; t < length; ++t) {
      const int32_t arc = trellis.path_arcs == nullptr ? best_arc(t) : trellis.path_arcs[(item * frames) + t];
      state = graphs.leaving_target[arc];
      paths.pdfs[(item * frames) + t] = graphs.leaving_pdf[arc];
      if (paths.most_words > 0) say(graphs.words_of_arc(arc), t);
    }
    if (length >= 0 && in_range(state, states.size()))
      say(graphs.words_of_final(best_final(graphs, states.begin + state)), length);
    for (int64_t t = larger(length, 0); t < frames; ++t) paths.pdfs[(item * frames) + t] = kPadding;
    paths.scores.set(item, total.score);
    paths.word_lengths[item] = count;
  };
  for_each_task(trace, trellis.totals.size, queue);
}

}  // namespace torchext::graph
