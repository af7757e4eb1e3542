// Numbers distinct keys from 0, in the order of their arrival. It is a hash table for the host.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace torchext {

class Numbering {
 public:
  static uint64_t pair(int32_t high, int32_t low) {
    return (static_cast<uint64_t>(high) << 32) | static_cast<uint32_t>(low);
  }

  int32_t size() const { return static_cast<int32_t>(keys_.size()); }
  // The halves of the key that has this number.
  int32_t high(int32_t number) const { return static_cast<int32_t>(keys_[number] >> 32); }
  int32_t low(int32_t number) const { return static_cast<int32_t>(keys_[number]); }

  // A new key gets `size()`, which the caller keeps below 2^31.
  int32_t number(uint64_t key) {
    if (2 * keys_.size() >= slots_.size()) grow();
    int32_t& found = slot(key);
    if (found < 0) {
      found = size();
      keys_.push_back(key);
    }
    return found;
  }

 private:
  int32_t& slot(uint64_t key) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t mixed = key * kGoldenRatio;
    size_t at = ((mixed ^ (mixed >> 32)) * kGoldenRatio) >> (64 - std::countr_zero(slots_.size()));
    while (slots_[at] >= 0 && keys_[slots_[at]] != key) at = (at + 1) & (slots_.size() - 1);
    return slots_[at];
  }

  void grow() {
    slots_.assign(2 * slots_.size(), -1);
    for (int32_t old = 0; old < size(); ++old) slot(keys_[old]) = old;
  }

  std::vector<uint64_t> keys_;
  std::vector<int32_t> slots_ = std::vector<int32_t>(16, -1);
};

}  // namespace torchext
