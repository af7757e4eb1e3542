#include "attention/layer_norm/layer_norm.h"
#include "parallel/rows.cuh"

namespace torchext::attention {
namespace {

// With two sums for each column, a thread needs 128 registers.
constexpr int kMostFusedThreads = 512;

// One thread's columns of one row.
template <class T>
struct FusedInputs {
  Lanes<T, Packet<T>::kSize> x[kFewSlots<T>];
  Lanes<T, Packet<T>::kSize> grad[kFewSlots<T>];
  Moments<Wide<T>> moments{};

  // All is 0 past the last row and the last column.
  TORCHEXT_DEVICE FusedInputs(const LayerNormGradient& op, int64_t index, int column, int step) {
    if (index >= row_count(op.out)) return;
    const RowId id = RowId::of(index, op.out);
    moments = op.moments_of<Wide<T>>(index);
    const T* xs = op.x.at<T>(id.outer, id.inner) + column;
    const T* grads = op.grad.at<T>(id.outer, id.inner) + column;
#pragma unroll
    for (int k = 0; k < kFewSlots<T>; ++k) {
      if (column + (k * step) >= static_cast<int>(row_width(op.out))) break;
      x[k].load(xs + (k * step));
      grad[k].load(grads + (k * step));
    }
  }
};

// All three gradients from one read of x and grad, for rows of whole, aligned packets. A thread meets the
// same columns in every row that it visits, and sums them in registers. Each block leaves one partial sum,
// [2, width].
template <class T>
__global__ void __launch_bounds__(kMostFusedThreads)
    fused_gradients_kernel(const __grid_constant__ LayerNormGradient op, Wide<T>* partials) {
  using Real = Wide<T>;
  constexpr int kSlots = kFewSlots<T>;
  constexpr int kSize = Packet<T>::kSize;
  __shared__ Team::Storage storage;
  __shared__ Real shares[kSize][kMostFusedThreads];
  Team team(storage);
  const int threads = Team::threads();
  const auto teams = static_cast<int>(blockDim.y);
  const int thread = (Team::number() * threads) + Team::member();
  const int64_t rows = row_count(op.out);
  const auto width = static_cast<int>(row_width(op.out));
  const Real share = 1 / static_cast<Real>(width);
  const int origin = Team::member() * kSize;
  const int step = threads * kSize;
  const int64_t stride = int64_t{gridDim.x} * teams;

  FusedInputs<T> next(op, (int64_t{blockIdx.x} * teams) + Team::number(), origin, step);
  Real weights[kSlots][kSize];
  with_elements<Real>(op.weight, [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < kSlots * kSize; ++i) {
      const int column = origin + (i / kSize * step) + (i % kSize);
      weights[i / kSize][i % kSize] = op.weight.given && column < width ? static_cast<Real>(data[column]) : 1;
    }
  });

  Real sums[2][kSlots][kSize] = {};
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x} * teams; first < rows; first += stride) {
    const int64_t index = first + Team::number();
    const Moments<Real> m = next.moments;
    Real z[kSlots][kSize];
    Real u[kSlots][kSize];
    TwoSums<Real> means;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      const bool inside = origin + (k * step) < width;
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        const Real grad = next.grad[k][j];
        z[k][j] = m.normalise(next.x[k][j]);
        u[k][j] = grad * weights[k][j];
        sums[0][k][j] += grad * z[k][j];
        sums[1][k][j] += grad;
        if (inside) means = means + TwoSums<Real>{u[k][j], u[k][j] * z[k][j]};
      }
    }
    next = FusedInputs<T>(op, index + stride, origin, step);
    if (index + (2 * stride) < rows && origin * kSlots < width) {
      const RowId later = RowId::of(index + (2 * stride), op.out);
      prefetch(op.x.at<T>(later.outer, later.inner) + (origin * kSlots));
      prefetch(op.grad.at<T>(later.outer, later.inner) + (origin * kSlots));
    }
    means = team.reduce(means, TwoSums<Real>{}, Add{});
    means = {share * means.first, share * means.second};
    T* out = static_cast<T*>(op.out.data) + (index * width) + origin;
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) u[k][j] = m.gradient(u[k][j], z[k][j], means);
      if (index < rows && origin + (k * step) < width) Lanes<T, kSize>::rounded(u[k]).store(out + (k * step));
    }
  }

  Real* own = partials + (int64_t{blockIdx.x} * 2 * width);
#pragma unroll
  for (int i = 0; i < 2 * kSlots; ++i) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kSize; ++j) shares[j][thread] = sums[i / kSlots][i % kSlots][j];
    __syncthreads();
    const int first = i % kSlots * threads * kSize;
    const int count = smaller(threads * kSize, width - first);
