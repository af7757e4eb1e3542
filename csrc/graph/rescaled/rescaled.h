// Forward-backward over one large graph that the batch shares, in rescaled probabilities.
//
// It computes what sweep/sweep.h does, but on the schedule of tiled/tiling.h, and with no exp or log for an
// arc. With w = exp(arc score) and e[t, pdf] = kTop * exp(x - shift[t]):
//
//   f[0] = kTop * exp(initial)   f[t + 1][s] = 2^-kf[t] * sum over arcs r -> s of f'[t][r] * w * e[t]
//   b[T] = kTop * exp(final)     b[t][r] = 2^-kb[t + 1] * sum over arcs r -> s of b'[t + 1][s] * w * e[t]
//
// k is the exponent of a row's largest value, and a prime adds the leak, which the rows are stored without.
// The overlap O[t], the sum of f[t] * b'[t], is the total in the units of frame t:
//
//   O[t + 1] = O[t] * 2^(kb[t + 1] - kf[t])
//
// Why nothing is lost. Stored values are codes, which round what is too small up to kFloor. So the total can
// only be too large, and frame t adds at most kFloor * (the sum of the other direction's row) to O[t]. An
// item is done only if that is negligible at every frame. The others are left to sweep.h: those whose past
// and future disagree by more than about 450 nats, and those with a NaN, a bad index or no path.
#pragma once

#include "graph/rescaled/code.h"
#include "graph/tiled/tiling.h"

namespace torchext::graph::rescaled {

// Leaves room above for sums of arcs, and for the product of two codes within a float64.
constexpr int kTopExponent = 400;
constexpr double kTop = 0x1p400;

// The items of a lane.
constexpr int kQuad = 4;

template <class T>
struct alignas(16) Quad {
  T of[kQuad];
};

// The four entries from this one, of an array by item.
template <class T>
TORCHEXT_HD Quad<T> quad_at(const T* first) {
  Quad<T> quad;
  __builtin_memcpy(&quad, __builtin_assume_aligned(first, alignof(Quad<T>)), sizeof(quad));
  return quad;
}

enum class Mode : int8_t { kPlain, kLeaky, kCosts };

template <class Body>
void dispatch_mode(Mode mode, const Body& body) {
  if (mode == Mode::kPlain) {
    body.template operator()<Mode::kPlain>();
  } else if (mode == Mode::kLeaky) {
    body.template operator()<Mode::kLeaky>();
  } else {
    body.template operator()<Mode::kCosts>();
  }
}

struct Rows : Tiling {
  static constexpr double kNoArc = 0;

  Mode mode = Mode::kPlain;
  double leak = 0;

  // What pass.cpp writes. The arcs' weights are probabilities.
  Arc* terms = nullptr;         // of Plan::term_entries; Arc::second is the target
  double* arc_leaks = nullptr;  // [backward, forward or term, arc]: Arc::state's share of the leak
  double* starts = nullptr;     // [direction, state]: exp(final) and exp(initial)
  double* shifts = nullptr;     // [t, item]: a little over the max of x, or NaN
  uint32_t* wanted = nullptr;   // [t, item]: the target's Arc::second. Only with costs
  Quad<Code>* emissions = nullptr;

  // What rows.h writes.
  Quad<Code>* codes = nullptr;
  Quad<double>* costs = nullptr;  // like codes: the paths' mean cost
  Code* peaks = nullptr;          // at(); starts as zeros
  Weight* sums = nullptr;         // at(): of f, or of exp(initial) * b. Only where has_sums()

  double* inverse_overlaps = nullptr;  // at(0, t, item)

  TORCHEXT_HD bool has_sums(int32_t step) const { return mode == Mode::kLeaky || step == frames; }
  // A frame's segments are shared among this many threads, where one would take too long.
  int32_t parts() const { return clamped(segments / 8, 1, 128); }
};

void sweep_rows(Workspace& work, const Rows& rows);
void settle(const Rows& rows, const Trellis& trellis, Array<bool> left, Queue queue);
// Overwrites the emissions and the shifts.
void add_signal(Workspace& work, const Rows& rows, const Trellis& trellis, const Plan& plan,
                Array<const bool> left, const Signal& signal);

// Returns true for each item that it could not finish. It has written the others' totals, and added their
// signal. It uses the trellis's rows, of `cells` entries, as scratch memory. Costs must come from targets,
// and the leak be at most 1, or 0 with costs.
Array<const bool> finish_items(Workspace& work, const Trellis& trellis, int64_t cells, const Plan& plan,
                               double leak, const Signal& signal);

}  // namespace torchext::graph::rescaled
