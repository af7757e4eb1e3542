#include "attention/pair_sums.cuh"
#include "attention/weighted_sum/tensor_cores.cuh"
#include "core/fork.cuh"

namespace torchext::attention {
namespace {

// Longer sentences are cut into spans, which keeps each float32 sum short and gives the GPU more blocks.
constexpr int kSpan = 512;

struct SumPlan {
  unsigned tiles;
  unsigned spans;
  unsigned shares;
};

// A block owns 128 columns of one span of a sentence, for up to 8 hypotheses at a time. Its warps take turns
// at runs of positions, and add their sums at the end. `out` is [spans * N, D].
template <class T>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? 1 : kResidentWarps / kWarps)
    weighted_sum_kernel(const __grid_constant__ WeightedSum op, SumPlan plan) {
  using Real = Wide<T>;
  constexpr int kRows = sizeof(T) == 8 ? 4 : 8;
  constexpr int kFour = 4;  // weights in one load from shared memory, and hypotheses in one round of sums
  static_assert(kMembers * kSpan == kFour * kWarps * kWarpColumns);
  // First the weights, [kMembers, kSpan], and then the warps' sums, [kFour, kWarps, kWarpColumns].
  __shared__ __align__(16) Real staged[kMembers * kSpan];
  __shared__ uint32_t valid[kSpan / kWarpSize];
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  const auto lane = lane_index();
  const auto warps = static_cast<int>(blockDim.x / kWarpSize);
  BlockPlace place;
  const int64_t tile = place.next(plan.tiles) * kWarpColumns;
  const int64_t span = place.next(plan.spans);
  const int64_t share = place.next(plan.shares);
  const int64_t group = place.last();
  const int64_t begin = op.groups.start(group);
  const int64_t end = op.groups.start(group + 1);
  const Extent extent = op.extent(group);
  const int64_t first = span * kSpan;
  const auto size = static_cast<int>(clamped<int64_t>(extent.length - first, 0, kSpan));
  const auto padded = static_cast<int>(divide_up(size, kRows) * kRows);
  const int64_t column = tile + (int64_t{lane} * kOwn);
#pragma unroll 1
  for (int s = warp * kWarpSize; s < size; s += warps * kWarpSize) {
    const uint32_t bits = valid_bits(extent, first + s, kWarpSize);
    if (lane == 0) valid[s / kWarpSize] = bits;
  }
  const auto bits_at = [&](int s) { return s < size ? valid[s / kWarpSize] >> (s % kWarpSize) : 0; };
  const auto load = [&](int s) {
    return StateRows<T, kRows>(op.states.at<T>(group, first + s, column), op.states.strides[1],
                               op.states.strides[2], op.depth() - column, bits_at(s));
  };

  for (int64_t rank = begin + (share * kMembers); rank < end; rank += int64_t{plan.shares} * kMembers) {
    const Members members(op.groups, rank, end);
    __syncthreads();
    auto next = load(warp * kRows);
#pragma unroll 1
    for (int h = warp; h < members.count(); h += warps) {
      stage_row(op.weights, op.weights.offset(members[h], first), op.weights.strides[1], size, padded,
                &staged[h * kSpan]);
    }
    finish_staging();
#pragma unroll 1
    for (int s = lane; s < size && extent.mask != nullptr; s += kWarpSize) {
#pragma unroll 1
      for (int h = warp; h < members.count() && !has_bit(bits_at(s), 0); h += warps)
        staged[(h * kSpan) + s] = 0;
    }
    __syncthreads();

    Lanes<Real, kOwn> sums[kMembers];
#pragma unroll 1
    for (int s = warp * kRows; s < size; s += warps * kRows) {
      const auto values = next;
      next = load(s + (warps * kRows));
#pragma unroll
      for (int h = 0; h < kMembers; ++h) {
        if (h >= members.count()) break;
        const auto weights = *reinterpret_cast<Lanes<Real, kRows>*>(&staged[(h * kSpan) + s]);
#pragma unroll
        for (int i = 0; i < kRows * kOwn; ++i) {
          sums[h].words[i % kOwn] += weights[i / kOwn] * values.rows[i / kOwn][i % kOwn];
        }
      }
    }

#pragma unroll
    for (int round = 0; round < kMembers; round += kFour) {
      if (round >= members.count()) break;
      __syncthreads();
#pragma unroll
      for (int h = 0; h < kFour; ++h) {
        reinterpret_cast<Lanes<Real, kOwn>*>(staged)[(h * kBlockThreads) + threadIdx.x] = sums[round + h];
      }
      __syncthreads();
#pragma unroll 1
      for (int h = warp; h < smaller(members.count() - round, kFour); h += warps) {
        const int64_t cell = (((span * op.groups.hypotheses) + members[round + h]) * op.depth()) + tile;
#pragma unroll 1
        for (int d = lane; d < smaller<int64_t>(op.depth() - tile, kWarpColumns); d += kWarpSize) {
          Real sum = extent.filler<Real>();
#pragma unroll 2
          for (int other = 0; other < warps; ++other)
            sum += staged[(((h * kWarps) + other) * kWarpColumns) + d];
          with_elements<Real>(op.out, [&](auto* out) { out[cell + d] = sum; });
        }
      }
    }
  }
}

constexpr int kGradientBlocks = 3;  // on a multiprocessor
constexpr int kGradientRows = 8;
constexpr int kGradientPositions = kWarps * kGradientRows;

// A block owns 128 columns of `span` positions, and a thread sums 8 positions at a time over all the
// sentence's hypotheses in order. Up to 8 hypotheses are staged once, and more for every 64 positions.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? 1 : kGradientBlocks)
    value_gradient_kernel(const __grid_constant__ ValueGradient op, unsigned tiles, unsigned spans,
                          int span) {
  using Real = Wide<T>;
  __shared__ __align__(16) Real weights[kMembers][kSpan];
  __shared__ __align__(16) Real grads[kMembers][kWarpColumns];
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  const auto lane = lane_index();
  BlockPlace place;
  const int64_t tile = place.next(tiles) * kWarpColumns;
  const int64_t first = place.next(spans) * span;
  const int64_t group = place.last();
  const int64_t begin = op.groups.start(group);
  const auto count = static_cast<int>(op.groups.start(group + 1) - begin);
  const Extent extent = op.extent(group);
  const auto size = static_cast<int>(smaller<int64_t>(op.length() - first, span));
  const auto columns = static_cast<int>(smaller<int64_t>(op.depth() - tile, kWarpColumns));
  const uint32_t own = low_bits(smaller(columns - (lane * kOwn), kOwn));
  const bool whole = op.depth() % kOwn == 0 && own != 0;

#pragma unroll 1
  for (int start = 0; start < size; start += kGradientPositions) {
    const int s = start + (warp * kGradientRows);
    const uint32_t valid = valid_bits(extent, first + s, kGradientRows);
    Real sums[kGradientRows][kOwn] = {};
    for (int done = 0; done < count; done += kMembers) {
      if (start == 0 || count > kMembers) {
        const int ahead = count > kMembers ? smaller(size - start, kGradientPositions) : size;
        const int64_t n = done + warp < count ? op.groups.member(begin + done + warp) : -1;
        __syncthreads();
        if (n >= 0) {
          stage_row(op.weights, op.weights.offset(n, first + start), op.weights.strides[1], ahead, ahead,
                    &weights[warp][start]);
          stage_row(op.grad, op.grad.offset(n, tile), op.grad.strides[1], columns, columns, grads[warp]);
        }
        finish_staging();
        __syncthreads();
      }
      // Sums for positions that are not valid, and for columns past the end, are dropped below.
#pragma unroll 1
      for (int h = 0; h < smaller(count - done, kMembers) && valid != 0; ++h) {
        const auto weight = *reinterpret_cast<Lanes<Real, kGradientRows>*>(&weights[h][s]);
        const auto grad = *reinterpret_cast<Lanes<Real, kOwn>*>(&grads[h][lane * kOwn]);
#pragma unroll
        for (int i = 0; i < kGradientRows * kOwn; ++i)
          sums[i / kOwn][i % kOwn] += weight[i / kOwn] * grad[i % kOwn];
      }
    }

    T* at = op.out.at<T>(group, first + s, tile + (int64_t{lane} * kOwn));
#pragma unroll
    for (int r = 0; r < kGradientRows; ++r, at += op.depth()) {
      if (s + r >= size) break;
      auto row = Lanes<T, kOwn>::rounded(sums[r]);
      if (!has_bit(valid, r)) row.fill_others(0, extent.filler<Real>());
      if (whole) {
        row.store(at);
      } else {
        row.scatter(at, own);
      }
    }
  }
}

}  // namespace