#pragma unroll 1
    for (int column = thread; column < count; column += teams * threads) {
      Real sum = 0;
#pragma unroll 1
      for (int other = 0; other < teams; ++other)
        sum += shares[column % kSize][(other * threads) + (column / kSize)];
      own[(i / kSlots * width) + first + column] = sum;
    }
  }
}

constexpr int kColumnThreads = 128;

// For rows that the kernel above cannot take. A thread owns one column of `part_rows` rows.
template <class T>
__global__ void __launch_bounds__(kColumnThreads)
    parameter_gradients_kernel(const __grid_constant__ LayerNormGradient op, int64_t part_rows,
                               Wide<T>* partials) {
  using Real = Wide<T>;
  const int64_t width = row_width(op.out);
  const int64_t task = (int64_t{blockIdx.x} * kColumnThreads) + threadIdx.x;
  const int64_t part = task / width;
  const int64_t column = task % width;
  const int64_t end = smaller((part + 1) * part_rows, row_count(op.out));
  if (part * part_rows >= end) return;
  TwoSums<Real> sums;
  // Rows go in runs with one stride: along the middle dimension, or along the first if that is all there is.
  const int along = op.out.sizes[1] == 1 ? 0 : 1;
  for (int64_t index = part * part_rows; index < end;) {
    const RowId id = RowId::of(index, op.out);
    const auto count =
        static_cast<int>(along == 0 ? end - index : smaller(end - index, op.out.sizes[1] - id.inner));
    const T* x = op.x.at<T>(id.outer, id.inner, column);
    const T* grad = op.grad.at<T>(id.outer, id.inner, column);
    const Moments<Real>* moments = &op.moments_of<Real>(index);
#pragma unroll 8
    for (int i = 0; i < count; ++i, x += op.x.strides[along], grad += op.grad.strides[along]) {
      const auto g = static_cast<Real>(*grad);
      sums = sums + TwoSums<Real>{g * moments[i].normalise(static_cast<Real>(*x)), g};
    }
    index += count;
  }
  partials[(2 * part * width) + column] = sums.first;
  partials[(((2 * part) + 1) * width) + column] = sums.second;
}

template <class T>
void fused_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work) {
  constexpr int kLeastThreads = 256;
  const int64_t width = row_width(op.out);
  const int threads = team_size(divide_up(width, int64_t{Packet<T>::kSize} * kFewSlots<T>));
  const int teams = larger(kLeastThreads / threads, 1);
  const int64_t resident =
      int64_t{current_device().multiprocessors} * (kMostFusedThreads / (teams * threads));
  const int64_t blocks = smaller(divide_up(row_count(op.out), teams), resident);
  auto* partials = work.allocate<Wide<T>>(blocks * 2 * width);
  launch(fused_gradients_kernel<T>, {blocks, threads, 0, teams}, work.queue(), op, partials);
  add_partial_sums(partials, blocks, 2 * width, parameters, work.queue());
}

template <class T>
void separate_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work) {
  constexpr int64_t kLeastRows = 32;
  constexpr int64_t kThreadsEach = 2048;  // fills a multiprocessor
  const int64_t rows = row_count(op.out);
  const int64_t width = row_width(op.out);
  const int64_t wanted_parts = divide_up(current_device().multiprocessors * kThreadsEach, width);
  const int64_t part_rows = larger(divide_up(rows, wanted_parts), kLeastRows);
  const int64_t parts = divide_up(rows, part_rows);
  auto* partials = work.allocate<Wide<T>>(parts * 2 * width);
  for_each_row(op, work.queue());
  launch(parameter_gradients_kernel<T>, {divide_up(parts * width, kColumnThreads), kColumnThreads},
         work.queue(), op, part_rows, partials);
  add_partial_sums(partials, parts, 2 * width, parameters, work.queue());
}

}  // namespace

void layer_norm(const LayerNorm& op, Queue queue) { for_each_row(op, queue); }

void layer_norm_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work) {
  if (!parameters.given) return for_each_row(op, work.queue());
  const int64_t width = row_width(op.out);
  if (width == 0) return;
  dispatch_floating(op.out.dtype, [&]<class T>() {
    constexpr int64_t kSize = Packet<T>::kSize;
    const auto in_packets = [](const Reals& view) {
      const auto steps = [&](int i) { return view.sizes[i] == 1 || view.strides[i] % kSize == 0; };
      return view.strides[2] == 1 && steps(0) && steps(1) &&
             reinterpret_cast<uintptr_t>(view.data) % sizeof(Packet<T>) == 0;
    };
    if (in_packets(op.x) && in_packets(op.grad) && width % kSize == 0 &&
        width <= kSize * kFewSlots<T> * kMostFusedThreads) {
      fused_gradients<T>(op, parameters, work);
    } else {
      separate_gradients<T>(op, parameters, work);
    }
  });
}

}  // namespace torchext::attention
