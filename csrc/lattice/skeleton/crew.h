// Steps that depend on one another, for a pass. A crew takes one item from start to end: on the GPU it is a
// block, whose warps are its squads, and on the CPU it is one thread, a squad of one lane.
#pragma once

#include <utility>

#include "parallel/pass.h"

namespace torchext::lattice {

#ifdef __CUDACC__
constexpr int32_t kLanes = kWarpSize;
constexpr int32_t kSquads = 16;
// Of walk_row: a lane waits once for so many columns' loads.
constexpr int32_t kLoadsAhead = 4;

TORCHEXT_DEVICE int32_t crew_member() { return static_cast<int32_t>(threadIdx.x); }
TORCHEXT_DEVICE void sync_crew() { __syncthreads(); }
TORCHEXT_DEVICE void sync_squad() { __syncwarp(); }

// Atomics for words that only this crew touches.
template <class T>
TORCHEXT_DEVICE T crew_add(T* word, T value) {
  return atomic_add(word, value);
}
TORCHEXT_DEVICE uint64_t crew_cas(uint64_t* word, uint64_t expected, uint64_t value) {
  return atomic_cas(word, expected, value);
}

// All lanes call it, and get the first one's value.
template <class T>
TORCHEXT_DEVICE T of_first_lane(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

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
constexpr int32_t kLoadsAhead = 1;

inline int32_t crew_member() { return 0; }
inline void sync_crew() {}
inline void sync_squad() {}

template <class T>
T crew_add(T* word, T value) {
  return std::exchange(*word, *word + value);
}
inline uint64_t crew_cas(uint64_t* word, uint64_t expected, uint64_t value) {
  return *word == expected ? std::exchange(*word, value) : *word;
}

template <class T>
T of_first_lane(T value) {
  return value;
}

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

// A squad calls use(column, load(column), true) for a row's columns, kLanes at a time. Lanes beyond its end
// repeat the last column, with false.
template <class Load, class Use>
TORCHEXT_DEVICE void walk_row(const Range& columns, const Load& load, const Use& use) {
  for (int32_t base = columns.begin; base < columns.end; base += kLoadsAhead * kLanes) {
    decltype(load(0)) loaded[kLoadsAhead];
    TORCHEXT_UNROLL
    for (int32_t k = 0; k < kLoadsAhead; ++k) {
      loaded[k] = load(smaller(base + (k * kLanes) + own_lane(), columns.end - 1));
    }
    TORCHEXT_UNROLL
    for (int32_t k = 0; k < kLoadsAhead; ++k) {
      const int32_t first = base + (k * kLanes);
      const int32_t column = first + own_lane();
      if (first < columns.end) use(smaller(column, columns.end - 1), loaded[k], column < columns.end);
    }
  }
}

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

// One member runs visit(row, column) for each row and each column below `width`, which is 2^27 or less.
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

}  // namespace torchext::lattice
