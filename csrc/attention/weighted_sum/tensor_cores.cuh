// The weighted sum and its gradients on tensor cores, for half precision in aligned rows of whole packets.
//
// With two bytes an element, the other kernels cannot issue their products as fast as memory brings the
// states. Here a warp works alone, and its packets go straight into the operands of one instruction. The
// products are exact, and their sums float32. Which row or column stands where in an operand is free, as long
// as both operands agree, so each is put where the lane that loaded it holds it.
#pragma once

#include "attention/shared_states.cuh"
#include "attention/weighted_sum/weighted_sum.h"
#include "parallel/mma.cuh"

namespace torchext::attention::tensor_cores {

constexpr int kThreads = 128;
constexpr int kPacket = 8;
constexpr int kTileColumns = 8 * kPacket;
// Tensor cores round their sums towards 0, so the error grows with the number of terms.
constexpr int64_t kLongestSum = 8192;
constexpr int kShortSentence = 256;

template <class T>
using Row = Lanes<T, kPacket>;

// A warp is 8 quads of 4 lanes.
TORCHEXT_DEVICE int quad() { return lane_index() / 4; }
TORCHEXT_DEVICE int seat() { return lane_index() % 4; }

// Eight weighted sums of rows of 64 columns. A quad has a packet of columns, and a seat two of the sums.
template <class T>
struct RowSums {
  float parts[kPacket / 2][4] = {};

  // Adds 16 rows. A seat has four of them, and a quad their weights in one of the sums.
  TORCHEXT_DEVICE void add(const Row<T> (&rows)[4], const uint32_t (&weights)[4]) {
    constexpr uint32_t kLows = 0x5410;
    constexpr uint32_t kHighs = 0x7632;
#pragma unroll
    for (int j = 0; j < kPacket / 2; ++j) {
      const auto join = [&](int r, uint32_t halves) {
        return __byte_perm(rows[r].words[j], rows[r + 1].words[j], halves);
      };
      multiply_add<T>(
          parts[j], {join(0, kLows), join(0, kHighs), join(2, kLows), join(2, kHighs)},
          {__byte_perm(weights[0], weights[1], kLows), __byte_perm(weights[2], weights[3], kLows)});
    }
  }

  // Sum 2 seat + which.
  TORCHEXT_DEVICE Row<T> rounded(int which) const {
    float values[kPacket];
#pragma unroll
    for (int e = 0; e < kPacket; ++e) values[e] = parts[e / 2][(2 * (e % 2)) + which];
    return Row<T>::rounded(values);
  }
};

// A warp's task: `count` neighbouring ones differ in `first`, then `parts` in `part`.
struct Task {
  int64_t first;
  int64_t part;
  int64_t group;

  TORCHEXT_DEVICE Task(unsigned count, unsigned parts) {
    const unsigned warp = (blockIdx.x * (kThreads / kWarpSize)) + (threadIdx.x / kWarpSize);
    first = warp % count;
    part = warp / count % parts;
    group = warp / count / parts;
  }
};

// A warp owns 64 columns of a sentence, for up to 8 hypotheses at a time.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sum_kernel(const __grid_constant__ WeightedSum op, unsigned tiles, unsigned shares) {
  constexpr int kSteps = 4;  // of 16 positions, all loaded before the first is used
  const auto [tile, share, group] = Task(tiles, shares);
  if (group >= op.groups.count()) return;
  const int64_t column = (tile * kTileColumns) + (int64_t{quad()} * kPacket);
  const int64_t end = op.groups.start(group + 1);
  const Extent extent = op.extent(group);

