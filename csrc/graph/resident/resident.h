// Sweeps of a shared graph that has a Schedule. A block keeps a frame's values in shared memory, with as many
// arcs as fit beside them, and goes through the frames in one launch.
//
// Sums are in float64 probabilities. With w = exp(arc score) and e[t, port] = exp(x - shift[t]):
//
//   F[t][p] = kFloor + e[t, p] * 2^kf[t] * sum over arcs c -> p of w * (sum of F[t - 1] over c's ports)
//   B[t][p] = 2^kb[t] * sum over arcs (p's class) -> q of w * (kFloor + e[t + 1, q] * B[t + 1][q])
//
// where k brings the largest value that the step reads to kTop, and a leak adds its share before that. A
// pdf's posterior is the sum of F * B over its ports, divided by the frame's overlap O[t], the sum over all.
//
// The two directions meet in the middle. Up to there each stores its rows, as codes. From there on each
// multiplies its rows by the other's. So one row is stored for each frame, and not two.
//
// Why nothing is lost. kFloor exceeds all that can underflow in a step, so the total can only be too large.
// Values stay below 2^485, so what the floors of a frame add to its overlap is below 1. An item is done only
// if that is negligible at every frame. The others are left to sweep/sweep.h, as in rescaled/rescaled.h.
#pragma once

#include "core/workspace.h"
#include "graph/rescaled/code.h"
#include "graph/trellis.h"
#include "structures/graph/schedule.h"

namespace torchext::graph::resident {

using rescaled::Code;

constexpr int kTopExponent = 400;
constexpr double kTop = 0x1p400;

// A value for each of a block's items.
template <class T, int kItems>
struct alignas(kItems * sizeof(T)) Each {
  T of[kItems];
};

// The schedule's arcs are a checked copy, with probabilities for sums. All else in it is checked where it is
// used.
struct Sweep : Schedule {
  int32_t items = 0;
  int32_t frames = 0;
  int32_t segments = 0;
  int32_t* lengths = nullptr;   // [item], 0 for a bad one
  double* emissions = nullptr;  // [item, t, segment]

  TORCHEXT_HD int64_t emission_row(int32_t item, int32_t t) const {
    return ((int64_t{item} * frames) + t) * segments;
  }
  // A block's values, and the notes that follow them.
  static constexpr int kNotes = (2 * kTileLanes) + 4;
  TORCHEXT_HD int32_t state_size() const { return values() + kNotes; }
};

// The second half overwrites each of the emissions with its sum of F * B.
struct SumSweep : Sweep {
  int block_items = 1;  // or 2
  double leak = 0;
  Code* stored = nullptr;       // [group, t, port, item in the group]
  double* states = nullptr;     // [group, direction, state_size(), item in the group], in the middle
  double* exponents = nullptr;  // [item, direction]: the sum of kb, or 0, or NaN if values fell too far

  int32_t groups() const { return static_cast<int32_t>(divide_up(items, block_items)); }
};

struct BestSweep : Sweep {
  double* onward = nullptr;  // [item, T + 1, class]: the best score from there on

  TORCHEXT_HD double* row(int32_t item, int32_t t) const {
    return onward + (((int64_t{item} * (frames + 1)) + t) * classes);
  }
};

// How many items a block should sum at once, or 0 if this device has no room for the schedule.
int block_items_for(const Schedule& schedule, int64_t items);
void sweep_half(const SumSweep& sweep, int half, Queue queue);
void sweep_best(const BestSweep& sweep, Queue queue);

// Returns true for each item that it could not finish. It has written the others' totals, and added their
// signal. It uses the trellis's rows, of `cells` entries, as scratch memory. The leak must be at most 1.
Array<const bool> finish_items(Workspace& work, const Trellis& trellis, int64_t cells,
                               const Schedule& schedule, double leak, const Signal& signal);

// Writes the trellis's totals, and gives it its path_arcs, from `work`.
void find_paths(Workspace& work, Trellis& trellis, const Schedule& schedule, FaultLog faults);

}  // namespace torchext::graph::resident
