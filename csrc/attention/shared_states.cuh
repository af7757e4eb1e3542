// GPU helpers for the operators on encoder states.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "attention/shared_states.h"
#include "parallel/lanes.cuh"

namespace torchext::attention {

constexpr int kWarps = 8;
constexpr int kBlockThreads = kWarps * kWarpSize;
constexpr int kResidentWarps = 16;  // on a multiprocessor, at 128 registers a thread
constexpr int kMembers = 8;         // hypotheses served by one read of the states
constexpr int kOwn = 4;             // neighbouring columns of a thread
constexpr int kWarpColumns = kOwn * kWarpSize;

// Takes a block's number apart, the fastest-changing coordinate first.
class BlockPlace {
 public:
  TORCHEXT_DEVICE int64_t next(unsigned count) {
    const unsigned place = rest_ % count;
    rest_ /= count;
    return place;
  }
  TORCHEXT_DEVICE int64_t last() const { return rest_; }

 private:
  unsigned rest_ = blockIdx.x;
};

// How many blocks take turns at a group, kMembers hypotheses at a time: enough for a group of average size.
inline int64_t shares_of(const Groups& groups) {
  return larger<int64_t>(
      divide_up(groups.hypotheses, larger<int64_t>(groups.positions.sentences, 1) * kMembers), 1);
}

// Up to kMembers hypotheses of one group. Lane h holds the number of the h-th, so the whole warp must ask.
class Members {
 public:
  TORCHEXT_DEVICE Members(const Groups& groups, int64_t first_rank, int64_t end_rank)
      : count_(static_cast<int>(smaller<int64_t>(end_rank - first_rank, kMembers))) {
    const auto lane = lane_index();
    if (lane < count_) own_ = static_cast<int>(groups.member(first_rank + lane));
  }

  TORCHEXT_DEVICE int count() const { return count_; }
  TORCHEXT_DEVICE int64_t operator[](int h) const { return __shfl_sync(kAllLanes, own_, h); }

 private:
  int count_;
  int own_ = 0;
};

// Into how many parts each of `tasks` can be cut before they overflow one wave of `resident` a
// multiprocessor. These kernels start with a chain of dependent loads, which one wave of long-lived blocks
// pays only once.
inline int64_t parts_for_one_wave(int64_t tasks, int resident) {
  return larger<int64_t>(int64_t{current_device().multiprocessors} * resident / larger<int64_t>(tasks, 1), 1);
}

// A warp starts to copy `size` columns of one row of a small operand to shared memory, and adds zeros up to
// `padded`. Lane i takes columns i, i + 32 and so on.
template <class Real>
TORCHEXT_DEVICE void stage_row(const Reals& view, int64_t offset, int64_t stride, int size, int padded,
                               Real* to) {
  const auto lane = lane_index();
  with_elements<Real>(view, [&]<class Stored>(const Stored* data) {
    const Stored* from = data + offset + (lane * stride);
    if constexpr (std::is_same_v<Stored, Real>) {
#pragma unroll 2
      for (int i = lane; i < size; i += kWarpSize, from += kWarpSize * stride) {
        __pipeline_memcpy_async(to + i, from, sizeof(Real));
      }
    } else {
      constexpr int kAtOnce = 8;
#pragma unroll 1
      for (int first = lane; first < size;
           first += kAtOnce * kWarpSize, from += stride * kAtOnce * kWarpSize) {
        const int count = (size - first + kWarpSize - 1) / kWarpSize;
        Lanes<Stored, kAtOnce> values;
        values.gather(from, kWarpSize * stride, low_bits(smaller(count, kAtOnce)));
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          if (k < count) to[first + (k * kWarpSize)] = values[k];
        }
      }
    }
  });
#pragma unroll 1
  for (int i = size + lane; i < padded; i += kWarpSize) to[i] = 0;
}

// Waits for this thread's copies.
TORCHEXT_DEVICE void finish_staging() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// A thread's kOwn columns of kRows positions of one sentence.
template <class T, int kRows>
struct StateRows {
  using Row = Lanes<T, kOwn>;
  Row rows[kRows];

  // Row r starts at at[r * step] and is read if bit r of `wanted` is set; the others are 0. `left` counts
  // the columns from `at` to the end of the row.
  TORCHEXT_DEVICE StateRows(const T* at, int64_t step, int64_t stride, int64_t left, uint32_t wanted) {
    if (left >= kOwn && step % kOwn == 0 && Row::fits(at, stride)) [[likely]] {
#pragma unroll
      for (int r = 0; r < kRows; ++r, at += step) {
        if (has_bit(wanted, r)) rows[r].load(at);
      }
    } else if (left > 0) {
      const uint32_t columns = low_bits(static_cast<int>(smaller<int64_t>(left, kOwn)));
#pragma unroll
      for (int r = 0; r < kRows; ++r, at += step)
        rows[r].gather(at, stride, has_bit(wanted, r) ? columns : 0);
    }
  }
};

// Bit r says whether position first + r, r < count, is valid. The whole warp must call it.
TORCHEXT_DEVICE uint32_t valid_bits(const Extent& extent, int64_t first, int count) {
  const auto lane = lane_index();
  return __ballot_sync(kAllLanes, lane < count && extent.holds(first + lane));
}

}  // namespace torchext::attention
