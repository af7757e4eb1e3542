// The two products that take the entries in their own order: the scores, and the hidden values' gradient.
// Neighbouring frames share most of their pdfs, so most weights come from L1.
#pragma once

#include "lattice/projection/packets.cuh"
#include "parallel/mma.cuh"

namespace torchext::lattice::projection {

constexpr int kWarps = kThreads / kWarpSize;

// Adds up kCount values across the warp. The i-th of kCount equal runs of lanes gets the sum of the i-th.
template <int kCount, class Real>
TORCHEXT_DEVICE Real sum_each(Real (&values)[kCount]) {
  int distance = kWarpSize / 2;
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2, distance /= 2) {
    const bool upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const Real sent = upper ? values[i] : values[i + half];
      values[i] = (upper ? values[i + half] : values[i]) + exchange(sent, distance);
    }
  }
#pragma unroll
  for (int rest = kWarpSize / kCount / 2; rest > 0; rest /= 2) values[0] += exchange(values[0], rest);
  return values[0];
}

// A lane's share of a hidden row's products with weights.
template <class T, int kPackets, bool kTensorCores>
struct Dot {
  Unpacked<T> hidden[kPackets];

  TORCHEXT_DEVICE void set(int k, const uint4& bits) { hidden[k] = Unpacked<T>::of(bits); }
  TORCHEXT_DEVICE Wide<T> with(const uint4 (&weights)[kPackets]) const {
    Wide<T> sum = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      const auto weight = Unpacked<T>::of(weights[k]);
#pragma unroll
      for (int i = 0; i < Packet<T>::kSize; ++i) sum += hidden[k].values[i] * weight.values[i];
    }
    return sum;
  }
};

// Unpacking half precision costs as much as multiplying, and a tensor core does both. Four lanes hold row g
// of its first matrix and column g of its second, so the product's diagonal has their dot products.
template <class T, int kPackets>
struct Dot<T, kPackets, true> {
  uint4 hidden[kPackets];

  TORCHEXT_DEVICE void set(int k, const uint4& bits) { hidden[k] = bits; }
  TORCHEXT_DEVICE float with(const uint4 (&weights)[kPackets]) const {
    // The first matrix has 16 rows, of which the upper 8 serve one half of a packet and the lower the other.
    float upper[4] = {};
    float lower[4] = {};
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      const uint32_t own[] = {hidden[k].x, hidden[k].z, hidden[k].y, hidden[k].w};
      multiply_add<T>(upper, own, {weights[k].x, weights[k].y});
      multiply_add<T>(lower, own, {weights[k].z, weights[k].w});
    }
    const int row = lane_index() / 4;
    const float sum = row % 2 == 0 ? upper[0] + lower[2] : upper[1] + lower[3];
    return lane_index() % 4 == row / 2 ? sum : 0.0F;
  }
};

#if __CUDA_ARCH__ >= 800
constexpr bool kHasHalfProducts = true;
#else
constexpr bool kHasHalfProducts = false;
#endif

// A warp takes 32 entries. A row's hidden values stay in registers while its entries' weights pass by.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    scores_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Entries entries,
                  Wide<T>* scores) {
  using Real = Wide<T>;
  // A lane loads so many packets of so many entries' weights at once.
  constexpr int kPackets = 4;
  constexpr int kAtOnce = 2;
  constexpr int kLinePackets = 128 / sizeof(uint4);
  const int lane = lane_index();
  const int packets = packets_of<T>(layer);
  const auto entry = static_cast<int32_t>((blockIdx.x * kThreads) + threadIdx.x);
  const int32_t pdf = entries.pdfs.get(entry, -1);
  const int32_t row = layer.has(entries.rows[entry], pdf) ? entries.rows[entry] : -1;
  const auto* own_hidden =
      static_cast<const T*>(layer.hidden.data) + (row < 0 ? 0 : layer.hidden_offset(row));
  const bool begins = __shfl_up_sync(kAllLanes, row, 1) != row || lane == 0;
  const uint32_t beginnings = __ballot_sync(kAllLanes, begins);
  for (int packet = 0; begins && row >= 0 && packet < packets; packet += kLinePackets) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<const uint4*>(own_hidden) + packet));
  }

  Real total = 0;
  for (int first = lane; first - lane < packets; first += kPackets * kWarpSize) {
    for (uint32_t left = beginnings; left != 0;) {
      const int begin = __ffs(static_cast<int>(left)) - 1;
      left &= left - 1;
      const int end = left == 0 ? kWarpSize : __ffs(static_cast<int>(left)) - 1;
      if (broadcast(row, begin) < 0) continue;
      const auto* from = reinterpret_cast<const uint4*>(broadcast(own_hidden, begin)) + first;
      Dot<T, kPackets, kHasHalfProducts && sizeof(T) == 2> dot;
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        dot.set(k, load_if(first + (k * kWarpSize) < packets, from + (int64_t{k} * kWarpSize)));
      }
#pragma unroll 1
      for (int next = begin; next < end; next += kAtOnce) {
        uint4 weights[kAtOnce][kPackets];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          from =
              reinterpret_cast<const uint4*>(layer.weight.at<T>(broadcast(pdf, smaller(next + j, end - 1))));
#pragma unroll
          for (int k = 0; k < kPackets; ++k) {
            weights[j][k] =
                load_if(first + (k * kWarpSize) < packets, from + first + (int64_t{k} * kWarpSize));
          }
        }
        Real sums[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) sums[j] = dot.with(weights[j]);
        const Real sum = broadcast(sum_each(sums), ((lane - next) & (kAtOnce - 1)) * (kWarpSize / kAtOnce));
        if (lane >= next && lane < smaller(next + kAtOnce, end)) total += sum;
      }
    }
  }
  if (row >= 0 && layer.bias.given) total += static_cast<Real>(*layer.bias.at<T>(pdf));
  if (entries.rows.has(entry)) scores[entry] = row < 0 ? static_cast<Real>(kNaN) : total;
}

