// A block takes one tile of one slice.
#include "graph/tiled/tiles.cuh"
#include "graph/viterbi/viterbi.h"

namespace torchext::graph::viterbi {
namespace {

constexpr int kInFlight = 2;
constexpr int kResidentBlocks = resident_at_most(6, kRowThreads);

template <bool kWithArcs>
__global__ void __launch_bounds__(kRowThreads, kResidentBlocks)
    best_row_kernel(const __grid_constant__ Rows rows, int32_t step) {
  __shared__ StagedArcs<kInFlight> staged;
  __shared__ Uninitialized<Best[kRowThreads]> parts;
  const auto direction = static_cast<int>(blockIdx.y);
  const Task* tile = rows.task_list + (int64_t{direction} * rows.tasks) + (int64_t{blockIdx.x} * kTileTasks);
  const Task own = tile[threadIdx.y];
  const bool combines = tile[0].count > 1;  // the states with the most tasks come first
  const RowStep row(rows, direction, step, static_cast<int32_t>((blockIdx.z * blockDim.x) + threadIdx.x));
  if (!row.is_idle) staged.fetch(rows, own.arcs);
  wait_for_previous_launch();
  if (row.is_idle) return;

  Best best;
  staged.for_each(rows, own.arcs, [&](const Arc* arcs, const double* /*leaks*/, const Range& stretch) {
    row.offer<kInFlight>(arcs, stretch, best);
  });
  if (combines) {
    parts.get()[tile_thread()] = best;
    __syncthreads();
#pragma unroll 1
    for (int i = 1; i < own.count; ++i) {
      const Best& other = parts.get()[tile_thread() + (i * rows.lanes)];
      for (int k = 0; k < kPair; ++k) best.offer(k, other.score.of[k], other.arc.of[k]);
    }
  }
  if (own.state >= 0) row.write<kWithArcs>(own.state, best);
}

}  // namespace

void sweep_rows(const Rows& rows, Queue queue) {
  const auto kernel = rows.directions == 1 ? best_row_kernel<true> : best_row_kernel<false>;
  const bool overlaps = launches_may_overlap(kernel);
  const dim3 blocks(rows.tasks / kTileTasks, rows.directions, rows.slices);
  for (int32_t step = 0; step <= rows.frames; ++step)
    launch_next(kernel, blocks, dim3(rows.lanes, kTileTasks), overlaps && step > 0, queue, rows, step);
}

}  // namespace torchext::graph::viterbi