void weighted_sum(const WeightedSum& op, Workspace& work) {
  if (tensor_cores::weighted_sum(op, work.queue())) return;
  const int64_t tiles = divide_up(op.depth(), kWarpColumns);
  const int64_t spans = larger<int64_t>(divide_up(op.length(), kSpan), 1);
  const int64_t shares = shares_of(op.groups);
  const int64_t blocks = all_blocks(op.groups.count() * shares * spans * tiles);
  const auto warps =
      static_cast<int>(clamped<int64_t>(parts_for_one_wave(blocks, kResidentWarps), 2, kWarps));
  const Grid grid{blocks, warps * kWarpSize};
  const SumPlan plan{static_cast<unsigned>(tiles), static_cast<unsigned>(spans),
                     static_cast<unsigned>(shares)};
  dispatch_floating(op.states.dtype, [&]<class T>() {
    if (spans == 1) {
      launch(weighted_sum_kernel<T>, grid, work.queue(), op, plan);
      return;
    }
    const int64_t count = op.groups.hypotheses * op.depth();
    auto* partials = work.allocate<Wide<T>>(spans * count);
    WeightedSum partial = op;
    partial.out.data = partials;
    partial.out.dtype = dtype_of<Wide<T>>();
    launch(weighted_sum_kernel<T>, grid, work.queue(), partial, plan);
    add_partial_sums(partials, spans, count, op.out, work.queue());
  });
}

