// A block takes some tiles of one slice. Blocks are ordered by slice, so that the rows being read fit the L2
// cache.
#include "core/fork.cuh"
#include "graph/rescaled/rows.h"
#include "graph/tiled/tiles.cuh"

namespace torchext::graph::rescaled {
namespace {

constexpr int kSumThreads = 1024;

// More arcs in flight would cost the registers of a resident block, which measured slower.
constexpr int kInFlight = 2;

constexpr int resident_blocks(Mode mode) {
  if (mode == Mode::kCosts) return 2;
  return mode == Mode::kPlain ? 4 : 3;
}

// Whether all slices' rows fit the L2 cache together.
bool all_fit(const Rows& rows) {
  constexpr int64_t kCachedBytes = int64_t{16} << 20;
  return 2 * int64_t{rows.slices} * rows.states * rows.lanes * int64_t{sizeof(Quad<Code>)} <= kCachedBytes;
}

// For each slice and direction, so that this many slices run at once.
int32_t blocks_for(const Rows& rows, int64_t slices) {
  constexpr int64_t kMostPerLine = 256;
  const int64_t resident = int64_t{current_device().multiprocessors} * resident_blocks(rows.mode);
  const int64_t most = clamped<int64_t>(resident / (2 * slices), 1, kMostPerLine);
  const int64_t tiles = rows.tasks / kTileTasks;
  return static_cast<int32_t>(divide_up(tiles, divide_up(tiles, most)));
}

// Sums by thread, laid out so that neighbours share no bank.
template <bool kCosts>
struct SharedSums {
  double parts[kCosts ? 2 : 1][kQuad][kRowThreads];

  __device__ Weight get(int thread, int k) const {
    return {parts[0][k][thread], kCosts ? parts[kCosts][k][thread] : 0};
  }
  __device__ void set(int thread, int k, const Weight& sum) {
    parts[0][k][thread] = sum.score;
    if constexpr (kCosts) parts[1][k][thread] = sum.cost;
  }
};

// Each thread's summary of the states that it has written. Registers are better spent on loads.
template <bool kCosts>
struct Summaries {
  SharedSums<kCosts> sums;
  Code peaks[kQuad][kRowThreads];

