// A block's k best of a stream of candidates.
#pragma once

#include "attention/beam_step/beam_step.h"
#include "parallel/lanes.cuh"

namespace torchext::attention {

constexpr int kSelectThreads = 512;

// Candidates that come before a bar collect in shared memory. When room runs short they are sorted, the
// first k stay, and the last of those becomes the bar. The order is total, so the result does not depend on
// the order of arrival. Every thread of the block must make the same calls.
class Selection {
 public:
  struct Storage {
    Candidate entries[kMostSelected + kSelectThreads];
    int used;
  };

  // Comes after every real candidate.
  TORCHEXT_DEVICE static Candidate last() { return {-kInfinity, std::numeric_limits<int64_t>::max()}; }

  TORCHEXT_DEVICE Selection(Storage& storage, int k, const Candidate& bar)
      : storage_(&storage), k_(k), bar_(bar) {
    if (threadIdx.x == 0) storage.used = 0;
    __syncthreads();
  }

  TORCHEXT_DEVICE const Candidate& bar() const { return bar_; }

  TORCHEXT_DEVICE void offer(const Candidate& candidate) {
    const bool passes = candidate.precedes(bar_);
    if (passes) storage_->entries[atomicAdd(&storage_->used, 1)] = candidate;
    size_ += __syncthreads_count(static_cast<int>(passes));
    if (size_ > kMostSelected) sort();
  }

  // Leaves the best in order at the start of the entries, and returns their number.
  TORCHEXT_DEVICE int sort() {
    sort_entries(storage_, size_, k_);
    size_ = smaller(size_, k_);
    if (size_ == k_) bar_ = storage_->entries[k_ - 1];
    return size_;
  }

 private:
  // A bitonic network of the smallest size that will do: most sorts are of a handful of entries.
  __device__ __noinline__ static void sort_entries(Storage* storage, int size, int k) {
    const auto thread = static_cast<int>(threadIdx.x);
    Candidate* entries = storage->entries;
    int padded = 1;
    while (padded < size) padded *= 2;
    if (size + thread < padded) entries[size + thread] = last();
    if (thread == 0) storage->used = smaller(size, k);
    __syncthreads();
    for (int run = 2; run <= padded; run *= 2) {
      for (int distance = run / 2; distance > 0; distance /= 2) {
        const int low = (2 * thread) - (thread & (distance - 1));
        if (low < padded) {
          const Candidate a = entries[low];
          const Candidate b = entries[low + distance];
          if (b.precedes(a) == ((low & run) == 0)) {
            entries[low] = b;
            entries[low + distance] = a;
          }
        }
        __syncthreads();
      }
    }
  }

  Storage* storage_;
  int k_;
  int size_ = 0;
  Candidate bar_;
};

}  // namespace torchext::attention