namespace {

void weight_gradient(const PairSums<Product>& op, Queue queue) {
  if (op.out.elements() > 0 && !tensor_cores::weight_gradient(op, queue)) pair_sums(op, queue);
}

void value_gradient(const ValueGradient& op, Queue queue) {
  if (op.out.elements() == 0 || tensor_cores::value_gradient(op, queue)) return;
  const int64_t tiles = divide_up(op.depth(), kWarpColumns);
  const int64_t parts = parts_for_one_wave(op.states.sizes[0] * tiles, kGradientBlocks);
  const int64_t rounds = divide_up(op.length(), parts * kGradientPositions);
  const auto span =
      static_cast<int>(clamped<int64_t>(rounds * kGradientPositions, kGradientPositions, kSpan));
  const int64_t spans = divide_up(op.length(), span);
  const Grid grid{all_blocks(op.states.sizes[0] * spans * tiles), kBlockThreads};
  dispatch_floating(op.states.dtype, [&]<class T>() {
    launch(value_gradient_kernel<T>, grid, queue, op, static_cast<unsigned>(tiles),
           static_cast<unsigned>(spans), span);
  });
}

}  // namespace

// One reads the values and the other writes as much, so side by side they hide each other's start and end.
void weighted_sum_gradients(const PairSums<Product>& weights, const ValueGradient& values, Workspace& work) {
  constexpr int64_t kWorthAFork = int64_t{1} << 23;
  const Fork side(work, weights.out.elements() > 0 && values.out.elements() >= kWorthAFork);
  weight_gradient(weights, side.queue());
  value_gradient(values, work.queue());
}

}  // namespace torchext::attention
