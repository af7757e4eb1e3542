// The algorithms on the GPU. CUB's take long to compile, so no other file instantiates them.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "parallel/pass.h"

namespace torchext {
namespace {

constexpr int kRankThreads = 256;
// Up to this many comparisons, one launch that makes them all is faster than the launches of a sort.
constexpr int64_t kMostComparisons = int64_t{1} << 24;

// Calls one of CUB's algorithms, run(memory, bytes), with the memory that it asks for.
template <class Run>
void with_memory(Workspace& work, const Run& run) {
  size_t bytes = 0;
  check_cuda(run(nullptr, bytes));
  Workspace passing = work.nested();
  check_cuda(run(passing.allocate<char>(larger<int64_t>(static_cast<int64_t>(bytes), 1)), bytes));
}

template <class T, class Combine>
void scan_with(Workspace& work, T* values, int32_t count, Combine combine) {
  if (count == 0) return;
  with_memory(work, [&](void* memory, size_t& bytes) {
    return cub::DeviceScan::InclusiveScan(memory, bytes, values, values, combine, count,
                                          stream_of(work.queue()));
  });
}

template <class Key>
void sort_into(Workspace& work, Array<const Key> keys, int bits, Array<const int32_t> values,
               const Sorted<Key>& to) {
  const Queue queue = work.queue();
  Workspace passing = work.nested();
  if (values.size == 0) {
    const Array<int32_t> positions = passing.scratch<int32_t>(keys.size);
    for_each(TORCHEXT_LAMBDA(int64_t i) { positions.data[i] = static_cast<int32_t>(i); }, keys.size, queue);
    values = positions;
  }
  if (bits <= 0 || keys.size == 0) {
    backend::copy_bytes(to.keys.data, keys.data, keys.size * sizeof(Key), queue);
    backend::copy_bytes(to.values.data, values.data, keys.size * sizeof(int32_t), queue);
    return;
  }
  with_memory(work, [&](void* memory, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, keys.data, to.keys.data, values.data,
                                           to.values.data, keys.size, 0,
                                           smaller(bits, std::numeric_limits<Key>::digits), stream_of(queue));
  });
}

template <class Key>
Sorted<Key> sort_pairs(Workspace& work, Array<const Key> keys, int bits, Array<const int32_t> values) {
  const Sorted<Key> result{work.scratch<Key>(keys.size), work.scratch<int32_t>(keys.size)};
  sort_into(work, keys, bits, values, result);
  return result;
}

// Keys that name no group form one more.
TORCHEXT_DEVICE int64_t group_of(int64_t key, int32_t groups) { return in_range(key, groups) ? key : groups; }

// A warp counts the keys that come before one key, or before the end of one group.
template <class Key>
__global__ void __launch_bounds__(kRankThreads)
    rank_kernel(const Key* keys, int64_t stride, Array<int32_t> ends, Array<int32_t> members) {
  const int64_t task = ((int64_t{blockIdx.x} * kRankThreads) + threadIdx.x) / kWarpSize;
  if (task >= members.size + ends.size) return;
  const bool ranks = task < members.size;
  const int64_t own_key = ranks ? keys[task * stride] : task - members.size;
  const int64_t equals_before = ranks ? task : members.size;
  int32_t before = 0;
  // The time is that of the trips to memory, so a usual batch takes only one.
  constexpr int kLoads = 32;
#pragma unroll 1
  for (int32_t first = lane_index(); first < members.size; first += kLoads * kWarpSize) {
    Key others[kLoads];
#pragma unroll
    for (int k = 0; k < kLoads; ++k)
      others[k] = keys[smaller(first + (k * kWarpSize), members.size - 1) * stride];
    const int64_t own = group_of(own_key, ends.size);
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int32_t i = first + (k * kWarpSize);
      const bool precedes = group_of(others[k], ends.size) < own + static_cast<int64_t>(i < equals_before);
      before += static_cast<int32_t>(precedes && i < members.size);
    }
  }
  before = across_lanes(before, Add{});
  if (lane_index() != 0) return;
  if (ranks) {
    members.data[before] = static_cast<int32_t>(task);
  } else {
    ends.data[own_key] = before;
  }
}

}  // namespace

