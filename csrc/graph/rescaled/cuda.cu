// A launch writes one row of each direction. A block takes some tiles of one slice; in a tile, a thread has
// one task and one quad. Blocks are ordered by slice, so that the rows being read fit the L2 cache.
#include <cuda_pipeline.h>

#include <cub/util_type.cuh>

#include "graph/rescaled/rows.h"
#include "graph/rescaled/steps.h"
#include "parallel/steps.cuh"

namespace torchext::graph::rescaled {
namespace {

constexpr int kRowThreads = kTileTasks * kMostQuads;
constexpr int kSumThreads = 1024;

// More arcs in flight would cost the registers of a resident block, which measured slower.
constexpr int kInFlight = 2;

constexpr int resident_blocks(Mode mode) { return mode == Mode::kPlain ? 4 : 3; }

// For each slice and direction. All slices run at once if their rows fit the L2 cache together.
int32_t blocks_for(const Workspace& work) {
  constexpr int64_t kCachedBytes = int64_t{16} << 20;
  constexpr int64_t kMostPerLine = 256;
  const int64_t lines = 2 * int64_t{work.slices};
  const int64_t resident = int64_t{current_device().multiprocessors} * resident_blocks(work.mode);
  const bool fit = lines * work.states * work.quads * int64_t{sizeof(Quad<Code>)} <= kCachedBytes;
  const int64_t most = fit ? clamped<int64_t>(resident / lines, 1, kMostPerLine) : kMostPerLine;
  const int64_t tiles = work.tasks / kTileTasks;
  return static_cast<int32_t>(divide_up(tiles, divide_up(tiles, most)));
}

// On Hopper a launch may start while the one before it runs, and waits here for that one's results.
__device__ void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Sums by thread, laid out so that neighbours share no bank.
template <bool kCosts>
struct SharedSums {
  double parts[kCosts ? 2 : 1][kQuad][kRowThreads];

  __device__ Weight get(int thread, int k) const {
    return {parts[0][k][thread], kCosts ? parts[kCosts][k][thread] : 0};
  }
  __device__ void set(int thread, int k, const Weight& sum) {
    parts[0][k][thread] = sum.score;
    if constexpr (kCosts) parts[1][k][thread] = sum.cost;
  }
};

// Each thread's summary of the states that it has written. Registers are better spent on loads.
template <bool kCosts>
struct Summaries {
  SharedSums<kCosts> sums;
  Code peaks[kQuad][kRowThreads];

  __device__ static int thread() { return static_cast<int>((threadIdx.y * blockDim.x) + threadIdx.x); }
  __device__ void raise(int k, Code code) { peaks[k][thread()] = larger(peaks[k][thread()], code); }
  __device__ void add(int k, const Weight& weight) { sums.set(thread(), k, sums.get(thread(), k) + weight); }
};

// Each task's next arcs. Read from global memory, they would double the loads that wait for one another.
template <bool kLeaky>
struct StagedArcs {
  static constexpr int kArcs = 16;
  static_assert(kArcs % kInFlight == 0);
  // The extra entry keeps the tasks of a warp in different banks.
  cub::Uninitialized<Arc[kTileTasks][kArcs + 1]> arcs;
  double leaks[kTileTasks][kLeaky ? kArcs + 1 : 1];

  // The threads of this task.
  __device__ static unsigned lanes() {
    return ((1U << blockDim.x) - 1) << ((threadIdx.y * blockDim.x) % kWarpSize);
  }

  __device__ void fetch(const Workspace& work, const Range& own) {
    const int64_t first = (int64_t{blockIdx.y} * work.arcs) + own.begin;
    const int count = smaller(own.size(), int{kArcs});
    Arc* staged = arcs.Alias()[threadIdx.y];
    __syncwarp(lanes());
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x); i < ((count + kInFlight - 1) & -kInFlight);
         i += work.quads) {
      if (i < count) {
        __pipeline_memcpy_async(staged + i, work.arc_list + first + i, sizeof(Arc));
        if constexpr (kLeaky)
          __pipeline_memcpy_async(&leaks[threadIdx.y][i], work.arc_leaks + first + i, sizeof(double));
      } else {
        staged[i] = {};
        if constexpr (kLeaky) leaks[threadIdx.y][i] = 0;
      }
    }
    __pipeline_commit();
  }

  // The first arcs must have been fetched.
  template <class Row>
  __device__ void add(const Workspace& work, const Row& row, Range own, Sums& sums) {
    for (;;) {
      __pipeline_wait_prior(0);
      __syncwarp(lanes());
      row.template add<kInFlight>(arcs.Alias()[threadIdx.y], leaks[threadIdx.y],
                                  smaller(own.size(), int{kArcs}), sums);
      own.begin += kArcs;
      if (own.size() <= 0) return;
      fetch(work, own);
    }
  }
};

