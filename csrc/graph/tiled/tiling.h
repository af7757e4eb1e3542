// How rescaled/ and viterbi/ sweep one large graph that the batch shares.
//
// Items lie side by side in memory, so an arc is read once for many. A lane is the few items that make one
// 16-byte load, and a slice is the lanes that make a cache line. The slices of a row are separate, so that
// the few that are being worked on stay in the cache. A thread takes one lane and one Task of the graph's
// plan.
//
// Step k writes forward row k and backward row T - k. All items run in step, so an item's backward rows hold
// its final scores until its last frame comes.
#pragma once

#include "core/workspace.h"
#include "graph/trellis.h"

namespace torchext::graph {

// Beyond this, a launch could not count the slices.
constexpr int64_t kMostTiledItems = int64_t{1} << 19;
constexpr int kMostLanes = 8;

// An arc with its indices checked, and multiplied by the lanes of a slice.
struct alignas(16) Arc {
  uint32_t state = 0;   // the other one
  uint32_t second = 0;  // the segment
  double weight = 0;
};

struct Tiling {
  int32_t frames = 0;
  int32_t states = 0;
  int32_t arcs = 0;
  int32_t segments = 0;
  int32_t tasks = 0;  // of one direction
  int32_t slices = 0;
  int32_t lanes = 0;  // of a slice: 1, 2, 4 or 8
  int32_t items = 0;  // in whole slices

  Task* task_list = nullptr;   // [direction, task]
  Arc* arc_list = nullptr;     // [direction, arc]
  int32_t* lengths = nullptr;  // [item], 0 for a bad one
  int32_t* longest = nullptr;  // [slice]

  // Lanes count over the whole batch.
  TORCHEXT_HD int32_t slice_of(int32_t lane) const { return lane >> ((lanes >> 1) - (lanes >> 3)); }
  TORCHEXT_HD int32_t frame_of(int direction, int32_t step) const {
    return direction == kForward ? step : frames - step;
  }
  TORCHEXT_HD uint32_t state_index(int32_t state) const { return clamped(state, 0, states - 1) * lanes; }

  // Where a lane's state 0 and segment 0 are.
  TORCHEXT_HD int64_t row(int direction, int32_t t, int32_t lane) const {
    return spread((int64_t{direction} * (frames + 1)) + t, lane, states);
  }
  TORCHEXT_HD int64_t emission_row(int32_t t, int32_t lane) const { return spread(t, lane, segments); }
  // In an array [direction, T + 1, item].
  TORCHEXT_HD int64_t at(int direction, int32_t t, int32_t item) const {
    return (((int64_t{direction} * (frames + 1)) + t) * items) + item;
  }

  // A thread's place in the order of the emissions.
  struct Cell {
    int32_t t, segment, lane;
  };
  TORCHEXT_HD int64_t cells() const { return int64_t{frames} * slices * segments * lanes; }
  TORCHEXT_HD Cell cell(int64_t index) const {
    const int64_t slice_size = int64_t{segments} * lanes;
    const auto slice = static_cast<int32_t>(index / slice_size);
    const auto within = static_cast<int32_t>(index - (slice * slice_size));
    return {slice / slices, slice_of(within), ((slice % slices) * lanes) + (within & (lanes - 1))};
  }

 private:
  TORCHEXT_HD int64_t spread(int64_t line, int32_t lane, int32_t entries) const {
    return ((((line * slices) + slice_of(lane)) * entries) * lanes) + (lane & (lanes - 1));
  }
};

// Every index is checked here, so that the sweeps need not. The arcs' weights are their scores.
Tiling tile(Workspace& work, const Trellis& trellis, const Plan& plan, int lane_items);

// The row that one step writes, for one lane.
template <int kLaneItems>
struct RowPlace {
  int direction;
  int32_t lane;
  int32_t to;             // the row's frame
  bool is_idle;           // it lies beyond every item of the slice
  bool is_first;          // there is no row to read
  uint32_t starting = 0;  // a bit for each item whose row holds the initial or final scores

  TORCHEXT_HD RowPlace(const Tiling& tiling, int which, int32_t step, int32_t own_lane)
      : direction(which), lane(own_lane), to(tiling.frame_of(which, step)) {
    const int32_t longest = tiling.longest[tiling.slice_of(lane)];
    const auto* lengths = static_cast<const int32_t*>(__builtin_assume_aligned(
        tiling.lengths + (int64_t{lane} * kLaneItems), kLaneItems * sizeof(int32_t)));
    is_idle = to > longest;
    is_first = to == (direction == kForward ? 0 : longest);
    for (int k = 0; k < kLaneItems; ++k) {
      const bool has_ended = to >= lengths[k];
      starting |= (has_ended && direction == kBackward) || is_first ? 1U << k : 0U;
    }
  }

  // The row that it reads, and the frame between the two.
  TORCHEXT_HD int32_t from() const { return direction == kForward ? to - 1 : to + 1; }
  TORCHEXT_HD int32_t frame() const { return smaller(from(), to); }
};

// Keeps the GPU's compiler from moving the loads above it down to their uses, where each would wait alone.
TORCHEXT_HD void issue_loads() {
#ifdef __CUDA_ARCH__
  __syncwarp(__activemask());
#endif
}

}  // namespace torchext::graph
