// One product on a tensor core, in half precision, from Ampere on.
#pragma once

#include "core/cuda.cuh"
#include "core/views.h"

namespace torchext {

// A warp is 8 quads of 4 seats.
// c += a b, for 16 x 16 by 16 x 8. A word is two neighbours along the sum. Of a, a lane holds rows quad and
// quad + 8 in turn, at two words of the sum that its seat picks; of b, column quad at the same two; and of c,
// columns 2 seat and 2 seat + 1 of row quad, and then of row quad + 8.
template <class T>
TORCHEXT_DEVICE void multiply_add([[maybe_unused]] float (&c)[4], [[maybe_unused]] const uint32_t (&a)[4],
                                  [[maybe_unused]] const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
#define TORCHEXT_MMA(type)                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    TORCHEXT_MMA("bf16");
  } else {
    TORCHEXT_MMA("f16");
  }
#undef TORCHEXT_MMA
#endif
}

}  // namespace torchext
