#include "matrix/strips.h"
#include "matrix/triangles/tiles.h"
#include "matrix/zeros.h"

namespace torchext::matrix {
namespace {

// Whoever clears a stretch then writes the few diagonal elements in it, so that memory is written once.
struct SpreadDiagonal {
  static constexpr int kPackets = 4;  // with fewer, a thread block spends its time waiting for the diagonal
  Reals diagonal;
  Cells elements;  // of `diagonal`
  Reals out;       // flat
  Divisor size;    // of one packed matrix
  Divisor element_bytes;
  Zeros zeros;

  // The first element of `diagonal` that lies in a stretch or after it.
  TORCHEXT_DEVICE int64_t first_from(int64_t stretch) const {
    const int64_t position = element_bytes.quotient(smaller(stretch * zeros.stretch(), zeros.bytes));
    const int64_t item = size.quotient(position);
    return (item * diagonal.sizes[2]) + triangle_side(position - (item * size.value()));
  }

  TORCHEXT_DEVICE void write(int64_t element) const {
    const auto [i, j, k] = elements[element];
    out.set((((i * diagonal.sizes[1]) + j) * size.value()) + triangle_size(k + 1) - 1, diagonal(i, j, k));
  }
};

#ifdef __CUDACC__
__global__ void __launch_bounds__(Zeros::kWidth) spread_kernel(const __grid_constant__ SpreadDiagonal op) {
  const int64_t stretch = blockIdx.x;
  op.zeros((stretch * Zeros::kWidth) + threadIdx.x);
  const int64_t end = op.first_from(stretch + 1);
  int64_t element = op.first_from(stretch) + threadIdx.x;
  __syncthreads();
#pragma unroll 1
  for (; element < end; element += Zeros::kWidth) op.write(element);
}
#endif

}  // namespace

void map_triangles(const TriangleMap& op, Queue queue) { map_tiles(op, queue); }

template <bool kPacks>
void copy_lower(const Triangles& in, const Reals& out, Queue queue) {
  const auto copy = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Strip<T> strip(cell.k, out.sizes[2]);
    const int64_t stride = in.view.strides[in.packed ? 1 : 2];
    T values[kStrip] = {};
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t start = strip.starts[half];
      const int64_t row = kPacks ? triangle_side(start) : cell.j;
      const int64_t column = kPacks ? start - triangle_size(row) : start;
      const T* at = in.at<T>(cell.i, row, column);
      // Elements to the end of the row of the triangle, and of the result's.
      auto left = static_cast<int>(row + 1 - column);
      const auto room = static_cast<int>(smaller<int64_t>(strip.width - start, kRun));
      auto below = static_cast<int>(row);
      TORCHEXT_UNROLL
      for (int e = 0; e < kRun; ++e, at += stride) {
        if (kPacks && e == left) {
          at = in.at<T>(cell.i, ++below, 0);
          left += below + 1;
        }
        if (e < left && e < room) values[(half * kRun) + e] = *at;
      }
    }
    strip.store(out, cell.i, cell.j, 0, [&](int e) { return values[e]; });
  };
  for_each_strip(copy, out, queue);
}

void copy_lower(const Triangles& in, const Reals& out, bool packs, Queue queue) {
  packs ? copy_lower<true>(in, out, queue) : copy_lower<false>(in, out, queue);
}

void read_diagonal(const Reals& packed, const Reals& out, Queue queue) {
  const auto read = TORCHEXT_LAMBDA<class T>(Cell cell) {
    *out.at<T>(cell.i, cell.j, cell.k) = *packed.at<T>(cell.i, cell.j, triangle_size(cell.k + 1) - 1);
  };
  for_each_cell(read, elements_of(out), out.dtype, queue);
}

void spread_diagonal(const Reals& diagonal, const Reals& out, int64_t element_bytes, Queue queue) {
  const int64_t size = triangle_size(diagonal.sizes[2]);
  const int64_t bytes = diagonal.sizes[0] * diagonal.sizes[1] * size * element_bytes;
  const SpreadDiagonal op{
      diagonal,      elements_of(diagonal),  out,
      Divisor(size), Divisor(element_bytes), {static_cast<char*>(out.data), bytes, SpreadDiagonal::kPackets}};
#ifdef __CUDACC__
  launch(spread_kernel, {all_blocks(op.zeros.stretches()), Zeros::kWidth}, queue, op);
#else
  const auto fill = [&](int64_t stretch) {
    const int64_t first = stretch * op.zeros.stretch();
    __builtin_memset(op.zeros.data + first, 0, smaller(op.zeros.stretch(), bytes - first));
    for (int64_t n = op.first_from(stretch), last = op.first_from(stretch + 1); n < last; ++n) op.write(n);
  };
  for_each(fill, op.zeros.stretches(), queue, Zeros::kWidth);
#endif
}

void update_diagonal(const Reals& packed, const Reals& out, double scale, double shift, Queue queue) {
  const auto update = TORCHEXT_LAMBDA<class T>(Cell cell) {
    using Real = Wide<T>;
    const Strip<T> strip(cell.k, out.sizes[2]);
    const auto loaded = strip.load(packed, cell.i, cell.j);
    Real values[kStrip];
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      int64_t row = triangle_side(strip.starts[half]);
      int64_t ahead = triangle_size(row + 1) - 1 - strip.starts[half];  // to the next diagonal element
      TORCHEXT_UNROLL
      for (int e = half * kRun; e < (half + 1) * kRun; ++e) values[e] = loaded[e];
      if (ahead >= kRun) continue;
      TORCHEXT_UNROLL
      for (int e = half * kRun; e < (half + 1) * kRun; ++e) {
        if (ahead != e % kRun) continue;
        // A scale of 0 sets the diagonal, whatever it held.
        values[e] = static_cast<Real>((scale == 0 ? 0 : scale * values[e]) + shift);
        ahead += ++row + 1;
      }
    }
    strip.store(out, cell.i, cell.j, 0, [&](int e) { return values[e]; });
  };
  for_each_strip(update, out, queue);
}

}  // namespace torchext::matrix
