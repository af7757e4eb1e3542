// What the kernels of tiling.h share. A launch writes one row of each direction, on a grid of (tiles,
// directions, slices). A block is (lanes, kTileTasks).
#pragma once

#include <cuda_pipeline.h>

#include "core/cuda.cuh"
#include "graph/tiled/tiling.h"

namespace torchext::graph {

constexpr int kRowThreads = kTileTasks * kMostLanes;

TORCHEXT_DEVICE int tile_thread() { return static_cast<int>((threadIdx.y * blockDim.x) + threadIdx.x); }

// On Hopper a launch may start while the one before it runs, and waits here for that one's results.
TORCHEXT_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A library that was built for an older GPU lacks the wait, even when it runs on Hopper.
template <class Kernel>
bool launches_may_overlap(Kernel kernel) {
  if (!use_hopper_paths()) return false;
  cudaFuncAttributes built{};
  check_cuda(cudaFuncGetAttributes(&built, kernel));
  return built.ptxVersion >= 90;
}

// Before their wait, kernels read what was prepared, so a sweep's first launch must not overlap.
template <class... Parameters, class... Arguments>
void launch_next(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, bool overlaps, Queue queue,
                 const Arguments&... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, 0, stream_of(queue), &overlap, overlaps ? 1U : 0U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Each task's next arcs. Read from global memory, they would double the loads that wait for one another.
// Arcs of the weight Work::kNoArc pad them to a multiple of kInFlight.
template <int kInFlight, bool kLeaky = false>
struct StagedArcs {
  static constexpr int kArcs = 16;
  static_assert(kArcs % kInFlight == 0);
  // The extra entry keeps the tasks of a warp in different banks.
  Uninitialized<Arc[kTileTasks][kArcs + 1]> arcs;
  double leaks[kTileTasks][kLeaky ? kArcs + 1 : 1];

  // The threads of this task.
  __device__ static unsigned lanes() {
    return ((1U << blockDim.x) - 1) << ((threadIdx.y * blockDim.x) % kWarpSize);
  }

  template <class Work>
  __device__ void fetch(const Work& work, const Range& own) {
    const int64_t first = (int64_t{blockIdx.y} * work.arcs) + own.begin;
    const int count = smaller(own.size(), int{kArcs});
    Arc* staged = arcs.get()[threadIdx.y];
    __syncwarp(lanes());
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x); i < ((count + kInFlight - 1) & -kInFlight);
         i += work.lanes) {
      if (i < count) {
        __pipeline_memcpy_async(staged + i, work.arc_list + first + i, sizeof(Arc));
        if constexpr (kLeaky)
          __pipeline_memcpy_async(&leaks[threadIdx.y][i], work.arc_leaks + first + i, sizeof(double));
      } else {
        staged[i] = {0, 0, Work::kNoArc};
        if constexpr (kLeaky) leaks[threadIdx.y][i] = 0;
      }
    }
    __pipeline_commit();
  }

  // Calls take(arcs, leaks, their range) for each stretch of a task. The first must have been fetched.
  template <class Work, class Take>
  __device__ void for_each(const Work& work, Range own, const Take& take) {
    for (;;) {
      __pipeline_wait_prior(0);
      __syncwarp(lanes());
      take(arcs.get()[threadIdx.y], leaks[threadIdx.y],
           Range{own.begin, smaller(own.end, own.begin + kArcs)});
      own.begin += kArcs;
      if (own.size() <= 0) return;
      fetch(work, own);
    }
  }
};

}  // namespace torchext::graph
