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
// same columns in every row that it visits, and sums them in registers. With kShared, a cluster of `blocks`
// shares each row. Each block or cluster leaves one partial sum, [2, width].
template <class T, bool kShared>
__global__ void __launch_bounds__(kMostFusedThreads)
    fused_gradients_kernel(const __grid_constant__ LayerNormGradient op, Wide<T>* partials,
                           unsigned cluster) {
  using Real = Wide<T>;
  constexpr int kSlots = kFewSlots<T>;
  constexpr int kSize = Packet<T>::kSize;
  __shared__ Team::Storage storage;
  __shared__ Real shares[kSize][kMostFusedThreads];
  const unsigned blocks = kShared ? cluster : 1;
  Team team(storage, static_cast<int>(blocks));
  const int threads = Team::threads();
  const auto teams = static_cast<int>(blockDim.y);
  const int thread = (Team::number() * threads) + Team::member();
  const int64_t rows = row_count(op.out);
  const auto width = static_cast<int>(row_width(op.out));
  const Real share = 1 / static_cast<Real>(width);
  const int step = threads * kSize;
  const int left = static_cast<int>(blockIdx.x % blocks) * kSlots * step;  // the block's first column
  const int origin = left + (Team::member() * kSize);
  const int fetched = left + (Team::member() * kSize * kSlots);
  const int64_t part = blockIdx.x / blocks;
  const int64_t stride = int64_t{gridDim.x / blocks} * teams;

  FusedInputs<T> next(op, (part * teams) + Team::number(), origin, step);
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
  for (int64_t first = part * teams; first < rows; first += stride) {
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
    if (index + (2 * stride) < rows && fetched < width) {
      const RowId later = RowId::of(index + (2 * stride), op.out);
      prefetch(op.x.at<T>(later.outer, later.inner) + fetched);
      prefetch(op.grad.at<T>(later.outer, later.inner) + fetched);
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

  Real* own = partials + (part * 2 * width);
#pragma unroll
  for (int i = 0; i < 2 * kSlots; ++i) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kSize; ++j) shares[j][thread] = sums[i / kSlots][i % kSlots][j];
    __syncthreads();
    const int first = left + (i % kSlots * step);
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
  team.disband();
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

// How many clusters of this grid's shape the GPU holds at once.
int64_t resident_clusters(const void* kernel, const Grid& grid) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.cluster), dim3(grid.threads), 0, nullptr, &cluster, 1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
  return larger(count, 1);
}

