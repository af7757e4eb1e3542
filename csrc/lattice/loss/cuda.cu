#include "lattice/loss/loss.h"
#include "parallel/steps.cuh"

namespace torchext {

template void sum_groups(const lattice::SettleItems&, int64_t, Queue);
template void for_each(const lattice::ScaleEdges&, int64_t, Queue);

namespace lattice {
namespace {

constexpr int kFramesPerBlock = 4;
constexpr int kPacketsInFlight = 4;

// A warp reads a frame. A lane gets the same columns whether or not the row can be read in packets, so the
// result does not depend on where the row lies in memory.
template <class T>
__global__ void __launch_bounds__(kFramesPerBlock* kWarpSize)
    normalize_kernel(const __grid_constant__ NormalizeParams p) {
  using Real = Wide<T>;
  constexpr int kSize = Packet<T>::kSize;
  constexpr int64_t kWarpStep = int64_t{kSize} * kWarpSize;
  const int64_t frame = (int64_t{blockIdx.x} * kFramesPerBlock) + (threadIdx.x / kWarpSize);
  if (frame >= p.notes.size) return;
  const int64_t lane = threadIdx.x % kWarpSize;
  const T* row = p.row<T>(static_cast<int32_t>(frame));
  const int64_t width = row == nullptr ? 0 : p.scores.sizes[2];
  const int64_t stride = p.scores.strides[2];
  const bool in_packets = stride == 1 && unaligned_head(row, width) == 0;

  OnlineSoftmax<Real> softmax;
  int64_t first = lane * kSize;
  const int64_t whole_steps = width / (kPacketsInFlight * kWarpStep);
  for (int64_t step = 0; step < whole_steps; ++step, first += kPacketsInFlight * kWarpStep) {
    Packet<T> packets[kPacketsInFlight];
    if (in_packets) {
#pragma unroll
      for (int k = 0; k < kPacketsInFlight; ++k) {
        packets[k] = *reinterpret_cast<const Packet<T>*>(row + first + (k * kWarpStep));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPacketsInFlight * kSize; ++i) {
        packets[i / kSize].values[i % kSize] =
            row[(first + ((i / kSize) * kWarpStep) + (i % kSize)) * stride];
      }
    }
    Real values[kPacketsInFlight * kSize];
#pragma unroll
    for (int i = 0; i < kPacketsInFlight * kSize; ++i)
      values[i] = static_cast<Real>(packets[i / kSize].values[i % kSize]);
    softmax.add(values);
  }
  constexpr int kTailLoads = 8;
  for (first = (whole_steps * kPacketsInFlight * kWarpStep) + lane; first < width;
       first += int64_t{kTailLoads} * kWarpSize) {
    Real values[kTailLoads];
#pragma unroll
    for (int64_t i = 0; i < kTailLoads; ++i) {
      const int64_t pdf = first + (i * kWarpSize);
      values[i] = pdf < width ? static_cast<Real>(row[pdf * stride]) : static_cast<Real>(-kInfinity);
    }
    softmax.add(values);
  }
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) softmax = softmax + exchange(softmax, distance);
  if (lane == 0) p.finish(static_cast<int32_t>(frame), softmax);
}

}  // namespace

void normalize_frames(const NormalizeParams& params, Queue queue) {
  dispatch_floating(params.scores.dtype, [&]<class T>() {
    launch(normalize_kernel<T>, {divide_up(params.notes.size, kFramesPerBlock), kFramesPerBlock * kWarpSize},
           queue, params);
  });
}

}  // namespace lattice
}  // namespace torchext
