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

// Leaves zeros in the window. The rows are marked as the first to leave L2, so that they do not push out what
// later ones are made from.
template <class T>
__device__ __forceinline__ void move_out(const Window<T>& window, T* out) {
  const Parts parts(window);
  auto* from = reinterpret_cast<uint4*>(window.first + parts.head);
  auto* to = reinterpret_cast<uint4*>(out + parts.head);
#pragma unroll 4
  for (auto i = static_cast<int>(threadIdx.x); i < parts.packets; i += kMostRowThreads) {
    const uint4 bits = from[i];
    asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + i), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w));
    from[i] = uint4{};
  }
  parts.for_singles([&](int i) {
    out[i] = window.first[i];
    window.first[i] = T{};
  });
}

// Calls visit(window) for each tile of the row at `out`. A tile starts on a packet boundary of the result, so
// the first may start before the row does.
template <class T, class Visit>
__device__ __forceinline__ void for_windows(const T* out, int64_t width, uint4* tile, int tile_packets,
                                            const Visit& visit) {
  const int64_t size = int64_t{tile_packets} * Packet<T>::kSize;
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out) % sizeof(Packet<T>) / sizeof(T));
  for (int64_t origin = -lead; origin < width; origin += size) {
    const int64_t begin = larger<int64_t>(origin, 0);
    visit(Window<T>{reinterpret_cast<T*>(tile) + (begin - origin), begin, smaller(origin + size, width)});
  }
}

constexpr uint32_t kSparseRows = kMostRowThreads / kWarpSize;

// Without cross-entropy. Looking a row up is a chain of loads as long as writing it, so each warp looks up
// one, and then the block writes them in turn.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads, resident_at_most(6, kMostRowThreads))
    write_sparse_kernel(const __grid_constant__ RowsParams p, int tile_packets) {
  extern __shared__ uint4 tile[];  // NOLINT(bugprone-dynamic-static-initializers)
  const auto frames = static_cast<uint32_t>(p.result.sizes[1]);
  const int64_t width = p.result.sizes[2];
  const uint32_t first = blockIdx.x * kSparseRows;
  const uint32_t end = smaller(first + kSparseRows, static_cast<uint32_t>(p.result.sizes[0]) * frames);
  const uint32_t own = first + (threadIdx.x / kWarpSize);
  const auto item = static_cast<int32_t>(smaller(own, end - 1) / frames);
  const Row<T> row(p, item, own % frames);
  const Range cells = p.cells.cells(p.cells.frame(item, own % frames));
  for (int32_t cell = cells.begin + (4 * lane_index()); cell < cells.end; cell += 4 * kWarpSize) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.cells.pdfs.data + cell));
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.cells.values.data + cell));
  }
  for (auto i = static_cast<int>(threadIdx.x); i < tile_packets; i += kMostRowThreads) tile[i] = uint4{};
#pragma unroll 1
  for (uint32_t index = first; index < end; ++index) {
    T* out = static_cast<T*>(p.result.data) + (index * width);
    for_windows(out, width, tile, tile_packets, [&](const Window<T>& window) {
      __syncthreads();
      if (index == own) {
        row.write_reference(window, lane_index(), kWarpSize);
        __syncwarp();
        row.write_cells(window, lane_index(), kWarpSize);
      }
      __syncthreads();
      move_out(window, out + window.begin);
    });
  }
}

template <class T>
__global__ void __launch_bounds__(kMostRowThreads)
    write_rows_kernel(const __grid_constant__ RowsParams p, int tile_packets) {
  extern __shared__ uint4 tile[];  // NOLINT(bugprone-dynamic-static-initializers)
  const auto frames = static_cast<uint32_t>(p.result.sizes[1]);
  const int64_t width = p.result.sizes[2];
  const auto thread = static_cast<int32_t>(threadIdx.x);
  const auto threads = static_cast<int32_t>(blockDim.x);
  T* out = static_cast<T*>(p.result.data) + (blockIdx.x * width);
  const Row<T> row(p, static_cast<int32_t>(blockIdx.x / frames), blockIdx.x % frames);

  for_windows(out, width, tile, tile_packets, [&](const Window<T>& window) {
    if (row.has_softmax()) {
      fill_softmax(row, window, p.scores.strides[2] == 1);
    } else {
      for (int i = thread; i < tile_packets; i += threads) tile[i] = uint4{};
    }
    __syncthreads();
    row.write_reference(window, thread, threads);
    __syncthreads();
    row.write_cells(window, thread, threads);
    __syncthreads();
    copy_out(window, out + window.begin);
    if (window.end < width) __syncthreads();
  });
}

}  // namespace

void write_rows(const RowsParams& params, Queue queue) {
  const int64_t width = params.result.sizes[2];
  if (width == 0) return;
  const int64_t rows = params.result.sizes[0] * params.result.sizes[1];
  dispatch_floating(params.result.dtype, [&]<class T>() {
    const int64_t packets = smaller(divide_up(width, Packet<T>::kSize) + 1, kMostTilePackets);
    const size_t bytes = packets * sizeof(uint4);
    if (params.ce_weight == 0) {
      return launch(write_sparse_kernel<T>, {divide_up(rows, kSparseRows), kMostRowThreads, bytes}, queue,
                    params, static_cast<int>(packets));
    }
    // These threads hold many registers, so fewer of them leave room for more rows at once.
    constexpr int64_t kPacketsEach = 12;
    const int64_t threads =
        smaller<int64_t>(divide_up(packets, kPacketsEach * kWarpSize) * kWarpSize, kMostRowThreads);
    launch(write_rows_kernel<T>, {rows, static_cast<int>(threads), bytes}, queue, params,
           static_cast<int>(packets));
  });
}

}  // namespace torchext::lattice
