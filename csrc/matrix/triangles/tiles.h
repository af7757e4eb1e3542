// The schedules of a TriangleMap, which works through the lower triangle in tiles.
#pragma once

#include "matrix/cells.h"
#include "matrix/triangles/triangles.h"
#include "parallel/pass.h"

namespace torchext::matrix {

// Tiles of the lower triangle are numbered like packed elements.
constexpr int kTriangleTile = 32;

inline Cells tiles_of(const TriangleMap& op) {
  return {1, op.in.view.sizes[0], triangle_size(divide_up(op.side, kTriangleTile))};
}

#ifdef __CUDACC__
constexpr int kWarps = 4;
constexpr int kRowsEach = kTriangleTile / kWarps;

// A thread's elements of a tile: one column of kRowsEach consecutive rows.
template <class T>
struct Walk {
  T* at;
  int64_t step;
  int64_t growth;

  TORCHEXT_DEVICE Walk(const Triangles& end, int64_t item, int64_t row, int64_t column)
      : at(end.at<T>(item, row, column)),
        step(end.view.strides[1] * (end.packed ? row + 1 : 1)),
        growth(end.packed ? end.view.strides[1] : 0) {}

  TORCHEXT_DEVICE T* next() {
    T* current = at;
    at += step;
    step += growth;
    return current;
  }
};

// A block owns a tile of the lower triangle and its mirror image. A warp always moves part of a row, and the
// mirror image turns over in shared memory.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    triangles_kernel(const __grid_constant__ TriangleMap op, Cells tiles) {
  using Real = Wide<T>;
  __shared__ Real mirror[kTriangleTile][kTriangleTile + 1];
  const Cell cell = tiles[blockIdx.x];
  const int64_t band = triangle_side(cell.k);
  const int64_t top = band * kTriangleTile;
  const int64_t left = (cell.k - triangle_size(band)) * kTriangleTile;
  const int rows = static_cast<int>(smaller<int64_t>(op.side - top, kTriangleTile));
  const int slack = top == left ? 0 : kTriangleTile;  // how far a column may be ahead of its row
  const auto inside = [&](int row, int column) { return row < rows && column <= row + slack; };
  const int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  const int first = static_cast<int>(threadIdx.x) / kWarpSize * kRowsEach;

  T lower[kRowsEach] = {};
  if (op.in.lower) {
    Walk<T> walk(op.in, cell.j, top + first, left + lane);
#pragma unroll
    for (int n = 0; n < kRowsEach; ++n) {
      const T* at = walk.next();
      if (inside(first + n, lane)) lower[n] = *at;
    }
  }
  if (op.in.upper) {
    Walk<T> walk(op.in, cell.j, left + first, top + lane);
    T upper[kRowsEach] = {};
#pragma unroll
    for (int n = 0; n < kRowsEach; ++n) {
      const T* at = walk.next();
      if (inside(lane, first + n)) upper[n] = *at;
    }
#pragma unroll
    for (int n = 0; n < kRowsEach; ++n) mirror[lane][first + n] = upper[n];
    __syncthreads();
  }

  Walk<T> below(op.out, cell.j, top + first, left + lane);
#pragma unroll
  for (int n = 0; n < kRowsEach; ++n) {
    const bool diagonal = lane == first + n + slack;
    Real& own = mirror[first + n][lane];
    const Real value = op.combine<Real>(lower[n], op.in.upper ? own : 0, diagonal);
    T* at = below.next();
    if (inside(first + n, lane)) *at = op.out.lower || diagonal ? value : 0;
    if (op.out.upper) own = value;
  }
  if (op.out.packed) return;
  if (op.out.upper) __syncthreads();
  Walk<T> above(op.out, cell.j, left + first, top + lane);
#pragma unroll
  for (int n = 0; n < kRowsEach; ++n) {
    T* at = above.next();
    if (lane < rows && first + n < lane + slack) *at = op.out.upper ? mirror[lane][first + n] : 0;
  }
}

inline void map_tiles(const TriangleMap& op, Queue queue) {
  const Cells tiles = tiles_of(op);
  dispatch_floating(op.in.view.dtype, [&]<class T>() {
    launch(triangles_kernel<T>, {all_blocks(tiles.count), kWarps * kWarpSize}, queue, op, tiles);
  });
}
#else
template <class T>
void map_tile(const TriangleMap& op, int64_t item, int64_t tile) {
  using Real = Wide<T>;
  const int64_t band = triangle_side(tile);
  const int64_t left = (tile - triangle_size(band)) * kTriangleTile;
  for (int64_t i = band * kTriangleTile; i < smaller((band + 1) * kTriangleTile, op.side); ++i) {
    for (int64_t j = left; j < smaller(left + kTriangleTile, i + 1); ++j) {
      const Real value = op.combine(op.in.lower ? Real(*op.in.at<T>(item, i, j)) : 0,
                                    op.in.upper ? Real(*op.in.at<T>(item, j, i)) : 0, i == j);
      if (!op.out.packed) *op.out.at<T>(item, j, i) = op.out.upper ? value : 0;
      *op.out.at<T>(item, i, j) = op.out.lower || i == j ? value : 0;
    }
  }
}

inline void map_tiles(const TriangleMap& op, Queue /*queue*/) {
  constexpr int64_t kGrain = 16;
  const Cells tiles = tiles_of(op);
  dispatch_floating(op.in.view.dtype, [&]<class T>() {
    parallel_for(tiles.count, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) map_tile<T>(op, tiles[index].j, tiles[index].k);
    });
  });
}
#endif

}  // namespace torchext::matrix
