// Steps that depend on one another, for a pass. A crew takes one item from start to end: on the GPU it is a
// block, whose warps are its squads, and on the CPU it is one thread, a squad of one lane.
#pragma once

#include "parallel/pass.h"

namespace torchext::lattice {

#ifdef __CUDACC__
constexpr int32_t kLanes = kWarpSize;
constexpr int32_t kSquads = 16;

TORCHEXT_DEVICE int32_t crew_member() { return static_cast<int32_t>(threadIdx.x); }
TORCHEXT_DEVICE void sync_crew() { __syncthreads(); }
TORCHEXT_DEVICE void sync_squad() { __syncwarp(); }

// The next three walk along a row, kLanes entries at a time, and all lanes call them. `carry` stands for the
// entries of the earlier calls.

// The least value up to this lane's.
template <class T>
TORCHEXT_DEVICE T least_so_far(T value, T& carry) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = smaller(value, __shfl_up_sync(kAllLanes, value, distance));
  }
  value = smaller(value, carry);
  carry = __shfl_sync(kAllLanes, value, kLanes - 1);
  return value;
}

// The value before this lane's.
TORCHEXT_DEVICE double value_before(double value, double& carry) {
  const double turned = __shfl_sync(kAllLanes, value, (lane_index() + kLanes - 1) % kLanes);
  const double before = lane_index() == 0 ? carry : turned;
  carry = turned;
  return before;
}

// How many before this lane's are true.
TORCHEXT_DEVICE int32_t count_before(bool value, int32_t& carry) {
  const uint32_t votes = __ballot_sync(kAllLanes, value);
  const int32_t before = carry + __popc(votes & ((1U << lane_index()) - 1));
  carry += __popc(votes);
  return before;
}

template <class Step>
__global__ void __launch_bounds__(kSquads* kLanes, 2) crew_kernel(const __grid_constant__ Step step) {
  step(static_cast<int32_t>(blockIdx.x));
}

// Every member of a crew runs step(item).
template <class Step>
void for_each_crew(const Step& step, int32_t items, Queue queue) {
  launch(crew_kernel<Step>, {items, kSquads * kLanes}, queue, step);
}
#else
constexpr int32_t kLanes = 1;
constexpr int32_t kSquads = 1;

inline int32_t crew_member() { return 0; }
inline void sync_crew() {}
inline void sync_squad() {}

template <class T>
T least_so_far(T value, T& carry) {
  return carry = smaller(value, carry);
}

inline double value_before(double value, double& carry) {
  const double before = carry;
  carry = value;
  return before;
}

inline int32_t count_before(bool value, int32_t& carry) { return value ? carry++ : carry; }

template <class Step>
void for_each_crew(const Step& step, int32_t items, Queue queue) {
  for_each_task([&](int64_t item) { Step{step}(static_cast<int32_t>(item)); }, items, queue);
}
#endif

TORCHEXT_DEVICE int32_t own_lane() { return crew_member() % kLanes; }
TORCHEXT_DEVICE int32_t own_squad() { return crew_member() / kLanes; }

// The whole crew calls these, and leaves them together.

// One member runs visit(index) for each index.
template <class Visit>
TORCHEXT_DEVICE void share_among_members(const Range& range, const Visit& visit) {
  for (int64_t index = int64_t{range.begin} + crew_member(); index < range.end;
       index += int64_t{kSquads} * kLanes) {
    visit(static_cast<int32_t>(index));
  }
  sync_crew();
}

// All lanes of one squad do.
template <class Visit>
TORCHEXT_DEVICE void share_among_squads(const Range& range, const Visit& visit) {
  for (int64_t index = int64_t{range.begin} + own_squad(); index < range.end; index += kSquads) {
    visit(static_cast<int32_t>(index));
  }
  sync_crew();
}

// One member runs visit(row, column) for each row and each column below `width`.
template <class Visit>
TORCHEXT_DEVICE void share_cells(const Range& rows, int32_t width, const Visit& visit) {
  if (kOnGpu && rows.size() < kSquads) {
    share_among_members({0, rows.size() * width},
                        [&](int32_t cell) { visit(rows.begin + (cell / width), cell % width); });
  } else {
    share_among_squads(rows, [&](int32_t row) {
      for (int32_t column = own_lane(); column < width; column += kLanes) visit(row, column);
    });
  }
}
// The widest that share_cells takes.
constexpr int32_t kMostColumns = 1 << 27;

}  // namespace torchext::lattice
