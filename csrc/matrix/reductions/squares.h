// The diagonal of a product whose operands do not both lie along k. A GPU's thread holds a small square of
// each, which it reads along whichever dimension is dense: the transposition happens in registers.
#pragma once

#include <algorithm>

#include "matrix/reductions/reductions.h"
#include "parallel/partial_sums.h"
#include "parallel/pass.h"
#include "parallel/run.h"

namespace torchext::matrix {

template <class T>
struct Square {
  Run<T> runs[kRun];
  bool flipped;

  TORCHEXT_DEVICE Square(const Strided& view, int64_t i, int64_t row, int64_t column)
      : flipped(lies_along_columns(view)) {
    const T* at = view.at<T>(i, row, column);
    const int64_t rows = view.sizes[1] - row;
    const int64_t columns = view.sizes[2] - column;
    TORCHEXT_UNROLL
    for (int n = 0; n < kRun; ++n) {
      if (n >= (flipped ? columns : rows)) continue;
      runs[n].load(at + (n * (flipped ? view.strides[2] : view.strides[1])), flipped ? 1 : view.strides[2],
                   flipped ? rows : columns);
    }
  }

  TORCHEXT_DEVICE Wide<T> operator()(int row, int column) const {
    return flipped ? runs[column][row] : runs[row][column];
  }
};

struct DiagMatmul {
  Reals a;
  Reals b;
  Reals out;

  // The sums of rows `row` on, over the squares at columns begin, begin + step, ... below end.
  template <class T>
  TORCHEXT_DEVICE void add(int64_t i, int64_t row, int64_t begin, int64_t end, int64_t step,
                           Wide<T> (&sums)[kRun]) const {
    for (int64_t column = begin; column < end; column += step) {
      const Square<T> left(a, i, row, column);
      const Square<T> right(b, i, row, column);
      TORCHEXT_UNROLL
      for (int r = 0; r < kRun; ++r) {
        TORCHEXT_UNROLL
        for (int c = 0; c < kRun; ++c) sums[r] += left(r, c) * right(r, c);
      }
    }
  }

  // Where part `part` of the sums goes, for add_partial_sums.
  template <class Real>
  TORCHEXT_DEVICE void store(Real* partials, int64_t part, int64_t i, int64_t row,
                             const Real (&sums)[kRun]) const {
    TORCHEXT_UNROLL
    for (int r = 0; r < kRun; ++r) {
      if (row + r < a.sizes[1]) partials[(((part * a.sizes[0]) + i) * a.sizes[1]) + row + r] = sums[r];
    }
  }
};

#ifdef __CUDACC__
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

inline void sum_squares(const DiagMatmul& op, Workspace& work) {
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
#else
inline void sum_squares(const DiagMatmul& op, Workspace& work) {
  // A tile is walked in strips so narrow that the cache lines which they cross last until the next rows.
  constexpr int64_t kSide = 128;
  constexpr int64_t kStrip = 8;
  const int64_t parts = divide_up(op.a.sizes[2], kSide);
  const int64_t count = op.a.sizes[0] * op.a.sizes[1];
  const Cells tiles(op.a.sizes[0], divide_up(op.a.sizes[1], kSide), parts);
  dispatch_floating(op.a.dtype, [&]<class T>() {
    auto* partials = work.allocate<Wide<T>>(parts * count);
    const auto add_tile = [&](Cell tile) {
      const int64_t first = tile.j * kSide;
      const int64_t rows = smaller(kSide, op.a.sizes[1] - first);
      const int64_t end = smaller((tile.k + 1) * kSide, op.a.sizes[2]);
      Wide<T> sums[kSide] = {};
      const auto add_strip = [&](int64_t column, int64_t width) {
        for (int64_t r = 0; r < rows; ++r) {
          const T* a = op.a.at<T>(tile.i, first + r, column);
          const T* b = op.b.at<T>(tile.i, first + r, column);
          for (int64_t c = 0; c < width; ++c)
            sums[r] += Wide<T>(a[c * op.a.strides[2]]) * Wide<T>(b[c * op.b.strides[2]]);
        }
      };
      int64_t column = tile.k * kSide;
      for (; column + kStrip <= end; column += kStrip) add_strip(column, kStrip);
      if (column < end) add_strip(column, end - column);
      std::copy_n(sums, rows, partials + (tile.k * count) + (tile.i * op.a.sizes[1]) + first);
    };
    const int64_t area = smaller(kSide, op.a.sizes[1]) * smaller(kSide, op.a.sizes[2]);
    parallel_for(tiles.count, kSide * kSide / larger<int64_t>(area, 1), [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) add_tile(tiles[index]);
    });
    add_partial_sums(partials, parts, count, op.out, work.queue());
  });
}
#endif

}  // namespace torchext::matrix