constexpr int kRowPackets = 2;  // of a slice, for each lane
constexpr int kRowBlocks = 3;   // on a multiprocessor

// A warp takes a slice of one row. The blocks finish a slice before they begin the next, so that a
// multiprocessor finds the common pdfs' weights in its own cache.
template <class T>
__global__ void __launch_bounds__(kThreads, kRowBlocks)
    by_row_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Entries entries,
                  const Wide<T>* grad, Result<T> result, uint32_t tasks) {
  using Real = Wide<T>;
  constexpr int kPackets = kRowPackets;
  constexpr int kAtOnce = 4;
  const int lane = lane_index();
  const auto row_blocks = static_cast<uint32_t>(divide_up(layer.rows(), kWarps));
  for (uint32_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    const uint32_t row = (task % row_blocks * kWarps) + (threadIdx.x / kWarpSize);
    if (row >= layer.rows()) continue;
    const int first = (static_cast<int>(task / row_blocks) * kPackets * kWarpSize) + lane;
    const int packets = packets_of<T>(layer);
    const Range spans[] = {entries.spans.data[size_t{row} * Entries::kParts],
                           entries.spans.data[(row * Entries::kParts) + 1]};

    Unpacked<T> sums[kPackets] = {};
#pragma unroll 1
    for (int part = 0; part < Entries::kParts; ++part) {
      const Range span = part == 0 ? spans[0] : spans[1];
      const int32_t end = smaller(span.end, entries.pdfs.size);
      for (int32_t begin = larger(span.begin, 0); begin < end; begin += kWarpSize) {
        const int32_t entry = begin + lane;
        const int32_t pdf = entry < end ? entries.pdfs.data[entry] : -1;
        const Real given = entry < end ? grad[entry] : 0;
        const Real value = in_range(pdf, layer.pdfs()) ? given : 0;
        constexpr uint32_t kStep = (1U << kAtOnce) - 1;
#pragma unroll 1
        for (uint32_t left = __ballot_sync(kAllLanes, value != 0); left != 0;) {
          const int next = (__ffs(static_cast<int>(left)) - 1) & -kAtOnce;
          left &= ~(kStep << next);
          Real scales[kAtOnce];
          uint4 weights[kAtOnce][kPackets];
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            scales[j] = broadcast(value, next + j);
            const auto* from =
                reinterpret_cast<const uint4*>(layer.weight.at<T>(broadcast(pdf, next + j))) + first;
#pragma unroll
            for (int k = 0; k < kPackets; ++k) {
              weights[j][k] = load_if(scales[j] != 0 && first + (k * kWarpSize) < packets,
                                      from + (int64_t{k} * kWarpSize));
            }
          }
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
            for (int k = 0; k < kPackets; ++k) sums[k].add(scales[j], weights[j][k]);
          }
        }
      }
    }
#pragma unroll
    for (int k = 0; k < kPackets; ++k)
      result.set(row, int64_t{first + (k * kWarpSize)} * Packet<T>::kSize, sums[k]);
  }
}

}  // namespace torchext::lattice::projection
