#include "core/cuda.cuh"
#include "parallel/partial_sums.h"

namespace torchext {
namespace {

constexpr int kThreads = 256;
constexpr int kMostSharers = 32;  // leaves 8 neighbouring sums a block: one 32-byte sector of each part

// `sharers` threads take turns at the parts of one sum.
template <class Real>
__global__ void __launch_bounds__(kThreads)
    add_partials_kernel(const Real* partials, int64_t parts, int64_t count, Reals out, int sharers) {
  __shared__ double shares[kThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int columns = kThreads / sharers;
  const int64_t i = (int64_t{blockIdx.x} * columns) + (thread % columns);
  double sum = 0;
  if (i < count) {
#pragma unroll 4
    for (int64_t part = thread / columns; part < parts; part += sharers) sum += partials[(part * count) + i];
  }
  shares[thread] = sum;
  __syncthreads();
  if (thread >= columns || i >= count) return;
  for (int other = thread + columns; other < kThreads; other += columns) sum += shares[other];
  out.set(i, sum);
}

}  // namespace

template <class Real>
void add_partial_sums(const Real* partials, int64_t parts, int64_t count, const Reals& out, Queue queue) {
  int sharers = 1;
  while (sharers < kMostSharers && int64_t{4} * sharers < parts) sharers *= 2;
  launch(add_partials_kernel<Real>, {divide_up(count, kThreads / sharers), kThreads}, queue, partials, parts,
         count, flattened(out), sharers);
}

template void add_partial_sums(const float*, int64_t, int64_t, const Reals&, Queue);
template void add_partial_sums(const double*, int64_t, int64_t, const Reals&, Queue);

}  // namespace torchext
