// The GPU schedule of PairSums. A warp owns 4 positions of one sentence and walks along their columns,
// with a sum in registers for each position and each of up to 8 hypotheses, whose vectors the block holds
// in shared memory.
#pragma once

#include "attention/shared_states.cuh"

namespace torchext::attention {

constexpr int kPairRows = kWarpSize / kMembers;
constexpr int kPairPositions = kWarps * kPairRows;

// Gives lane i the warp's sum of values[i]. Each step halves the values that a lane still carries.
template <int kHalf = kWarpSize / 2, class Real>
TORCHEXT_DEVICE Real sum_to_lanes(Real (&values)[kWarpSize]) {
  const bool upper = (threadIdx.x & kHalf) != 0;
#pragma unroll
  for (int i = 0; i < kHalf; ++i) {
    const Real low = values[i];
    const Real high = values[i + kHalf];
    values[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kHalf);
  }
  if constexpr (kHalf > 1) return sum_to_lanes<kHalf / 2>(values);
  return values[0];
}

// A range of columns of the members' vectors and of the scales, padded with zeros to whole warps.
template <class Real, class Term>
struct alignas(16) StagedVectors {
  static constexpr int kColumns = 4096 / sizeof(Real);
  static constexpr bool kFactors = Term::kFactors && std::is_same_v<Real, float>;
  static constexpr int kRows = kMembers + (Term::kScaled ? 1 : 0);

  Real rows[kRows][kColumns];

  // The whole block calls it. Returns whether the rows hold the vectors' factors instead.
  TORCHEXT_DEVICE bool stage(const PairSums<Term>& op, const Members& members, int64_t first, int size,
                             int padded) {
    const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
    const int64_t member = members[warp];
    __syncthreads();
#pragma unroll 1
    for (int row = warp; row < kRows; row += kWarps) {
      const bool scales = row == kMembers;
      if (row >= members.count() && !scales) continue;
      const Reals& view = scales ? op.scales : op.vectors;
      const int64_t stride = view.strides[scales ? 0 : 1];
      stage_row(view, (scales ? 0 : view.offset(member)) + (first * stride), stride, size, padded, rows[row]);
    }
    finish_staging();
    __syncthreads();
    if constexpr (kFactors) return take_factors(members.count(), padded);
    return false;
  }

  // Adds the terms of a thread's columns to sums[member * kPairRows + position].
  template <class T>
  TORCHEXT_DEVICE void add_terms(const StateRows<T, kPairRows>& states, int column, int members,
                                 bool factored, Real (&sums)[kWarpSize]) const {
    using Own = Lanes<Real, kOwn>;
    const Own scales = Term::kScaled ? *reinterpret_cast<const Own*>(&rows[kRows - 1][column]) : Own{};
    const auto add = [&](const auto& prepare, const auto& term) {
      Real prepared[kPairRows * kOwn];
#pragma unroll
      for (int i = 0; i < kPairRows * kOwn; ++i)
        prepared[i] = prepare(states.rows[i % kPairRows][i / kPairRows]);
#pragma unroll
      for (int h = 0; h < kMembers; ++h) {
        if (h >= members) break;
        const Own vector = *reinterpret_cast<const Own*>(&rows[h][column]);
#pragma unroll
        for (int i = 0; i < kPairRows * kOwn; ++i) {
          sums[(h * kPairRows) + (i % kPairRows)] +=
              term(vector[i / kPairRows], prepared[i], scales[i / kPairRows]);
        }
      }
    };
    if constexpr (kFactors) {
      if (factored) {
        add([](Real state) { return Term::factor(state); }, [](auto... x) { return Term::of_factors(x...); });
        return;
      }
    }
    add([](Real state) { return state; }, [](auto... x) { return Term::of(x...); });
  }