  __device__ void raise(int k, Code code) { peaks[k][tile_thread()] = larger(peaks[k][tile_thread()], code); }
  __device__ void add(int k, const Weight& weight) {
    sums.set(tile_thread(), k, sums.get(tile_thread(), k) + weight);
  }
};

template <Mode kMode>
__global__ void __launch_bounds__(kRowThreads, resident_blocks(kMode))
    row_kernel(const __grid_constant__ Rows rows, int32_t first_slice, int32_t step, Weight* partial_sums) {
  __shared__ StagedArcs<kInFlight, kMode == Mode::kLeaky> staged;
  __shared__ SharedSums<kMode == Mode::kCosts> parts;
  __shared__ Summaries<kMode == Mode::kCosts> summaries;
  const int thread = tile_thread();
  const auto direction = static_cast<int>(blockIdx.y);
  const int32_t first_lane = (first_slice + static_cast<int32_t>(blockIdx.z)) * rows.lanes;
  const Task* tasks = rows.task_list + (int64_t{direction} * rows.tasks);
  const bool with_sums = rows.has_sums(step);

  auto tile = static_cast<int32_t>(blockIdx.x * kTileTasks);
  Task task = tasks[tile + threadIdx.y];
  RowStep<kMode> row(rows, direction, step, first_lane + static_cast<int>(threadIdx.x));
  if (!row.is_idle) staged.fetch(rows, task.arcs);
  for (int k = 0; k < kQuad; ++k) {
    summaries.peaks[k][thread] = 0;
    if (with_sums) summaries.sums.set(thread, k, {});
  }
  wait_for_previous_launch();
  if (row.is_idle) return;
  row.begin();

  while (tile < rows.tasks) {
    // The states with the most tasks come first.
    const bool combines = tasks[tile].count > 1;
    const Task own = task;
    tile += static_cast<int32_t>(gridDim.x * kTileTasks);
    task = tile < rows.tasks ? tasks[tile + threadIdx.y] : Task{};
    Sums sums{};
    staged.for_each(rows, own.arcs, [&](const Arc* arcs, const double* leaks, const Range& stretch) {
      row.template add<kInFlight>(arcs, leaks, stretch.size(), sums);
    });
    if (tile < rows.tasks) staged.fetch(rows, task.arcs);
    if (combines) {
      for (int k = 0; k < kQuad; ++k) parts.set(thread, k, sums.of[k]);
      __syncthreads();
#pragma unroll 1
      for (int i = 1; i < own.count; ++i) {
        for (int k = 0; k < kQuad; ++k) sums.of[k] = sums.of[k] + parts.get(thread + (i * rows.lanes), k);
      }
      __syncthreads();
    }
    if (own.state >= 0) row.write(own.state, sums, with_sums, summaries);
  }

  __syncthreads();
  if (thread >= rows.lanes * kQuad) return;
  const int k = thread % kQuad;
  Code peak = 0;
  Weight sum;
#pragma unroll 8
  for (int i = 0; i < kTileTasks; ++i) {
    const int other = (((i + k) % kTileTasks) * rows.lanes) + (thread / kQuad);
    peak = larger(peak, summaries.peaks[k][other]);
    if (with_sums) sum = sum + summaries.sums.get(other, k);
  }
  const int32_t item = (first_lane * kQuad) + thread;
  atomicMax(&rows.peaks[rows.at(direction, rows.frame_of(direction, step), item)], peak);
  if (with_sums) partial_sums[(((int64_t{direction} * gridDim.x) + blockIdx.x) * rows.items) + item] = sum;
}

// Adds the blocks' sums in a fixed order. A block takes one slice and direction.
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(const __grid_constant__ Rows rows, int32_t first_slice, int32_t step, int32_t blocks,
               const Weight* partial_sums) {
  __shared__ Uninitialized<Weight[kSumThreads]> storage;
  Weight* shared = storage.get();
  const int thread = static_cast<int>(threadIdx.x);
  const int direction = static_cast<int>(blockIdx.x % 2);
  const int32_t slice = first_slice + static_cast<int32_t>(blockIdx.x / 2);
  const int width = rows.lanes * kQuad;
  const int32_t item = (slice * width) + (thread % width);
  const int32_t t = rows.frame_of(direction, step);
  const bool idle = t > rows.longest[slice];
  wait_for_previous_launch();
  if (idle) return;

  Weight sum;
#pragma unroll 8
  for (int32_t block = thread / width; block < blocks; block += kTileTasks)
    sum = sum + partial_sums[(((int64_t{direction} * blocks) + block) * rows.items) + item];
  shared[thread] = sum;
  __syncthreads();
  if (thread >= width) return;
  for (int i = 1; i < kTileTasks; ++i) sum = sum + shared[thread + (i * width)];
  rows.sums[rows.at(direction, t, item)] = sum;
}

}  // namespace

void sweep_rows(Workspace& work, const Rows& rows) {
  // On a large graph, two streams take half of the slices each. One then fills the GPU while the other's
  // launch ends, and blocks that started early would only be in its way.
  const bool forks = rows.slices > 1 && !all_fit(rows);
  const bool overlaps = !forks && launches_may_overlap(sum_kernel);
  const int32_t blocks = blocks_for(rows, forks ? 2 : rows.slices);
  auto* partial_sums = work.allocate<Weight>(2 * int64_t{blocks} * rows.items);
  const auto write = [&](int32_t step, const Range& slices, Queue queue) {
    dispatch_mode(rows.mode, [&]<Mode kMode>() {
      launch_next(row_kernel<kMode>, dim3(blocks, 2, slices.size()), dim3(rows.lanes, kTileTasks),
                  overlaps && step > 0, queue, rows, slices.begin, step, partial_sums);
    });
    if (!rows.has_sums(step)) return;
    launch_next(sum_kernel, dim3(2 * slices.size()), dim3(kTileTasks * rows.lanes * kQuad), overlaps, queue,
                rows, slices.begin, step, blocks, partial_sums);
  };
  const Fork side(work, forks);
  const int32_t own = forks ? rows.slices / 2 : rows.slices;
  for (int32_t step = 0; step <= rows.frames; ++step) {
    write(step, {0, own}, work.queue());
    if (forks) write(step, {own, rows.slices}, side.queue());
  }
}

}  // namespace torchext::graph::rescaled