  for (int64_t rank = op.groups.start(group) + (share * kMembers); rank < end;
       rank += int64_t{shares} * kMembers) {
    const Members members(op.groups, rank, end);
    const T* own_weights = op.weights.at<T>(members[quad()]);
    RowSums<T> sums;
#pragma unroll 1
    for (int first = 0; first < extent.length; first += 16 * kSteps) {
      const uint64_t valid = (valid_bits(extent, first, kWarpSize) |
                              (uint64_t{valid_bits(extent, first + kWarpSize, kWarpSize)} << 32U)) >>
                             (4 * seat());
      const uint64_t readable = column < op.depth() ? valid : 0;
      const uint64_t weighted = quad() < members.count() ? valid : 0;
      const T* values = op.states.at<T>(group, first + (4 * seat()), column);
      const T* at = own_weights + first + (4 * seat());
      Row<T> rows[kSteps][4];
      uint32_t weights[kSteps][4] = {};
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        const int s = (16 * (i / 4)) + (i % 4);
        if (((readable >> s) & 1U) != 0) rows[i / 4][i % 4].load(values + (s * op.states.strides[1]));
        if (((weighted >> s) & 1U) != 0) weights[i / 4][i % 4] = __ldg(&at[s].x);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) sums.add(rows[step], weights[step]);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int h = (2 * seat()) + which;
      const int64_t n = members[h];
      Row<T> row = sums.rounded(which);
      if (extent.bad) row.fill_others(0, extent.filler<float>());
      if (h < members.count() && column < op.depth()) row.store(op.out.at<T>(0) + (n * op.depth()) + column);
    }
  }
}

// A warp owns 8 positions of a sentence, a quad for each, and walks along their columns.
template <class T>
__global__ void __launch_bounds__(kThreads, 7)
    weight_gradient_kernel(const __grid_constant__ PairSums<Product> op, unsigned runs, unsigned shares) {
  constexpr int kLoads = 8;
  constexpr int kStep = 4 * kPacket;
  const auto [run, share, group] = Task(runs, shares);
  if (group >= op.groups.count()) return;
  const int64_t end = op.groups.start(group + 1);
  const Extent extent = op.extent(group);
  const uint32_t valid = valid_bits(extent, 8 * run, 8);
  const int width = static_cast<int>(op.depth()) - (seat() * kPacket);
  const int readable = has_bit(valid, quad()) ? width : 0;
  const T* values = op.states.at<T>(group, (8 * run) + quad(), seat() * kPacket);

  for (int64_t rank = op.groups.start(group) + (share * kMembers); rank < end;
       rank += int64_t{shares} * kMembers) {
    const Members members(op.groups, rank, end);
    const int64_t n = members[quad()];
    const T* grads = op.vectors.at<T>(n, seat() * kPacket);
    const int given = quad() < members.count() ? width : 0;
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < op.depth() && valid != 0; first += kLoads * kStep) {
      Row<T> rows[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (first + (k * kStep) < readable) rows[k].load(values + first + (k * kStep));
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        Row<T> grad;
        if (first + (k * kStep) < given) grad.load(grads + first + (k * kStep));
        multiply_add<T>(sums, {grad.words[0], 0, grad.words[1], 0}, {rows[k].words[0], rows[k].words[1]});
        multiply_add<T>(sums, {grad.words[2], 0, grad.words[3], 0}, {rows[k].words[2], rows[k].words[3]});
      }
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int s = (2 * seat()) + which;
      if (quad() >= members.count() || (8 * run) + s >= op.length()) continue;
      const float result = has_bit(valid, s) ? sums[which] : extent.filler<float>();
      with_elements<float>(op.out, [&](auto* out) { out[(n * op.length()) + (8 * run) + s] = result; });
    }
  }
}

// A warp owns 64 columns of a span of positions. The gradients of up to 16 hypotheses stay in its registers,
// and more are read again for every 32 positions.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    value_gradient_kernel(const __grid_constant__ ValueGradient op, unsigned tiles, unsigned spans) {
  constexpr int kSteps = 4;  // of 8 positions
  const auto [tile, span, group] = Task(tiles, spans);
  if (group >= op.states.sizes[0]) return;
  const int64_t column = (tile * kTileColumns) + (int64_t{quad()} * kPacket);
  const int64_t begin = op.groups.start(group);
  const auto count = static_cast<int>(op.groups.start(group + 1) - begin);
  const Extent extent = op.extent(group);
  const int64_t start = span * kShortSentence;
  const auto size = static_cast<int>(smaller<int64_t>(op.length() - start, kShortSentence));

  Row<T> grads[4];
  int own[4] = {};
