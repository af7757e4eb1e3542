// The algorithms on one CPU thread. Each is a few passes over memory, which more threads would hardly
// shorten.
#include <algorithm>
#include <numeric>

#include "parallel/algorithms.h"

namespace torchext {
namespace {

// A radix sort from the lowest digit up, which skips the digits that all keys share.
template <class Key>
Sorted<Key> sort_pairs(Workspace& work, Array<const Key> keys, int bits, Array<const int32_t> values) {
  constexpr int kWidestDigit = 11;  // its counters and the lines being filled stay in the first two caches
  const int32_t count = keys.size;
  if (count == 0) return {};
  const Sorted<Key> result{work.scratch<Key>(count), work.scratch<int32_t>(count)};
  Key varying = 0;
  for (int32_t i = 0; i < count; ++i) varying |= keys.data[i] ^ keys.data[0];
  if (bits < std::numeric_limits<Key>::digits) varying &= (Key{1} << larger(bits, 0)) - 1;

  struct Digit {
    int shift;
    Key mask;
  };
  std::vector<Digit> digits;
  const int width = clamped(bits_for(count), 4, kWidestDigit);
  while (varying != 0) {
    const int shift = __builtin_ctzll(varying);
    digits.push_back({shift, static_cast<Key>((varying >> shift) & ((Key{1} << width) - 1))});
    varying ^= digits.back().mask << shift;
  }
  if (digits.empty()) digits.push_back({0, 0});

  Workspace passing = work.nested();
  const int64_t spare_count = digits.size() > 1 ? count : 0;
  const Sorted<Key> spare{passing.scratch<Key>(spare_count), passing.scratch<int32_t>(spare_count)};
  const Key* from_keys = keys.data;
  const int32_t* from_values = values.size == 0 ? nullptr : values.data;
  std::vector<int32_t> next;
  for (size_t pass = 0; pass < digits.size(); ++pass) {
    const auto [shift, mask] = digits[pass];
    const Sorted<Key> to = (digits.size() - pass) % 2 == 1 ? result : spare;
    next.assign(mask + 1, 0);
    for (int32_t i = 0; i < count; ++i) ++next[(from_keys[i] >> shift) & mask];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (int32_t i = 0; i < count; ++i) {
      const Key key = from_keys[i];
      const int32_t place = next[(key >> shift) & mask]++;
      to.keys.data[place] = key;
      to.values.data[place] = from_values == nullptr ? i : from_values[i];
    }
    from_keys = to.keys.data;
    from_values = to.values.data;
  }
  return result;
}

// A counting sort.
template <class Key>
void group_keys(const Key* keys, int64_t stride, Array<int32_t> ends, Array<int32_t> members) {
  std::fill_n(ends.data, ends.size, 0);
  for (int32_t i = 0; i < members.size; ++i) {
    if (const Key key = keys[i * stride]; in_range(key, ends.size)) ++ends.data[key];
  }
  int32_t rest = 0;
  for (int32_t group = 0; group < ends.size; ++group) {
    const int32_t size = ends.data[group];
    ends.data[group] = rest;
    rest += size;
  }
  for (int32_t i = 0; i < members.size; ++i) {
    const Key key = keys[i * stride];
    members.data[in_range(key, ends.size) ? ends.data[key]++ : rest++] = i;
  }
}

}  // namespace

void scan(Workspace& /*work*/, Array<int32_t> values) {
  int64_t sum = 0;
  for (int32_t i = 0; i < values.size; ++i) {
    sum += values.data[i];
    values.data[i] = static_cast<int32_t>(smaller<int64_t>(sum, std::numeric_limits<int32_t>::max()));
  }
}

void scan(Workspace& /*work*/, Array<int64_t> values) {
  auto* words = reinterpret_cast<uint64_t*>(values.data);  // which may wrap round
  std::inclusive_scan(words, words + values.size, words);
}

Sorted<uint32_t> stable_sort(Workspace& work, Array<const uint32_t> keys, int bits,
                             Array<const int32_t> values) {
  return sort_pairs(work, keys, bits, values);
}

Sorted<uint64_t> stable_sort(Workspace& work, Array<const uint64_t> keys, int bits,
                             Array<const int32_t> values) {
  return sort_pairs(work, keys, bits, values);
}

void group_by(Workspace& /*work*/, const Indices& keys, Array<int32_t> ends, Array<int32_t> members) {
  if (keys.dtype == DType::kInt64) {
    group_keys(keys.at<const int64_t>(0), keys.strides[0], ends, members);
  } else {
    group_keys(keys.at<const int32_t>(0), keys.strides[0], ends, members);
  }
}

Kept compact_padded(Workspace& work, Array<const bool> keep) {
  auto* total = work.allocate<int32_t>(1);
  const Kept kept{work.scratch<int32_t>(keep.size), work.scratch<int32_t>(keep.size), total};
  const auto* bytes = reinterpret_cast<const uint8_t*>(keep.data);
  int32_t count = 0;
  for (int32_t i = 0; i < keep.size; ++i) {  // without a branch, which would be guessed badly
    const int32_t stays = bytes[i] != 0 ? 1 : 0;
    kept.new_of_old.data[i] = count | (stays - 1);
    kept.old_of_new.data[count] = i;
    count += stays;
  }
  std::fill_n(kept.old_of_new.data + count, keep.size - count, -1);
  *total = count;
  return kept;
}

}  // namespace torchext
