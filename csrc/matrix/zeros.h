// Zeroing as steps, for gradients that are nearly all zeros: other work can then share its launch.
#pragma once

#include <utility>

#include "parallel/pass.h"
#include "parallel/run.h"

namespace torchext::matrix {

// Clears memory that begins at a Packet boundary. Each kWidth steps, one thread block, clear one stretch.
struct Zeros {
  static constexpr int64_t kWidth = 256;
  static constexpr int64_t kPacket = sizeof(Packet<float>);
  char* data = nullptr;
  int64_t bytes = 0;
  int packets = 1;  // for each step; the fewer, the closer together the GPU's writes, and the faster

  TORCHEXT_HD int64_t stretch() const { return packets * kWidth * kPacket; }
  int64_t stretches() const { return divide_up(bytes, stretch()); }
  int64_t steps() const { return stretches() * kWidth; }

  std::pair<Zeros, Zeros> halves() const {
    const int64_t middle = stretches() / 2 * stretch();
    return {{data, middle, packets}, {data + middle, bytes - middle, packets}};
  }

  TORCHEXT_DEVICE void operator()(uint64_t step) const {
    auto at = static_cast<int64_t>((step / kWidth * stretch()) + (step % kWidth * kPacket));
    TORCHEXT_NO_UNROLL
    for (int n = 0; n < packets; ++n, at += kWidth * kPacket) {
      if (at + kPacket > bytes) {
        TORCHEXT_NO_UNROLL
        for (; at < bytes; ++at) data[at] = 0;
        return;
      }
#ifdef __CUDACC__
      store_move(reinterpret_cast<uint4*>(data + at), uint4{});
#else
      __builtin_memset(data + at, 0, kPacket);
#endif
    }
  }
};

// `count` steps that mostly wait for memory, and then the zeroing that hides them.
template <class Step>
void for_each_with_zeros(const Step& step, int64_t count, const Zeros& zeros, Queue queue) {
  const int64_t first_zero = divide_up(count, Zeros::kWidth) * Zeros::kWidth;
  const auto either = TORCHEXT_LAMBDA(int64_t index) {
    if (index >= first_zero) {
      zeros(index - first_zero);
    } else if (index < count) {
      step(index);
    }
  };
  for_each(either, first_zero + zeros.steps(), queue);
}

}  // namespace torchext::matrix
