// Shared memory holds the values, the tiles and the owners, and then as many rows of arcs as fit. The other
// rows come from the L2 cache at every frame.
#include <array>
#include <utility>

#include "graph/resident/steps.h"
#include "parallel/team.cuh"

namespace torchext::graph::resident {
namespace {

constexpr int kThreads = kScheduleWarps * kWarpSize;
constexpr int kFirstTiles = kStages * kScheduleWarps;

int64_t table_bytes(const Sweep& sweep, int items) {
  return (int64_t{sweep.state_size()} * items * sizeof(double)) + (sweep.tiles * sizeof(Tile)) +
         (kFirstTiles * sizeof(int32_t)) + (sweep.ports * sizeof(uint16_t));
}

template <int kItems>
class Block {
 public:
  using Values = Each<double, kItems>;
  static constexpr int kPortsInFlight = 6;

  // The tables are ready after the first sync().
  __device__ Block(const Sweep& sweep, int direction, int32_t near_rows)
      : sweep_(sweep),
        near_rows_(near_rows),
        first_near_(direction == kForward ? sweep.rows - near_rows : 0) {
    extern __shared__ uint4 shared[];  // NOLINT(bugprone-dynamic-static-initializers)
    values = reinterpret_cast<Values*>(shared);
    auto* next = reinterpret_cast<uint4*>(values + sweep.state_size());
    const auto copy = [&]<class T>(const T* from, int32_t count) {
      const auto words = static_cast<int32_t>(count * sizeof(T) / sizeof(uint4));
      for_each(words, [&](int32_t i) { next[i] = reinterpret_cast<const uint4*>(from)[i]; });
      next += words;
      return reinterpret_cast<const T*>(next - words);
    };
    first_tiles_ = copy(sweep.first_tiles, kFirstTiles);
    tiles_ = copy(sweep.tile_list, sweep.tiles);
    owners_ = copy(sweep.owners, sweep.ports);
    near_ = copy(sweep.arcs + first_near_, near_rows);
  }

  template <class Visit>
  __device__ static void for_each(int32_t count, const Visit& visit) {
#pragma unroll 1
    for (auto i = static_cast<int32_t>(threadIdx.x); i < count; i += kThreads) visit(i);
  }

  template <class Part, class Combine, class Finish>
  __device__ void for_tiles(Stage stage, int32_t limit, const Part& part, const Combine& combine,
                            const Finish& finish) const {
    const int lane = lane_index();
    int32_t at = first_tiles_[(stage * kScheduleWarps) + warp()];
#pragma unroll 1
    for (int32_t before = -1; at > before && at < sweep_.tiles;) {
      const Tile& tile = tiles_[at];
      const int32_t lanes = tile.lanes;
      const int32_t list = tile.lists[lane];
      before = std::exchange(at, tile.next);
      auto sum = part(rows_of(tile, limit), lane, list);
#pragma unroll 1
      for (int apart = 1; apart < lanes && apart < kWarpSize && !std::is_same_v<Combine, Nothing>; apart *= 2)
        sum = combine(sum, exchange(sum, apart));
      if ((lane & (lanes - 1U)) == 0) finish(list, sum);
    }
  }

  template <class Use>
  __device__ void with_arcs(const Range& rows, const Use& use) const {
    if (rows.begin >= first_near_ && rows.end <= first_near_ + near_rows_) {
      __builtin_assume(__isShared(near_));
      use(near_ + (rows.begin - first_near_));
    } else {
      __builtin_assume(__isGlobal(sweep_.arcs));
      use(sweep_.arcs + rows.begin);
    }
  }

  template <class Combine>
  __device__ static void publish(Values* slots, const Values& value, const Combine& combine) {
    const Values all = across_warp(value, combine);
    if (lane_index() == 0) slots[warp()] = all;
  }
  template <class Combine>
  __device__ static Values collect(const Values* slots, const Combine& combine) {
    return across_warp(slots[lane_index()], combine);
  }
  __device__ static void sync() { __syncthreads(); }
  __device__ static bool is_steward() { return warp() == kScheduleWarps - 1; }
  __device__ static bool leads_warp() { return lane_index() == 0; }
  __device__ int32_t owner(int32_t port) const {
    return smaller<int32_t>(owners_[port], sweep_.values() - 1);
  }

  template <class T>
  __device__ static void prefetch_all(const T* first, int32_t count) {
    constexpr int32_t kLine = 128 / sizeof(T);
#pragma unroll 1
    for (int32_t i = lane_index() * kLine; i < count + kLine; i += kWarpSize * kLine)
      prefetch(first + smaller(i, count - 1));
  }

  Values* values;

 private:
  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

  template <class Combine>
  __device__ static Values across_warp(Values value, const Combine& combine) {
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Combine, ForEachItem<Peak>>) {
      for (double& peak : value.of)
        peak = __hiloint2double(__reduce_max_sync(kAllLanes, __double2hiint(peak)), 0);
      return value;
    } else
#endif
      return across_lanes(value, combine);
  }

  const Sweep& sweep_;
  int32_t near_rows_;
  int32_t first_near_;
  const int32_t* first_tiles_;
  const Tile* tiles_;
  const uint16_t* owners_;
  const ArcRow* near_;
};

template <int kItems, bool kSecondHalf>
__global__ void __launch_bounds__(kThreads, 1)
    sum_kernel(const __grid_constant__ SumSweep sweep, int32_t near_rows) {
  const auto task = static_cast<int32_t>(blockIdx.x);
  Block<kItems> block(sweep, task % 2, near_rows);
  SumSteps<kItems, kSecondHalf, Block<kItems>>(sweep, block, task).run();
}

__global__ void __launch_bounds__(kThreads, 1)
    best_kernel(const __grid_constant__ BestSweep sweep, int32_t near_rows) {
  Block<1> block(sweep, kBackward, near_rows);
  best_steps(sweep, block, static_cast<int32_t>(blockIdx.x));
}

struct Room {
  int32_t near_rows;
  size_t bytes;

  Room(const Sweep& sweep, int items) {
    const int64_t tables = table_bytes(sweep, items);
    const int64_t left = current_device().most_shared_bytes - tables;
    near_rows = static_cast<int32_t>(smaller<int64_t>(left / int64_t{sizeof(ArcRow)}, sweep.rows));
    bytes = tables + (near_rows * sizeof(ArcRow));
  }
};

}  // namespace

int block_items_for(const Schedule& schedule, int64_t items) {
  const DeviceInfo& device = current_device();
  int most = 2 * items > device.multiprocessors ? 2 : 1;
  while (most > 0 && table_bytes({schedule}, most) > device.most_shared_bytes) --most;
  return most;
}

void sweep_half(const SumSweep& sweep, int half, Queue queue) {
  const Room room(sweep, sweep.block_items);
  constexpr std::array kKernels{sum_kernel<1, false>, sum_kernel<1, true>, sum_kernel<2, false>,
                                sum_kernel<2, true>};
  launch(kKernels[(2 * (sweep.block_items - 1)) + half], {2 * int64_t{sweep.groups()}, kThreads, room.bytes},
         queue, sweep, room.near_rows);
}

void sweep_best(const BestSweep& sweep, Queue queue) {
  const Room room(sweep, 1);
  launch(best_kernel, {sweep.items, kThreads, room.bytes}, queue, sweep, room.near_rows);
}

}  // namespace torchext::graph::resident