#pragma unroll 1
  for (int first = 0; first < size; first += 8 * kSteps) {
    const uint32_t valid = valid_bits(extent, start + first, kWarpSize);
    RowSums<T> sums[kSteps];
#pragma unroll 1
    for (int done = 0; done < count; done += 16) {
      if (first == 0 || count > 16) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const int h = done + (4 * seat()) + r;
          own[r] = h < count ? static_cast<int>(op.groups.member(begin + h)) : -1;
        }
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          grads[r] = {};
          if (own[r] >= 0 && column < op.depth()) grads[r].load(op.grad.at<T>(own[r], column));
        }
      }
      uint32_t weights[kSteps][4] = {};
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const T* at = op.weights.at<T>(own[r]) + start + first + quad();
        const uint32_t wanted = own[r] >= 0 ? valid >> quad() : 0;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (has_bit(wanted, 8 * step)) weights[step][r] = __ldg(&at[int64_t{8} * step].x);
        }
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) sums[step].add(grads, weights[step]);
    }
    T* out = op.out.at<T>(group, start + first + (int64_t{2} * seat()), column);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int s = (8 * (i / 2)) + (i % 2);
      Row<T> row = sums[i / 2].rounded(i % 2);
      if (!has_bit(valid >> (2 * seat()), s)) row.fill_others(0, extent.filler<float>());
      if (first + (2 * seat()) + s < size && column < op.depth()) row.store(out + (s * op.depth()));
    }
  }
}

// Whether a view has this dtype, and its dimension `last` is dense. With `packets`, its rows are aligned too.
inline bool lies_well(const Strided& view, DType dtype, int last, bool packets) {
  if (view.dtype != dtype || view.strides[last] != 1) return false;
  bool aligned = reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.sizes[last] % kPacket == 0;
  for (int i = 0; i < last; ++i) aligned = aligned && view.strides[i] % kPacket == 0;
  return aligned || !packets;
}

// Launches the kernel for the states' dtype with a warp for each Task, if this GPU and this build can.
template <class Op>
bool try_launch(void (*of_half)(Op, unsigned, unsigned), void (*of_bfloat)(Op, unsigned, unsigned),
                const Op& op, int64_t count, int64_t parts, int64_t groups, Queue queue) {
  const DType dtype = op.states.dtype;
  const int64_t warps = count * parts * groups;
  if (dtype > DType::kBFloat16 || warps > kMostBlocks || !use_hopper_paths()) return false;
  const auto kernel = dtype == DType::kFloat16 ? of_half : of_bfloat;
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  if (attributes.ptxVersion < 80) return false;
  launch(kernel, {divide_up(warps, kThreads / kWarpSize), kThreads}, queue, op, count, parts);
  return true;
}

// These three return false, and do nothing, for operands that do not suit them.
inline bool weighted_sum(const WeightedSum& op, Queue queue) {
  const DType dtype = op.states.dtype;
  const int64_t tiles = divide_up(op.depth(), kTileColumns);
  const int64_t shares = shares_of(op.groups);
  // No sentence is cut into spans, so long ones need a batch that fills the GPU.
  const bool fills = tiles * shares * op.groups.count() >= int64_t{8} * current_device().multiprocessors;
  return op.length() <= (fills ? kLongestSum : kShortSentence) && lies_well(op.states, dtype, 2, true) &&
         lies_well(op.weights, dtype, 1, false) && op.out.dtype == dtype &&
         try_launch(sum_kernel<Half>, sum_kernel<BFloat16>, op, tiles, shares, op.groups.count(), queue);
}

inline bool weight_gradient(const PairSums<Product>& op, Queue queue) {
  const DType dtype = op.states.dtype;
  return op.depth() <= kLongestSum && lies_well(op.states, dtype, 2, true) &&
         lies_well(op.vectors, dtype, 1, true) &&
         try_launch(weight_gradient_kernel<Half>, weight_gradient_kernel<BFloat16>, op,
                    divide_up(op.length(), 8), shares_of(op.groups), op.groups.count(), queue);
}

inline bool value_gradient(const ValueGradient& op, Queue queue) {
  const DType dtype = op.states.dtype;
  return op.groups.hypotheses <= kLongestSum && lies_well(op.grad, dtype, 1, true) &&
         lies_well(op.weights, dtype, 1, false) &&
         try_launch(value_gradient_kernel<Half>, value_gradient_kernel<BFloat16>, op,
                    divide_up(op.depth(), kTileColumns), divide_up(op.length(), kShortSentence),
                    op.states.sizes[0], queue);
}

}  // namespace torchext::attention::tensor_cores
