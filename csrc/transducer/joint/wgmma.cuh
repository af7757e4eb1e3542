// Hopper's asynchronous copies and products, in the one shape that hopper.cu uses.
//
// wgmma reads *panels*: rows of 64 elements, in which octet o of row r lies at place o ^ (r % 8). The weight
// is put in that form beforehand, so that a stage is one contiguous copy.
#pragma once

#include "core/cuda.cuh"
#include "transducer/joint/hopper.h"

namespace torchext::transducer {

constexpr int kGroupSize = 128;  // the threads of a warpgroup
constexpr int kGroupNodes = 64;
constexpr int kTileClasses = 128;
constexpr int kColumns = kTileClasses / 4;  // of a row, that one thread holds
constexpr int kRowBytes = 2 * kPanelDepth;
constexpr int kHiddenPanelBytes = kGroupNodes * kRowBytes;
constexpr int kStageBytes = kTileClasses * kRowBytes;
constexpr int kPanelAlignment = 1024;
constexpr int kMostSlots = 12;

TORCHEXT_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An mbarrier.
struct Barrier {
  uint32_t address;

  TORCHEXT_DEVICE Barrier operator[](int index) const { return {address + (8 * index)}; }

  TORCHEXT_DEVICE void expect_arrivals(int count) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
  }
  TORCHEXT_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Without a branch, which would delay the next product.
  TORCHEXT_DEVICE void arrive_if(bool condition) const {
    asm volatile(
        "{\n.reg .pred arrives;\nsetp.ne.b32 arrives, %1, 0;\n"
        "@arrives mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address),
        "r"(static_cast<int>(condition))
        : "memory");
  }
  // Arrives, and keeps the phase open until a stage has landed.
  TORCHEXT_DEVICE void copy_stage(uint32_t to, const void* from) const {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(
            address),
        "r"(to), "l"(from), "n"(kStageBytes)
        : "memory");
  }
  TORCHEXT_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{\n.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// A place in the ring of stages, and how often the ring has been passed, modulo 2.
struct Turn {
  int stage = 0;
  uint32_t parity = 0;

  TORCHEXT_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1U;
  }
};

// For each slot of shared memory, whether it has been written, and whether it has been read.
struct Ring {
  static constexpr int kBarriers = 2 * kMostSlots;

  Barrier full;
  Barrier empty = full[kMostSlots];

  TORCHEXT_DEVICE void expect(int writers, int readers) const {
    for (int slot = 0; slot < kMostSlots; ++slot) {
      full[slot].expect_arrivals(writers);
      empty[slot].expect_arrivals(readers);
    }
  }
};

// Changes the registers of each thread of a warpgroup. Taking waits until other groups have given enough.
template <int kCount>
TORCHEXT_DEVICE void give_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
TORCHEXT_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

TORCHEXT_DEVICE void store_shared(uint32_t address, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]), "r"(words[1]),
               "r"(words[2]), "r"(words[3]));
}

// Lets copies and products see what this thread has written to shared memory.
TORCHEXT_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The low word of a panel's descriptor, which counts its address in octets.
TORCHEXT_DEVICE uint32_t panel_word(uint32_t address) { return ((address & 0x3ffffU) / 16) | (1U << 16U); }

// The high word says 1,024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
TORCHEXT_DEVICE uint64_t panel_descriptor(uint32_t word) {
  return word | (uint64_t{1024 / 16} << 32U) | (uint64_t{1} << 62U);
}

#define TORCHEXT_EIGHT(i)                                                                            \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), "+f"(sums[(i) + 4]), \
      "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define TORCHEXT_WGMMA(types)                                                                             \
  asm volatile(                                                                                           \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %66, 0;\n"                                                    \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." types                                                \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
      "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, "   \
      "%40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, "   \
      "%59, %60, %61, %62, %63}, %64, %65, add, 1, 1, 0, 0;\n}"                                           \
      : TORCHEXT_EIGHT(0), TORCHEXT_EIGHT(8), TORCHEXT_EIGHT(16), TORCHEXT_EIGHT(24), TORCHEXT_EIGHT(32), \
        TORCHEXT_EIGHT(40), TORCHEXT_EIGHT(48), TORCHEXT_EIGHT(56)                                        \
      : "l"(a), "l"(b), "r"(static_cast<int>(add)))

// Starts sums (+)= hidden @ weight^T for a pair of panel_word().
template <class T>
TORCHEXT_DEVICE void start_product(float (&sums)[2 * kColumns], uint32_t hidden, uint32_t weight, bool add) {
  constexpr int kStepBytes = 32;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kRowBytes; step += kStepBytes, add = true) {
    const uint64_t a = panel_descriptor(hidden + (step / 16));
    const uint64_t b = panel_descriptor(weight + (step / 16));
    if constexpr (std::is_same_v<T, Half>) {
      TORCHEXT_WGMMA("f16.f16");
    } else {
      TORCHEXT_WGMMA("bf16.bf16");
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
#undef TORCHEXT_WGMMA
#undef TORCHEXT_EIGHT

template <int kPending>
TORCHEXT_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace torchext::transducer
