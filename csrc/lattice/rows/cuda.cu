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

// The rows are marked as the first to leave L2, so that they do not push out what later ones are made from.
// A warp calls it, and may write to the window again when it returns.
template <class T>
__device__ __forceinline__ void stream_out(const Window<T>& window, T* out, [[maybe_unused]] bool hopper) {
  const Parts parts(window);
  const auto* from = reinterpret_cast<const uint4*>(window.first + parts.head);
  auto* to = reinterpret_cast<uint4*>(out + parts.head);
  int copied = 0;
#if __CUDA_ARCH__ >= 900
  if (hopper) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    copied = parts.packets;
  }
#endif
  __syncwarp();
  parts.for_singles([&](int i) { out[i] = window.first[i]; });
#pragma unroll 8
  for (int i = copied + lane_index(); i < parts.packets; i += kWarpSize) {
    const uint4 bits = from[i];
    asm volatile("st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + i), "r"(bits.x), "r"(bits.y),
                 "r"(bits.z), "r"(bits.w));
  }
#if __CUDA_ARCH__ >= 900
  if (copied > 0 && lane_index() == 0) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, policy; }"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(to),
        "r"(static_cast<uint32_t>(__cvta_generic_to_shared(from))), "r"(copied * int{sizeof(uint4)})
        : "memory");
  }
#endif
  __syncwarp();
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

// Without cross-entropy, a block is one warp with one row. Memory takes writes fastest in order, and longer
// lives would let the blocks drift apart.
template <class T>
__global__ void __launch_bounds__(kWarpSize)
    write_sparse_kernel(const __grid_constant__ RowsParams p, int tile_packets, bool hopper) {
  extern __shared__ uint4 tile[];  // NOLINT(bugprone-dynamic-static-initializers)
  const auto frames = static_cast<uint32_t>(p.result.sizes[1]);
  const int64_t width = p.result.sizes[2];
  T* out = static_cast<T*>(p.result.data) + (blockIdx.x * width);
  const Row<T> row(p, static_cast<int32_t>(blockIdx.x / frames), blockIdx.x % frames);
  for (int32_t cell = row.cells().begin + (4 * lane_index()); cell < row.cells().end; cell += 4 * kWarpSize) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.cells.pdfs.data + cell));
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.cells.values.data + cell));
  }
  for_windows(out, width, tile, tile_packets, [&](const Window<T>& window) {
#pragma unroll 8
    for (int i = lane_index(); i < tile_packets; i += kWarpSize) tile[i] = uint4{};
    __syncwarp();
    row.write_reference(window, lane_index(), kWarpSize);
    __syncwarp();
    row.write_cells(window, lane_index(), kWarpSize);
    stream_out(window, out + window.begin, hopper);
  });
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
      return launch(write_sparse_kernel<T>, {all_blocks(rows), kWarpSize, bytes}, queue, params,
                    static_cast<int>(packets), use_hopper_paths());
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
