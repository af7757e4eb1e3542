// The lattices of a batch, and the steps that all three transducer losses take on them.
//
// Node (t, u) of an item means that frame t is current and u labels are out. Paths run from (0, 0) to the
// end, (T, U), which is no node. The regular lattice has a blank arc to (t + 1, u) and a label arc to
// (t, u + 1). TDT has both for each duration d: to (t + d, u) if d > 0, and to (t + d, u + 1) if t + d < T.
//
//   1. measure     checks lengths and labels
//   2. summarise   reduces each node's logits to a Node (rows.h, or joint/joint.h)
//   3. sum_paths   sweeps the lattices, and leaves in each Node what its gradient needs
#pragma once

#include "core/fault.h"
#include "core/workspace.h"
#include "math/loss_reduction.h"

namespace torchext::transducer {

constexpr int kMostDurations = 64;

enum FaultKind : int8_t { kBadFrameCount = 1, kBadLabelCount, kBadLabel };

struct Spot {
  int32_t item = 0;
  int32_t frame = 0;
  int32_t position = 0;
};

// An item with a bad length counts as whole, so that all of its gradient becomes NaN.
struct Lengths {
  int32_t frames = 0;
  int32_t labels = 0;
  bool bad = false;

  TORCHEXT_HD bool has(const Spot& spot) const { return spot.frame < frames && spot.position <= labels; }
};

// The steps overwrite one record for each node:
//
//             after summarise             during the sweeps     after sum_paths
//   peak      the largest token logit     the same              what to subtract from the logits
//   sum       of exp(logit - peak)        the same              the node's mass, divided by that
//   blank     the blank's logit           its arc's score       the posterior of the blank's arcs
//   label     the next label's logit      its arc's score       that of the label's, times 1 + fastemit
//
// A node's duration logits likewise become their scores, and then their gradient. Padding ends up as zeros.
template <class Real>
struct alignas(16) Node {
  Real peak = 0;
  Real sum = 0;
  Real blank = 0;
  Real label = 0;

  TORCHEXT_HD Real mass() const { return blank + label; }
};

struct Lattices {
  // The padded sizes: B, T and U + 1. Their product is below 2^31.
  int32_t items = 0;
  int32_t frames = 0;
  int32_t positions = 0;
  int32_t tokens = 0;
  int32_t blank = 0;
  int32_t duration_count = 0;  // 0 for the regular lattice
  bool normalise = true;       // or else the logits are the scores
  Indices targets;
  Lengths* lengths = nullptr;  // in the forward pass only
  // Node<Real> and Real[duration_count] for each node. Real is the accumulation type of the logits.
  bool float64 = false;
  void* nodes = nullptr;
  void* duration_values = nullptr;

  TORCHEXT_HD int32_t size() const { return frames * items * positions; }
  TORCHEXT_HD int32_t classes() const { return tokens + duration_count; }

  // Frames come first, so that a stretch of nodes holds a few frames of every item.
  TORCHEXT_HD int32_t index(const Spot& spot) const {
    return (((spot.frame * items) + spot.item) * positions) + spot.position;
  }
  TORCHEXT_HD Spot spot(uint32_t index) const {
    const uint32_t row = index / positions;
    const uint32_t frame = row / items;
    return {static_cast<int32_t>(row - (frame * items)), static_cast<int32_t>(frame),
            static_cast<int32_t>(index - (row * positions))};
  }

  template <class Real>
  TORCHEXT_HD Node<Real>& node(int32_t index) const {
    return static_cast<Node<Real>*>(nodes)[index];
  }
  template <class Real>
  TORCHEXT_HD Real* durations_of(int32_t index) const {
    return static_cast<Real*>(duration_values) + (int64_t{index} * duration_count);
  }

  // The label that leaves a node. It is a token whatever `targets` holds: the blank stands for none.
  TORCHEXT_HD int32_t label(const Spot& spot) const {
    const int64_t value = spot.position < targets.sizes[1] ? targets(spot.item, spot.position) : blank;
    return in_range(value, tokens) ? static_cast<int32_t>(value) : blank;
  }
};

struct PathOptions {
  int32_t durations[kMostDurations] = {};
  double sigma = 0;
  double fastemit = 0;
  double delay_penalty = 0;
  bool zero_infinity = false;
  Reduction reduction = Reduction::kNone;
};

// The derivative of the result by each item's loss.
struct Incoming {
  Reals gradient;  // [B], with stride 0 after a reduction
  double factor = 1;

  TORCHEXT_HD double operator()(int32_t item) const { return gradient(item) * factor; }
};

// Fills lattices.lengths.
void measure(const Lattices& lattices, const Indices& frame_counts, const Indices& label_counts,
             FaultLog faults, Queue queue);

// Writes the reduced loss. Without `want_gradient` the nodes are left as scores.
void sum_paths(Workspace& work, const Lattices& lattices, const PathOptions& options, bool want_gradient,
               const Reals& result);

}  // namespace torchext::transducer
