// The GPU schedules of for_each_group.
#pragma once

#include "matrix/reductions/reductions.h"
#include "parallel/run.h"

namespace torchext::matrix {

// Any group: a team reads it from memory on each pass, from the cache after the first.
template <class Op, class T>
struct TeamGroup {
  using Value = Wide<T>;
  static constexpr int kLoads = Op::kOperands == 2 && !Op::kWrites ? 4 : 1;
  const Op& op;
  Team& team;
  int64_t index;
  int64_t size;  // 0 for a team past the last group
  const T* a;
  const T* b;

  TORCHEXT_DEVICE bool leads() const { return Team::member() == 0 && Team::index() == index; }
  TORCHEXT_DEVICE bool agrees(bool condition) const { return __syncthreads_and(condition || size == 0) != 0; }

  template <class Visit>
  TORCHEXT_DEVICE void for_runs(const Visit& visit) const {
    const int64_t step = int64_t{Team::threads()} * kRun;
#pragma unroll 1
    for (int64_t first = int64_t{Team::member()} * kRun; first < size; first += kLoads * step) {
      Run<T> runs[kLoads][2];
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        const int64_t at = first + (n * step);
        runs[n][0].load(a + (at * op.a.strides[2]), op.a.strides[2], size - at);
        if (Op::kOperands == 2) runs[n][1].load(b + (at * op.b.strides[2]), op.b.strides[2], size - at);
      }
#pragma unroll
      for (int n = 0; n < kLoads; ++n) visit(first + (n * step), runs[n][0], runs[n][1]);
    }
  }

  template <class Term>
  TORCHEXT_DEVICE Value max(const Term& term) const {
    Value peak = 0;
    for_runs([&](int64_t, const Run<T>& x, const Run<T>& y) {
#pragma unroll
      for (int e = 0; e < kRun; ++e) peak = fmax(peak, term(x[e], y[e]));
    });
    return team.template reduce<Meeting::kNearestFirst>(peak, Value{0}, Largest{});
  }
  template <class Term>
  TORCHEXT_DEVICE Value sum(const Term& term) const {
    double total = 0;
    for_runs([&](int64_t, const Run<T>& x, const Run<T>& y) {
      Value part = 0;
#pragma unroll
      for (int e = 0; e < kRun; ++e) part += term(x[e], y[e]);
      total += part;
    });
    return team.reduce(static_cast<Value>(total), Value{0}, Add{});
  }
  template <class Term>
  TORCHEXT_DEVICE void write(const Term& term) const {
    for_runs([&](int64_t at, const Run<T>& x, const Run<T>& y) {
      Value values[kRun];
#pragma unroll
      for (int e = 0; e < kRun; ++e) values[e] = term(x[e], y[e]);
      Run<T>::store(static_cast<T*>(op.out.data) + (index * size) + at, 1, size - at, values);
    });
  }
};

template <class Op, class T>
__global__ void __launch_bounds__(kRunTeamsBlock) team_groups_kernel(const __grid_constant__ Op op) {
  __shared__ Team::Storage storage;
  Team team(storage);
  const int64_t index = smaller(Team::index(), op.cells.count - 1);
  const Cell cell = op.cells[index];
  const auto start = [&](const Reals& view) { return view.at<T>(cell.i, cell.j, cell.k * op.size); };
  TeamGroup<Op, T> group{op, team, index, Team::index() == index ? op.size : 0, start(op.a), start(op.b)};
  op(group);
}

// Short groups of contiguous operands. A block copies a tile of whole groups to shared memory with wide
// loads, each thread works through its own groups there, and the block writes the tile back.
constexpr int kTileThreads = 128;
constexpr int kTileElements = 4096;  // of all operands together
constexpr int kLongestTiledGroup = 64;

// A gap after each row of banks keeps groups whose size is a power of two out of each other's banks.
TORCHEXT_HD constexpr unsigned spaced(unsigned element) { return element + (element / kWarpSize); }

template <class Real>
struct TileGroup {
  using Value = Real;
  int64_t index;
  unsigned begin;
  unsigned end;
  Real* a;
  const Real* b;

  TORCHEXT_DEVICE bool leads() const { return true; }
  TORCHEXT_DEVICE static bool agrees(bool condition) { return condition; }