 private:
  TORCHEXT_DEVICE bool take_factors(int members, int padded) {
    bool forbidden = false;
    bool warranted = false;
    const auto for_each_own = [&](const auto& visit) {
#pragma unroll 1
      for (int i = static_cast<int>(threadIdx.x); i < padded; i += kBlockThreads) {
        for (int h = 0; h < members; ++h) visit(rows[h][i]);
      }
    };
    for_each_own([&](Real x) {
      forbidden |= Term::forbids_factors(x);
      warranted |= Term::warrants_factors(x);
    });
    if (__syncthreads_or(forbidden ? 1 : 0) != 0 || __syncthreads_or(warranted ? 1 : 0) == 0) return false;
    for_each_own([](Real& x) { x = Term::factor(x); });
    __syncthreads();
    return true;
  }
};

struct PairPlan {
  unsigned splits;  // blocks that take turns at a sentence's positions
  unsigned shares;
};

template <class T, class Term>
__global__ void __launch_bounds__(kBlockThreads, sizeof(T) == 8 ? 1 : kResidentWarps / kWarps)
    pair_sums_kernel(const __grid_constant__ PairSums<Term> op, PairPlan plan) {
  using Real = Wide<T>;
  using Rows = StateRows<T, kPairRows>;
  constexpr int kChunk = StagedVectors<Real, Term>::kColumns;
  __shared__ StagedVectors<Real, Term> staged;
  const auto lane = lane_index();
  const int own_row = lane % kPairRows;
  BlockPlace place;
  // Neighbouring runs of positions go to different blocks, which evens out the last round.
  const int64_t first_start = place.next(plan.splits) * kPairRows;
  const int64_t own_offset = int64_t{threadIdx.x / kWarpSize} * plan.splits * kPairRows;
  const int64_t share = place.next(plan.shares);
  const int64_t group = place.last();
  const int64_t begin = op.groups.start(group);
  const int64_t end = op.groups.start(group + 1);
  const Extent extent = op.extent(group);
  const int64_t step = op.states.strides[1];
  const int64_t stride = op.states.strides[2];
  // Between them the lanes prefetch what the warp will load two steps later.
  const int ahead = (2 * kWarpColumns) + (lane / kPairRows * kPairRows * kOwn) - (lane * kOwn);

  for (int64_t rank = begin + (share * kMembers); rank < end; rank += int64_t{plan.shares} * kMembers) {
    const Members members(op.groups, rank, end);
    bool factored = false;
    for (int64_t start = first_start; start < op.length(); start += int64_t{plan.splits} * kPairPositions) {
      const int64_t position = start + own_offset;
      const uint32_t valid = valid_bits(extent, position, kPairRows);
      const T* at = op.states.template at<T>(group, position, lane * kOwn);
      int64_t left = op.depth() - (lane * kOwn);
      Rows next(at, step, stride, left, valid);
      double total = 0;
      for (int64_t chunk = 0; chunk < op.depth(); chunk += kChunk) {
        const auto size = static_cast<int>(smaller<int64_t>(op.depth() - chunk, kChunk));
        const auto padded = static_cast<int>(divide_up(size, kWarpColumns) * kWarpColumns);
        if (start == first_start || op.depth() > kChunk)
          factored = staged.stage(op, members, chunk, size, padded);
        if (valid == 0) continue;
        Real sums[kWarpSize] = {};
#pragma unroll 1
        for (int column = lane * kOwn; column < padded; column += kWarpColumns) {
          const Rows states = next;
          at += kWarpColumns * stride;
          left -= kWarpColumns;
          next = Rows(at, step, stride, left, valid);
          if (stride == 1 && ahead < left && has_bit(valid, own_row)) prefetch(at + (own_row * step) + ahead);
          staged.add_terms(states, column, members.count(), factored, sums);
        }
        total += sum_to_lanes(sums);
      }

      const int64_t cell = (members[lane / kPairRows] * op.length()) + position + own_row;
      if (lane / kPairRows < members.count() && position + own_row < op.length()) {
        const Real result = has_bit(valid, own_row) ? static_cast<Real>(total) : extent.filler<Real>();
        with_elements<Real>(op.out, [&](auto* out) { out[cell] = result; });
      }
    }
  }
}

template <class Term>
void pair_sums(const PairSums<Term>& op, Queue queue) {
  const int64_t shares = shares_of(op.groups);
  const int64_t tasks = op.groups.count() * shares;
  const int64_t splits =
      smaller(parts_for_one_wave(tasks, kResidentWarps / kWarps), divide_up(op.length(), kPairRows));
  const Grid grid{all_blocks(tasks * splits), kBlockThreads};
  const PairPlan plan{static_cast<unsigned>(splits), static_cast<unsigned>(shares)};
  dispatch_floating(op.states.dtype,
                    [&]<class T>() { launch(pair_sums_kernel<T, Term>, grid, queue, op, plan); });
}

}  // namespace torchext::attention
