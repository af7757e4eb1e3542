// The two passes over logits: one reduces each node's row to a Node, and the other writes its gradient,
//
//   mass * softmax(logits)[k] - the posterior of the arcs that score class k.
#pragma once

#include "math/exponentials.h"
#include "transducer/lattices.h"

namespace torchext::transducer {

// Rows of logits: a caller's [B, T, U + 1, V], or a row for each entry of a list of nodes.
struct Rows {
  struct Place {
    int32_t node = -1;  // -1 for a list's padding
    Spot spot;
    int64_t offset = 0;
  };

  void* data = nullptr;
  DType dtype = DType::kOther;
  int64_t strides[4] = {};  // a list has only the last two
  int32_t count = 0;
  Array<const int32_t> list;
  bool listed = false;

  TORCHEXT_HD Place place(const Lattices& lattices, uint32_t row) const {
    if (listed) {
      const int32_t node = list.get(static_cast<int32_t>(row), -1);
      return {node, lattices.spot(larger(node, 0)), row * strides[2]};
    }
    const uint32_t line = row / lattices.positions;
    const uint32_t item = line / lattices.frames;
    const Spot spot{static_cast<int32_t>(item), static_cast<int32_t>(line - (item * lattices.frames)),
                    static_cast<int32_t>(row - (line * lattices.positions))};
    return {lattices.index(spot), spot,
            (spot.item * strides[0]) + (spot.frame * strides[1]) + (spot.position * strides[2])};
  }
};

// Contiguous rows of `width` elements: the tokens', the durations', and then zeros. Their dtype is that of
// the logits, or on the GPU a half-precision one for float32 logits.
struct GradientRows {
  void* data = nullptr;
  DType dtype = DType::kOther;
  int32_t width = 0;
  Incoming incoming;
  double clamp = kInfinity;
};

template <class Real>
struct RowGradient {
  Node<Real> node;
  int32_t label = 0;
  Real factor = 0;
  Real limit = 0;

  TORCHEXT_HD RowGradient(const Lattices& lattices, const Rows::Place& place, const GradientRows& out) {
    if (place.node < 0) return;
    node = lattices.node<Real>(place.node);
    label = lattices.label(place.spot);
    factor = static_cast<Real>(out.incoming(place.spot.item));
    limit = static_cast<Real>(out.clamp);
  }

  // Otherwise the row is zeros, and its logits may be anything.
  TORCHEXT_HD bool has_mass() const { return node.mass() != 0; }
  // Otherwise only the columns of special() are not zero.
  TORCHEXT_HD bool has_softmax() const { return node.sum != 0; }

  TORCHEXT_HD Real share(Real logit) const { return exponential(logit - node.peak) * node.sum; }

  // For a token that no arc scores.
  TORCHEXT_HD Real plain(Real logit) const {
    const Real value = share(logit);
    return choose(value > limit, limit, value) * factor;
  }

  // For the blank or the label. Where no label leaves the node, `label` is any token, with a posterior of 0.
  TORCHEXT_HD Real special(const Lattices& lattices, int32_t column, Real logit) const {
    const Real posterior = (column == lattices.blank ? node.blank : 0) + (column == label ? node.label : 0);
    return clamped((has_softmax() ? share(logit) : 0) - posterior, -limit, limit) * factor;
  }

  // For a column beyond the tokens.
  TORCHEXT_HD Real extra(const Lattices& lattices, int32_t index, int32_t column) const {
    if (column >= lattices.classes() || !has_mass()) return 0;
    return lattices.durations_of<Real>(index)[column - lattices.tokens] * factor;
  }
};

// Padding is not read.
void summarise(const Lattices& lattices, const Rows& rows, Queue queue);

void differentiate(const Lattices& lattices, const Rows& rows, const GradientRows& out, Queue queue);

}  // namespace torchext::transducer
