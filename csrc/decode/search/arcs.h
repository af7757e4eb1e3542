// What arcs add to a path's score. Every sum has one order, so that both devices give the same bits.
#pragma once

#include "decode/search/job.h"

namespace torchext::decode {

// Never fused with an addition, which would round differently on the two devices.
TORCHEXT_DEVICE double product(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#elif defined(__x86_64__) && !defined(__FMA__)
  return a * b;
#else
  const volatile double stored = a * b;
  return stored;
#endif
}

// What is impossible stays so.
TORCHEXT_DEVICE double times(double value, double scale) {
  return value == -kInfinity ? value : product(value, scale);
}

template <class Step>
TORCHEXT_DEVICE void for_quad(const Step& step) {
  TORCHEXT_UNROLL
  for (int32_t i = 0; i < kQuad; ++i) step(i);
}

// Where a quad's arcs lead, and with what scores: -inf for those of another state.
struct Steps {
  Quad<int32_t> targets;
  Quad<double> scores;
};

// Holds copies, which the stores of a walk cannot be thought to change. A GPU's graph is constant already.
template <class GraphOrReference>
struct Arcs {
  GraphOrReference graph;
  double scale;
  double word_penalty;
  Array<double> row;

  TORCHEXT_DEVICE double weight(int32_t arc) const {
    const double scaled = times(graph.scores[arc], scale);
    return word_penalty != 0 && graph.words[arc] != 0 ? scaled + word_penalty : scaled;
  }

  // The row is never empty, and only a damaged graph has a pdf beyond it.
  TORCHEXT_DEVICE double frame_score(int32_t pdf) const {
    return row.data[smaller<uint32_t>(pdf, row.size - 1)];
  }

  // The quad in which a group begins.
  TORCHEXT_DEVICE Steps follow(const Group& group, double from) const {
    const int32_t first = quad_of(group.begin);
    const auto load = [&]<class T>(const T* values) {
      return *reinterpret_cast<const Quad<T>*>(values + first);
    };
    Steps steps;
    Quad<int32_t> pdfs;
    if (!graph.scores.wide && scale > 0 && first + kQuad <= graph.arcs) [[likely]] {
      const Quad<float> weights = load(static_cast<const float*>(graph.scores.data));
      pdfs = load(graph.pdfs);
      steps.targets = load(graph.targets);
      Quad<int32_t> words{};
      if (word_penalty != 0) words = load(graph.words);
      for_quad([&](int32_t i) { steps.scores[i] = product(weights[i], scale); });
      if (word_penalty != 0)
        for_quad([&](int32_t i) { steps.scores[i] += words[i] != 0 ? word_penalty : 0; });
    } else {
      for_quad([&](int32_t i) {
        const int32_t arc = smaller(first + i, group.end - 1);
        pdfs[i] = graph.pdfs[arc];
        steps.targets[i] = graph.targets[arc];
        steps.scores[i] = weight(arc);
      });
    }
    for_quad([&](int32_t i) {
      const double score = (from + steps.scores[i]) + frame_score(pdfs[i]);
      steps.scores[i] = first + i >= group.begin && first + i < group.end ? score : -kInfinity;
    });
    return steps;
  }
};

}  // namespace torchext::decode