template <Mode kMode>
__global__ void __launch_bounds__(kRowThreads, resident_blocks(kMode))
    row_kernel(const __grid_constant__ Workspace work, int32_t step, Weight* partial_sums) {
  __shared__ StagedArcs<kMode == Mode::kLeaky> staged;
  __shared__ SharedSums<kMode == Mode::kCosts> parts;
  __shared__ Summaries<kMode == Mode::kCosts> summaries;
  const int thread = summaries.thread();
  const auto direction = static_cast<int>(blockIdx.y);
  const int32_t first_quad = static_cast<int32_t>(blockIdx.z) * work.quads;
  const Task* tasks = work.task_list + (int64_t{direction} * work.tasks);
  const bool with_sums = work.has_sums(step);

  auto tile = static_cast<int32_t>(blockIdx.x * kTileTasks);
  Task task = tasks[tile + threadIdx.y];
  RowStep<kMode> row(work, direction, step, first_quad + static_cast<int>(threadIdx.x));
  if (!row.is_idle()) staged.fetch(work, task.arcs);
  for (int k = 0; k < kQuad; ++k) {
    summaries.peaks[k][thread] = 0;
    if (with_sums) summaries.sums.set(thread, k, {});
  }
  wait_for_previous_launch();
  if (row.is_idle()) return;
  row.begin();

  while (tile < work.tasks) {
    // The states with the most tasks come first.
    const bool combines = tasks[tile].count > 1;
    const Task own = task;
    tile += static_cast<int32_t>(gridDim.x * kTileTasks);
    task = tile < work.tasks ? tasks[tile + threadIdx.y] : Task{};
    Sums sums{};
    staged.add(work, row, own.arcs, sums);
    if (tile < work.tasks) staged.fetch(work, task.arcs);
    if (combines) {
      for (int k = 0; k < kQuad; ++k) parts.set(thread, k, sums.of[k]);
      __syncthreads();
#pragma unroll 1
      for (int i = 1; i < own.count; ++i) {
        for (int k = 0; k < kQuad; ++k) sums.of[k] = sums.of[k] + parts.get(thread + (i * work.quads), k);
      }
      __syncthreads();
    }
    if (own.state >= 0) row.write(own.state, sums, with_sums, summaries);
  }

  __syncthreads();
  if (thread >= work.quads * kQuad) return;
  const int k = thread % kQuad;
  Code peak = 0;
  Weight sum;
#pragma unroll 8
  for (int i = 0; i < kTileTasks; ++i) {
    const int other = (((i + k) % kTileTasks) * work.quads) + (thread / kQuad);
    peak = larger(peak, summaries.peaks[k][other]);
    if (with_sums) sum = sum + summaries.sums.get(other, k);
  }
  const int32_t item = (first_quad * kQuad) + thread;
  atomicMax(&work.peaks[work.at(direction, work.frame_of(direction, step), item)], peak);
  if (with_sums) partial_sums[(((int64_t{direction} * gridDim.x) + blockIdx.x) * work.items()) + item] = sum;
}

// Adds the blocks' sums in a fixed order. A block takes one slice and direction.
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(const __grid_constant__ Workspace work, int32_t step, int32_t blocks,
               const Weight* partial_sums) {
  __shared__ cub::Uninitialized<Weight[kSumThreads]> storage;
  Weight* shared = storage.Alias();
  const int thread = static_cast<int>(threadIdx.x);
  const int direction = static_cast<int>(blockIdx.x % 2);
  const auto slice = static_cast<int32_t>(blockIdx.x / 2);
  const int width = work.quads * kQuad;
  const int32_t item = (slice * width) + (thread % width);
  const int32_t t = work.frame_of(direction, step);
  const bool idle = t > work.longest[slice];
  wait_for_previous_launch();
  if (idle) return;

  Weight sum;
#pragma unroll 8
  for (int32_t block = thread / width; block < blocks; block += kTileTasks)
    sum = sum + partial_sums[(((int64_t{direction} * blocks) + block) * work.items()) + item];
  shared[thread] = sum;
  __syncthreads();
  if (thread >= width) return;
  for (int i = 1; i < kTileTasks; ++i) sum = sum + shared[thread + (i * width)];
  work.sums[work.at(direction, t, item)] = sum;
}

// A library that was built for an older GPU lacks the wait, even when it runs on Hopper.
bool launches_may_overlap() {
  if (!use_hopper_paths()) return false;
  cudaFuncAttributes built{};
  check_cuda(cudaFuncGetAttributes(&built, sum_kernel));
  return built.ptxVersion >= 90;
}

template <class... Parameters, class... Arguments>
void launch_next(void (*kernel)(Parameters...), dim3 blocks, dim3 threads, bool overlaps, Queue queue,
                 const Arguments&... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, 0, stream_of(queue), &overlap, overlaps ? 1U : 0U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace

int32_t quads_for(int64_t items) {
  const int64_t quads = smaller<int64_t>(divide_up(items, kQuad), kMostQuads);
  return static_cast<int32_t>(std::bit_ceil(static_cast<uint64_t>(quads)));
}

int64_t partial_sum_count(const Workspace& work) { return 2 * int64_t{blocks_for(work)} * work.items(); }

void sweep_rows(const Workspace& work, Weight* partial_sums, Queue queue) {
  const int32_t blocks = blocks_for(work);
  const bool overlaps = launches_may_overlap();
  dispatch_mode(work.mode, [&]<Mode kMode>() {
    for (int32_t step = 0; step <= work.frames; ++step) {
      // Before their wait, kernels read what was prepared, so the first must not start early.
      launch_next(row_kernel<kMode>, dim3(blocks, 2, work.slices), dim3(work.quads, kTileTasks),
                  overlaps && step > 0, queue, work, step, partial_sums);
      if (work.has_sums(step)) {
        launch_next(sum_kernel, dim3(2 * work.slices), dim3(kTileTasks * work.quads * kQuad), overlaps, queue,
                    work, step, blocks, partial_sums);
      }
    }
  });
}

}  // namespace torchext::graph::rescaled
