// Takes a block's columns through some frames. A thread holds one column in its registers.
//
// The time is that of a frame's latency, so nothing that a frame waits for comes from global memory: scores
// are fetched a chunk of frames ahead, and labels' values pass through shared memory with one barrier.
#pragma once

#include "core/cuda.cuh"
#include "graph/ctc/problem.h"

namespace torchext::graph::ctc {

// Frames first, first + step and so on, of one item.
struct Stretch {
  int32_t item = 0;
  int32_t first = 0;
  int32_t step = 1;
  int32_t count = 0;
};

inline int threads_for(int64_t labels, int most) {
  return static_cast<int>(smaller<int64_t>(divide_up(labels + 1, kWarpSize) * kWarpSize, most));
}

template <class Value, int kThreads>
struct Neighbours {
  Uninitialized<Value[2][kThreads + 1]> values;

  // For each frame i of the stretch, calls take(i, the value on the left, the blank's score, the label's),
  // which updates `own`. On the left of the first thread is `none`. shift(t) is taken from the scores.
  template <class T, class Shift, class Take>
  __device__ void cross(const Problem& problem, const Stretch& stretch, int32_t label, const Value& own,
                        const Value& none, const Shift& shift, const Take& take) {
    using Real = Wide<T>;
    constexpr int kChunk = sizeof(T) == sizeof(double) || kThreads > 512 ? 4 : 8;  // as the registers allow
    if (stretch.count <= 0) return;
    auto& shared = values.get();
    if (threadIdx.x == 0) shared[0][0] = shared[1][0] = none;
    const T* blanks = problem.scores.at<const T>(stretch.item, 0, problem.blank);
    const T* labels = problem.scores.at<const T>(stretch.item, 0, label);

    // Only starts the loads: a conversion here would wait for them.
    T next_blank[kChunk];
    T next_label[kChunk];
    Real next_shift[kChunk];
    const auto fetch = [&](int32_t base) {
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        const int32_t t = stretch.first + (stretch.step * smaller(base + k, stretch.count - 1));
        next_blank[k] = blanks[t * problem.scores.strides[1]];
        next_label[k] = labels[t * problem.scores.strides[1]];
        next_shift[k] = shift(t);
      }
    };
    fetch(0);
    for (int32_t base = 0; base < stretch.count; base += kChunk) {
      Real of_blank[kChunk];
      Real of_label[kChunk];
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        of_blank[k] = static_cast<Real>(next_blank[k]) - next_shift[k];
        of_label[k] = static_cast<Real>(next_label[k]) - next_shift[k];
      }
      fetch(base + kChunk);
#pragma unroll
      for (int k = 0; k < kChunk; ++k) {
        if (base + k >= stretch.count) break;
        shared[k % 2][threadIdx.x + 1] = own;
        __syncthreads();
        take(base + k, shared[k % 2][threadIdx.x], of_blank[k], of_label[k]);
      }
    }
    __syncthreads();
  }
};

}  // namespace torchext::graph::ctc