void scan(Workspace& work, Array<int32_t> values) {
  scan_with(work, values.data, values.size, SaturatingAdd{});
}

void scan(Workspace& work, Array<int64_t> values) {
  scan_with(work, reinterpret_cast<uint64_t*>(values.data), values.size, Add{});
}

Sorted<uint32_t> stable_sort(Workspace& work, Array<const uint32_t> keys, int bits,
                             Array<const int32_t> values) {
  return sort_pairs(work, keys, bits, values);
}

Sorted<uint64_t> stable_sort(Workspace& work, Array<const uint64_t> keys, int bits,
                             Array<const int32_t> values) {
  return sort_pairs(work, keys, bits, values);
}

void group_by(Workspace& work, const Indices& keys, Array<int32_t> ends, Array<int32_t> members) {
  const Queue queue = work.queue();
  const int64_t tasks = int64_t{members.size} + ends.size;
  if (tasks * larger<int64_t>(members.size, kRankThreads) <= kMostComparisons) {
    const Grid grid{divide_up(tasks, kRankThreads / kWarpSize), kRankThreads};
    if (keys.dtype == DType::kInt64) {
      launch(rank_kernel<int64_t>, grid, queue, keys.at<int64_t>(0), keys.strides[0], ends, members);
    } else {
      launch(rank_kernel<int32_t>, grid, queue, keys.at<int32_t>(0), keys.strides[0], ends, members);
    }
    return;
  }
  Workspace passing = work.nested();
  const Array<uint32_t> groups = passing.scratch<uint32_t>(members.size);
  const Array<uint32_t> sorted = passing.scratch<uint32_t>(members.size);
  const Array<int32_t> positions = passing.scratch<int32_t>(members.size);
  const auto list = TORCHEXT_LAMBDA(int32_t i) {
    groups.data[i] = static_cast<uint32_t>(group_of(keys(i), ends.size));
    positions.data[i] = i;
  };
  for_each(list, members.size, queue);
  sort_into<uint32_t>(work, groups, bits_for(int64_t{ends.size} + 1), positions, {sorted, members});
  const auto find_end = TORCHEXT_LAMBDA(int64_t group) {
    int32_t low = 0;
    for (int32_t high = sorted.size; low < high;) {
      const int32_t middle = low + ((high - low) / 2);
      if (sorted.data[middle] <= group) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    ends.data[group] = low;
  };
  for_each(find_end, ends.size, queue);
}

Kept compact_padded(Workspace& work, Array<const bool> keep) {
  const Queue queue = work.queue();
  auto* total = keep.size == 0 ? work.filled<int32_t>(1, 0).data : work.allocate<int32_t>(1);
  const Kept kept{work.scratch<int32_t>(keep.size), work.scratch<int32_t>(keep.size), total};
  const auto* bytes = reinterpret_cast<const uint8_t*>(keep.data);
  const auto start = TORCHEXT_LAMBDA(int64_t i) {
    kept.new_of_old.data[i] = bytes[i] != 0 ? 1 : 0;
    kept.old_of_new.data[i] = -1;
  };
  for_each(start, keep.size, queue);
  scan(work, kept.new_of_old);
  const auto finish = TORCHEXT_LAMBDA(int64_t i) {
    const int32_t count = kept.new_of_old.data[i];
    kept.new_of_old.data[i] = bytes[i] != 0 ? count - 1 : -1;
    if (bytes[i] != 0) kept.old_of_new.data[count - 1] = static_cast<int32_t>(i);
    if (i == keep.size - 1) *total = count;
  };
  for_each(finish, keep.size, queue);
  return kept;
}

}  // namespace torchext
