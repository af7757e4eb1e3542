// A DecodingGraph, as kernels see it. Arcs are sorted by source, and a state's frameless arcs follow its
// others.
#pragma once

#include "core/views.h"
#include "math/semiring.h"

namespace torchext::decode {

// The positions in DecodingGraph.tensors(), which torchext/structures/decoding_graph.py describes.
enum GraphTensor : int8_t {
  kOffsets,
  kTargets,
  kPdfs,
  kScores,
  kWords,
  kFinals,
  kPhones,
  kLabels,
  kScoreRange,
  kPdfCount,
  kGraphTensors,
};

constexpr int64_t kMostStates = 1 << 29;
constexpr int64_t kMostArcs = 1 << 30;

// A GPU's loads cost by the cache lines that they touch, so a thread reads four neighbours in one.
constexpr int32_t kQuad = 4;
constexpr size_t kQuadAlignment = 16;

template <class T>
struct alignas(kQuadAlignment) Quad {
  T values[kQuad];

  TORCHEXT_HD T& operator[](int32_t index) { return values[index]; }
  TORCHEXT_HD const T& operator[](int32_t index) const { return values[index]; }
};

TORCHEXT_HD int32_t quad_of(int32_t index) { return index & -kQuad; }

// float32, unless that would round a score.
struct Scores {
  const void* data = nullptr;
  bool wide = false;

  TORCHEXT_HD double operator[](int32_t index) const {
    return wide ? static_cast<const double*>(data)[index] : static_cast<const float*>(data)[index];
  }
  TORCHEXT_HD const void* at(int32_t index) const {
    return static_cast<const float*>(data) + (wide ? 2 * int64_t{index} : index);
  }
};

// Only `offsets` and `targets` hold indices, and their readers check them. The offsets and the arcs'
// arrays are aligned for quads.
struct Graph {
  int32_t states = 0;
  int32_t arcs = 0;
  const int32_t* offsets = nullptr;
  const int32_t* targets = nullptr;
  const int32_t* pdfs = nullptr;
  const int32_t* words = nullptr;
  Scores scores;
  Scores finals;
  Array<const int32_t> phones;
  Array<const int32_t> labels;
  const double* score_range = nullptr;

  TORCHEXT_HD Range leaving(int32_t state, bool frameless) const {
    struct alignas(2 * sizeof(int32_t)) Pair {
      int32_t first, second;
    };
    if (static_cast<uint32_t>(state) >= static_cast<uint32_t>(states)) return {};
    const int32_t* own = offsets + (2 * int64_t{state});
    const Pair bounds = frameless ? Pair{own[1], own[2]} : *reinterpret_cast<const Pair*>(own);
    const auto end = smaller<uint32_t>(bounds.second, arcs);
    return {static_cast<int32_t>(smaller<uint32_t>(bounds.first, end)), static_cast<int32_t>(end)};
  }

  // A state's offsets, and later its arcs, are asked for some time before they are read.
  TORCHEXT_HD void expect_state(int32_t state) const {
    if (in_range(state, states)) prefetch(offsets + (2 * int64_t{state}));
  }
  TORCHEXT_HD void expect_arcs(Range own) const {
    if (own.size() == 0) return;
    prefetch(scores.at(own.begin));
    prefetch(pdfs + own.begin);
    prefetch(targets + own.begin);
  }

  TORCHEXT_HD double final_score(int32_t state) const {
    return in_range(state, states) ? finals[state] : -kInfinity;
  }
};

// The network's scores, less the prior. As in lattices, an infinite or huge prior rules its pdf out.
struct Acoustics {
  Reals scores;
  Reals log_prior;

  TORCHEXT_HD double operator()(int64_t item, int64_t frame, int64_t pdf) const {
    const double score = scores(item, frame, pdf);
    if (!log_prior.given) return score;
    const double prior = log_prior(pdf);
    return fabs(prior) > kLargestTotal ? -kInfinity : score - prior;
  }
};

}  // namespace torchext::decode
