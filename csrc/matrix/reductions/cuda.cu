#include "matrix/cell_steps.h"
#include "matrix/reductions/diag_matmul.h"
#include "matrix/reductions/groups.cuh"

namespace torchext::matrix {
namespace {

// A block walks along 64 rows, 64 columns at a time, so that it reads 256 bytes in a row whichever way an
// operand lies. A warp takes 16 rows and 32 columns; the two warps side by side leave separate partial sums.
constexpr int kSquareThreads = 256;
constexpr int kTileSide = 64;
constexpr int kLanesAcross = 8;

template <class T>
__global__ void __launch_bounds__(kSquareThreads)
    diag_squares_kernel(const __grid_constant__ DiagMatmul op, Cells blocks, int64_t part_width,
                        Wide<T>* partials) {
  const Cell block = blocks[blockIdx.x];  // the matrix, the band of rows, the part
  const int thread = static_cast<int>(threadIdx.x);
  const int side = thread / (kSquareThreads / 2);
  const int down = thread % (kSquareThreads / 2) / kLanesAcross * kRun;
  const int64_t row = (block.j * kTileSide) + down;
  const int64_t begin = block.k * part_width;
  const int across = ((side * kLanesAcross) + (thread % kLanesAcross)) * kRun;
  Wide<T> sums[kRun] = {};
  if (row < op.a.sizes[1]) {
    op.add<T>(block.i, row, begin + across, smaller(begin + part_width, op.a.sizes[2]), kTileSide, sums);
  }
#pragma unroll
  for (auto& sum : sums) sum = across_lanes(sum, Add{}, kLanesAcross);
  if (thread % kLanesAcross == 0) op.store(partials, (2 * block.k) + side, block.i, row, sums);
}

}  // namespace

void diag_matmul_by_squares(const DiagMatmul& op, Workspace& work) {
  // Enough blocks that the last ones to finish do not matter, and sums short enough for float32.
  constexpr int64_t kBlocks = 4096;
  constexpr int64_t kMostSteps = 64;
  const int64_t count = op.a.sizes[0] * op.a.sizes[1];
  const int64_t bands = divide_up(op.a.sizes[1], kTileSide);
  const int64_t tiles = op.a.sizes[0] * bands * divide_up(op.a.sizes[2], kTileSide);
  const int64_t part_width = clamped<int64_t>(tiles / kBlocks, 1, kMostSteps) * kTileSide;
  const int64_t parts = divide_up(op.a.sizes[2], part_width);
  const Cells blocks(op.a.sizes[0], bands, parts);
  dispatch_floating(op.a.dtype, [&]<class T>() {
    auto* partials = work.allocate<Wide<T>>(2 * parts * count);
    launch(diag_squares_kernel<T>, {all_blocks(blocks.count), kSquareThreads}, work.queue(), op, blocks,
           part_width, partials);
    add_partial_sums(partials, 2 * parts, count, op.out, work.queue());
  });
}

template void for_each_group(const GroupNorm<false>&, Queue);
template void for_each_group(const GroupNorm<true>&, Queue);
template void for_each_group(const GroupDot<false>&, Queue);
template void for_each_group(const GroupDot<true>&, Queue);
template void for_each_cell(const ScaleGroups&, Queue);
template void for_each_cell(const ScaleSquares&, Queue);

}  // namespace torchext::matrix
