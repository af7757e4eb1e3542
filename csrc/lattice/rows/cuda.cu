// A block puts a row together in shared memory and writes it once, so the whole costs little more than
// zeroing the tensor. Patching the sparse entries into global memory costs up to a fifth more.
#include "core/cuda.cuh"
#include "lattice/rows/rows.h"

namespace torchext::lattice {
namespace {

constexpr int kMostRowThreads = 256;
// Eight blocks' tiles fit in one Hopper multiprocessor. A wider row takes several tiles.
constexpr int64_t kMostTilePackets = 1600;
constexpr int kPacketsInFlight = 4;

// Consecutive entries as a few single ones, whole packets, and a few more single ones.
template <class T>
struct Parts {
  int count;
  int head;
  int packets;

  __device__ explicit Parts(const Window<T>& window)
      : count(static_cast<int>(window.end - window.begin)),
        head(static_cast<int>(unaligned_head(window.first, count))),
        packets((count - head) / Packet<T>::kSize) {}

  // Calls visit(index) for this thread's single entries.
  template <class Visit>
  __device__ void for_singles(const Visit& visit) const {
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread < head) visit(thread);
    const int last = head + (packets * Packet<T>::kSize) + thread;
    if (last < count) visit(last);
  }
};

template <class T>
__device__ __forceinline__ void fill_softmax(const Row<T>& row, const Window<T>& window, bool unit_stride) {
  const Parts parts(window);
  const auto threads = static_cast<int>(blockDim.x);
  const auto fill_one = [&](int i) { window.first[i] = row.background(row.score(window.begin + i)); };
  if (!unit_stride || unaligned_head(row.scores() + window.begin, parts.count) != parts.head) {
#pragma unroll 4
    for (auto i = static_cast<int>(threadIdx.x); i < parts.count; i += threads) fill_one(i);
    return;
  }
  const auto* from = reinterpret_cast<const Packet<T>*>(row.scores() + window.begin + parts.head);
  auto* to = reinterpret_cast<Packet<T>*>(window.first + parts.head);
  for (auto first = static_cast<int>(threadIdx.x); first < parts.packets;
       first += kPacketsInFlight * threads) {
    Packet<T> packets[kPacketsInFlight];
#pragma unroll
    for (int k = 0; k < kPacketsInFlight; ++k) {
      if (first + (k * threads) < parts.packets) packets[k] = from[first + (k * threads)];
    }
#pragma unroll
    for (int k = 0; k < kPacketsInFlight; ++k) {
      if (first + (k * threads) >= parts.packets) break;
#pragma unroll
      for (T& value : packets[k].values) value = row.background(value);
      to[first + (k * threads)] = packets[k];
    }
  }
  parts.for_singles(fill_one);
}

template <class T>
__device__ __forceinline__ void copy_out(const Window<T>& window, T* out) {
  const Parts parts(window);
  const auto* from = reinterpret_cast<const uint4*>(window.first + parts.head);
  auto* to = reinterpret_cast<uint4*>(out + parts.head);
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < parts.packets; i += static_cast<int>(blockDim.x))
    to[i] = from[i];
  parts.for_singles([&](int i) { out[i] = window.first[i]; });
}

template <class T, bool kCrossEntropy>
__global__ void __launch_bounds__(kMostRowThreads)
    write_rows_kernel(const __grid_constant__ RowsParams p, int tile_packets) {
  extern __shared__ uint4 tile[];  // NOLINT(bugprone-dynamic-static-initializers)
  constexpr int kSize = Packet<T>::kSize;
  const auto frames = static_cast<uint32_t>(p.result.sizes[1]);
  const int64_t width = p.result.sizes[2];
  const auto thread = static_cast<int32_t>(threadIdx.x);
  const auto threads = static_cast<int32_t>(blockDim.x);
  T* out = static_cast<T*>(p.result.data) + (blockIdx.x * width);
  const Row<T> row(p, static_cast<int32_t>(blockIdx.x / frames), blockIdx.x % frames);

  // A tile starts on a packet boundary of the result, so the first may start before the row does.
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out) % sizeof(Packet<T>) / sizeof(T));
  for (int64_t origin = -lead; origin < width; origin += int64_t{tile_packets} * kSize) {
    const auto low = static_cast<int>(larger<int64_t>(-origin, 0));
    const auto high = static_cast<int>(smaller<int64_t>(width - origin, int64_t{tile_packets} * kSize));
    const Window<T> window{reinterpret_cast<T*>(tile) + low, origin + low, origin + high};
    if (kCrossEntropy && row.has_softmax()) {
      fill_softmax(row, window, p.scores.strides[2] == 1);
    } else {
      for (int i = thread; i * kSize < high; i += threads) tile[i] = uint4{};
    }
    __syncthreads();
    row.write_reference(window, thread, threads);
    __syncthreads();
    row.write_cells(window, thread, threads);
    __syncthreads();
    copy_out(window, out + window.begin);
    if (window.end < width) __syncthreads();
  }
}

}  // namespace

void write_rows(const RowsParams& params, Queue queue) {
  const int64_t width = params.result.sizes[2];
  if (width == 0) return;
  const bool cross_entropy = params.ce_weight != 0;
  // Cross-entropy's threads hold more registers, so fewer of them leave room for more rows at once.
  const int64_t packets_per_thread = cross_entropy ? 12 : 6;
  dispatch_floating(params.result.dtype, [&]<class T>() {
    const int64_t packets = smaller(divide_up(width, Packet<T>::kSize) + 1, kMostTilePackets);
    const int64_t warps = divide_up(packets, packets_per_thread * kWarpSize);
    const Grid grid{params.result.sizes[0] * params.result.sizes[1],
                    static_cast<int>(smaller<int64_t>(warps * kWarpSize, kMostRowThreads)),
                    packets * sizeof(uint4)};
    launch(cross_entropy ? write_rows_kernel<T, true> : write_rows_kernel<T, false>, grid, queue, params,
           static_cast<int>(packets));
  });
}

}  // namespace torchext::lattice