  template <class Term, class Combine>
  TORCHEXT_DEVICE Real reduce(const Term& term, const Combine& combine) const {
    Real result = 0;
#pragma unroll 2
    for (unsigned e = begin; e < end; ++e) result = combine(result, term(a[spaced(e)], b[spaced(e)]));
    return result;
  }
  template <class Term>
  TORCHEXT_DEVICE Real max(const Term& term) const {
    return reduce(term, Largest{});
  }
  template <class Term>
  TORCHEXT_DEVICE Real sum(const Term& term) const {
    return reduce(term, Add{});
  }
  template <class Term>
  TORCHEXT_DEVICE void write(const Term& term) const {
#pragma unroll 2
    for (unsigned e = begin; e < end; ++e) a[spaced(e)] = term(a[spaced(e)], b[spaced(e)]);
  }
};

template <class Op, class T>
__global__ void __launch_bounds__(kTileThreads)
    tiled_groups_kernel(const __grid_constant__ Op op, int per_tile) {
  constexpr int kCapacity = kTileElements / Op::kOperands;
  constexpr int kLoads = kCapacity / (kTileThreads * kRun);
  __shared__ Wide<T> tiles[Op::kOperands][spaced(kCapacity)];
  const int thread = static_cast<int>(threadIdx.x);
  const int64_t first = int64_t{blockIdx.x} * per_tile;
  const int groups = static_cast<int>(smaller<int64_t>(op.cells.count - first, per_tile));
  const int size = static_cast<int>(op.size);
  const int count = groups * size;
  const auto start_of = [&](int n) { return ((n * kTileThreads) + thread) * kRun; };

  Run<T> runs[Op::kOperands][kLoads];
#pragma unroll
  for (int operand = 0; operand < Op::kOperands; ++operand) {
    const T* from = static_cast<const T*>(operand == 0 ? op.a.data : op.b.data) + (first * size);
#pragma unroll
    for (int n = 0; n < kLoads; ++n) runs[operand][n].load(from + start_of(n), 1, count - start_of(n));
  }
  if (Op::kWrites && thread * 8 < groups) {
    const Cell cell = op.cells[first + (int64_t{thread} * 8)];
    prefetch(op.given.template at<T>(cell.i, cell.j, cell.k));
  }
#pragma unroll
  for (int operand = 0; operand < Op::kOperands; ++operand) {
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
#pragma unroll
      for (int e = 0; e < kRun; ++e) tiles[operand][spaced(start_of(n)) + e] = runs[operand][n][e];
    }
  }
  __syncthreads();

#pragma unroll 1
  for (int n = thread; n < groups; n += kTileThreads) {
    const auto begin = static_cast<unsigned>(n * size);
    TileGroup<Wide<T>> group{first + n, begin, begin + size, tiles[0], tiles[Op::kOperands - 1]};
    op(group);
  }
  if constexpr (Op::kWrites) {
    __syncthreads();
    T* to = static_cast<T*>(op.out.data) + (first * size);
#pragma unroll 2
    for (int at = thread * kRun; at < count; at += kTileThreads * kRun) {
      Wide<T> values[kRun];
#pragma unroll
      for (int e = 0; e < kRun; ++e) values[e] = tiles[0][spaced(at) + e];
      Run<T>::store(to + at, 1, count - at, values);
    }
  }
}

inline bool is_dense(const Strided& view) {
  int64_t stride = 1;
  for (int d = 2; d >= 0; stride *= view.sizes[d--]) {
    if (view.sizes[d] != 1 && view.strides[d] != stride) return false;
  }
  return true;
}

template <class Op>
void for_each_group(const Op& op, Queue queue) {
  const int64_t count = op.cells.count;
  const bool tiled = op.size > 0 && op.size <= kLongestTiledGroup && is_dense(op.a) &&
                     (Op::kOperands == 1 || is_dense(op.b));
  dispatch_floating(op.a.dtype, [&]<class T>() {
    if (tiled) {
      // Equal shares for the threads where there is room, and tiles that begin at a run in any case.
      const int most = kTileElements / Op::kOperands / static_cast<int>(op.size);
      const int per_tile = most - (most % (most >= 2 * kTileThreads ? kTileThreads : kRun));
      launch(tiled_groups_kernel<Op, T>, {all_blocks(divide_up(count, per_tile)), kTileThreads}, queue, op,
             per_tile);
    } else {
      launch(team_groups_kernel<Op, T>, teams_for_runs(count, op.size), queue, op);
    }
  });
}

}  // namespace torchext::matrix
