// How the CPU finds a token's entry in a table.
#pragma once

#include <bit>
#include <vector>

#include "core/portable.h"

namespace torchext::align {

// Numbers fewer than 2^16 tokens from 1. Any other is 0.
class Numbering {
 public:
  void reset(int32_t most) {
    bits_ = std::bit_width(static_cast<uint32_t>(larger(most, 1))) + 2;
    slots_.assign(size_t{1} << bits_, 0);
    tokens_.assign(1, 0);
  }
  uint32_t add(int64_t token) {
    uint16_t& slot = slots_[place(token)];
    if (slot == 0) {
      slot = static_cast<uint16_t>(tokens_.size());
      tokens_.push_back(token);
    }
    return slot;
  }
  uint32_t find(int64_t token) const { return slots_[place(token)]; }

 private:
  size_t place(int64_t token) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    size_t slot = (static_cast<uint64_t>(token) * kGoldenRatio) >> (64 - bits_);
    while (slots_[slot] != 0 && tokens_[slots_[slot]] != token) slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  std::vector<uint16_t> slots_;
  std::vector<int64_t> tokens_;
  int bits_ = 0;
};

}  // namespace torchext::align