// Returns false if the rows are too wide.
template <class T>
bool fused_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work) {
  constexpr int kGoodThreads = 256;  // two blocks on a multiprocessor fill each other's waits
  const int64_t width = row_width(op.out);
  const int64_t wanted = divide_up(width, int64_t{Packet<T>::kSize} * kFewSlots<T>);
  const bool shared = wanted > kMostFusedThreads;
  const auto kernel = shared ? fused_gradients_kernel<T, true> : fused_gradients_kernel<T, false>;
  Grid grid;
  int64_t resident = 0;
  if (shared) {
    const int most_blocks = use_hopper_paths() ? limits_of(kernel).cluster_blocks : 1;
    if (wanted > int64_t{most_blocks} * kMostFusedThreads) return false;
    grid.cluster = smaller(static_cast<int>(divide_up(wanted, kGoodThreads)), most_blocks);
    grid.threads = team_size(divide_up(wanted, grid.cluster));
    resident = resident_clusters(reinterpret_cast<const void*>(kernel), grid);
  } else {
    grid.threads = team_size(wanted);
    grid.teams = larger(kGoodThreads / grid.threads, 1);
    resident = int64_t{current_device().multiprocessors} * (kMostFusedThreads / (grid.teams * grid.threads));
  }
  const int64_t parts = smaller(divide_up(row_count(op.out), grid.teams), resident);
  grid.blocks = parts * grid.cluster;
  auto* partials = work.allocate<Wide<T>>(parts * 2 * width);
  launch(kernel, grid, work.queue(), op, partials, grid.cluster);
  add_partial_sums(partials, parts, 2 * width, parameters, work.queue());
  return true;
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

// The forward pass for the usual rows in half precision: whole, aligned packets, with both parameters. With
// no other case to allow for, it needs half the registers of the general schedule.
template <class T, class Parameter>
__global__ void __maxnreg__(sizeof(Parameter) == 2 ? 40 : 48)
    plain_rows_kernel(const __grid_constant__ LayerNorm op, int64_t rows) {
  constexpr int kSize = Packet<T>::kSize;
  using Slot = Lanes<T, kSize>;
  __shared__ Team::Storage storage;
  Team team(storage);
  const RowId id = RowId::of(smaller(Team::index(), rows - 1), op.out);
  const auto width = static_cast<int>(row_width(op.out));
  const T* x = op.x.at<T>(id.outer, id.inner);
  Slot held[kRowSlots];
  const auto for_slots = [&](const auto& visit) {
#pragma unroll
    for (int k = 0; k < kRowSlots; ++k) {
      const int column = (Team::member() + (k * Team::threads())) * kSize;
      if (column < width) visit(held[k], column);
    }
  };
  const auto mean = [&](const auto& term) {
    float sum = 0;
    for_slots([&](const Slot& slot, int /*column*/) {
      const Slot values = slot.afresh();
#pragma unroll
      for (int j = 0; j < kSize; ++j) sum += term(values[j]);
    });
    return team.reduce(sum, 0.0F, Add{}) * (1 / static_cast<float>(width));
  };
  for_slots([&](Slot& slot, int column) { slot.load(x + column); });
  Moments<float> m{static_cast<float>(*x), 0, 1};
  m.offset = mean([&](float value) { return value - m.pivot; });
  const float variance = mean([&](float value) { return m.centre(value) * m.centre(value); });
  m.inverse_deviation = 1 / std::sqrt(variance + static_cast<float>(op.eps));
  if (Team::index() >= rows) return;
  if (Team::member() == 0) op.moments_of<float>(id.index) = m;
  for_slots([&](const Slot& slot, int column) {
    const Slot values = slot.afresh();
    Lanes<Parameter, kSize> weights;
    Lanes<Parameter, kSize> biases;
    weights.load(static_cast<const Parameter*>(op.weight.data) + column);
    biases.load(static_cast<const Parameter*>(op.bias.data) + column);
    float results[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) results[j] = (m.normalise(values[j]) * weights[j]) + biases[j];
    Slot::rounded(results).store(static_cast<T*>(op.out.data) + (id.index * width) + column);
  });
}

bool is_aligned(const Reals& view) { return reinterpret_cast<uintptr_t>(view.data) % sizeof(uint4) == 0; }

template <class T>
bool in_packets(const Reals& view) {
  constexpr int64_t kSize = Packet<T>::kSize;
  const auto steps = [&](int i) { return view.sizes[i] == 1 || view.strides[i] % kSize == 0; };
  return view.strides[2] == 1 && row_width(view) % kSize == 0 && steps(0) && steps(1) && is_aligned(view);
}

// Returns false for other rows.
template <class T>
bool plain_rows(const LayerNorm& op, Queue queue) {
  const int64_t rows = row_count(op.out);
  const int64_t packets = row_width(op.out) / Packet<T>::kSize;
  const bool alike = op.weight.given && op.bias.given && op.weight.dtype == op.bias.dtype;
  if (!alike || !is_aligned(op.weight) || !is_aligned(op.bias) || !in_packets<T>(op.x)) return false;
  if (rows == 0 || packets == 0 || packets > kMostNarrowPackets) return false;
  launch(op.weight.dtype == dtype_of<T>() ? plain_rows_kernel<T, T> : plain_rows_kernel<T, float>,
         narrow_grid(rows, packets), queue, op, rows);
  return true;
}

}  // namespace

void layer_norm(const LayerNorm& op, Queue queue) {
  if (op.out.dtype == DType::kFloat16 && plain_rows<Half>(op, queue)) return;
  if (op.out.dtype == DType::kBFloat16 && plain_rows<BFloat16>(op, queue)) return;
  for_each_row(op, queue);
}

void layer_norm_gradients(const LayerNormGradient& op, const Reals& parameters, Workspace& work) {
  if (!parameters.given) return for_each_row(op, work.queue());
  const int64_t width = row_width(op.out);
  if (width == 0) return;
  dispatch_floating(op.out.dtype, [&]<class T>() {
    const bool whole = in_packets<T>(op.x) && in_packets<T>(op.grad);
    if (!whole || !fused_gradients<T>(op, parameters, work)) separate_gradients<T>(op, parameters, work);
  });
}

}  // namespace torchext::attention
