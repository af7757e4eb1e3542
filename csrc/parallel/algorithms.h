// Building tables on either device: scan, stable sort, group by and compact.
//
// These are plain functions, which any source may call. Their results repeat from run to run, and are the
// same on both devices. None waits for the GPU unless it says so. Arrays that they return belong to `work`.
#pragma once

#include "core/workspace.h"

namespace torchext {

// In place: values[i] becomes values[0] + ... + values[i], so that sizes become the ends of Lists. An int32
// sum that would pass 2^31 - 1 stays there.
void scan(Workspace& work, Array<int32_t> values);
void scan(Workspace& work, Array<int64_t> values);

// Scans the sizes of lists in place. It waits for their total, and raises if no Array can hold that many.
Lists lists_of(Workspace& work, Array<int32_t> sizes);

template <class Key>
struct Sorted {
  Array<Key> keys;
  Array<int32_t> values;
};

// Sorts copies by the lowest `bits` bits of the keys, and keeps equal keys in order. Without values, each
// key's value is its position. The time grows with `bits`.
Sorted<uint32_t> stable_sort(Workspace& work, Array<const uint32_t> keys, int bits,
                             Array<const int32_t> values = {});
Sorted<uint64_t> stable_sort(Workspace& work, Array<const uint64_t> keys, int bits,
                             Array<const int32_t> values = {});

// The bits that keys below `count` need.
constexpr int bits_for(int64_t count) { return count <= 1 ? 0 : 64 - __builtin_clzll(count - 1); }

// Keys that are ordered like the numbers, with -0 equal to 0.
TORCHEXT_HD uint32_t sort_key(float value) {
  const auto bits = __builtin_bit_cast(uint32_t, value + 0.0F);
  return (bits >> 31U) != 0 ? ~bits : bits | (1U << 31U);
}
TORCHEXT_HD uint64_t sort_key(double value) {
  const auto bits = __builtin_bit_cast(uint64_t, value + 0.0);
  return (bits >> 63U) != 0 ? ~bits : bits | (uint64_t{1} << 63U);
}

// Group g is members[lists[g].begin] up to members[lists[g].end]: the positions of the keys that equal g, in
// rising order. The positions of keys that name no group, such as -1, follow the last group.
struct Grouping {
  Lists lists;
  Array<int32_t> members;
};

// Fills the caller's arrays: `ends` has an entry for each group, and `members` one for each key.
void group_by(Workspace& work, const Indices& keys, Array<int32_t> ends, Array<int32_t> members);

inline Grouping group_by(Workspace& work, const Indices& keys, int64_t groups) {
  const Array<int32_t> ends = work.scratch<int32_t>(groups);
  const Array<int32_t> members = work.scratch<int32_t>(keys.sizes[0]);
  group_by(work, keys, ends, members);
  return {{ends, members.size}, members};
}

inline Indices indices_of(Array<const int32_t> array) {
  return {{const_cast<int32_t*>(array.data), DType::kInt32, true, {array.size, 1, 1}, {1, 0, 0}}};
}

// New numbers, in the old order, for the entries that are kept.
struct Kept {
  Array<int32_t> new_of_old;  // -1 for an entry that is dropped
  Array<int32_t> old_of_new;
  const int32_t* count;  // on the device
};

// Waits for the count, which is the size of old_of_new.
Kept compact(Workspace& work, Array<const bool> keep);
// Does not wait: old_of_new is as long as `keep`, and padded with -1.
Kept compact_padded(Workspace& work, Array<const bool> keep);

// The step of an int32 scan.
struct SaturatingAdd {
  TORCHEXT_HD int32_t operator()(int32_t a, int32_t b) const {
    return static_cast<int32_t>(smaller<int64_t>(int64_t{a} + b, std::numeric_limits<int32_t>::max()));
  }
};

}  // namespace torchext
