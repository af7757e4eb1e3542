// The GPU schedule of wavefront.h.
//
// Each lane holds one strip and runs kLag columns behind the lane above it, whose carry it gets by a shuffle.
// A group of 1 to 32 lanes serves a pair. A table that is taller than a warp's strips is cut into stripes.
// Each is a task for one warp, and passes its lowest carries to the next through one row of global memory.
// Warps draw tasks in order, so the stripe that one waits for has always started.
#pragma once

#include "core/workspace.h"
#include "parallel/team.cuh"

namespace torchext {

constexpr int kWavefrontWarps = 4;

// Lets the device choose among kernels that have all been launched.
struct Gate {
  const int32_t* chosen = nullptr;
  int32_t own = 0;

  __device__ bool closed() const { return chosen != nullptr && *chosen != own; }
};

// Shared memory of a strip that has a Table, and table(), with
//
//   size(params), fill(params, pair, first_row, memory)   each warp's part, in uint4
//   attach(memory)                                        before the strip begins
//   kShareable                                            if true, also these:
//   common_size(params), prepare(params, memory)          the block's part
//   is_shared(params), fill_shared(params, first_row, memory)   whether one table serves all pairs
struct TableMemory {
  uint32_t* common = nullptr;  // the block's
  uint4* warp = nullptr;
};

template <class Strip>
concept Tabulated = requires { typename Strip::Table; };

struct StripSchedule {
  Gate gate;
  int64_t first_pair = 0;
  int64_t pairs = 0;
  int64_t tasks_per_stripe = 0;
  int64_t tasks = 0;
  int32_t group_bits = 0;   // log2 of the lanes for a pair
  int32_t table_size = 0;   // in uint4, for each warp; 0 where the block shares one table
  int32_t common_size = 0;  // in uint4
  unsigned long long* tickets = nullptr;
  uint64_t* mail = nullptr;
  int64_t mail_per_pair = 0;
};

// The same value. The compiler cannot see through the shuffle, so it keeps the result in a register, where
// it would otherwise work it out anew in every step.
template <class T>
__device__ __forceinline__ T pinned(const T& value) {
  return broadcast(value, lane_index());
}

// A pointer for reading 8 or 16 bytes of shared memory that stays in one register. (nvcc 13.0 does not finish
// compiling if the pinned address is turned back into a pointer.)
template <class T>
struct SharedPointer {
  uint32_t address = 0;

  static __device__ SharedPointer to(const T* pointer) {
    return {pinned(static_cast<uint32_t>(__cvta_generic_to_shared(pointer)))};
  }
  __device__ SharedPointer operator+(uint32_t index) const {
    return {address + (index * uint32_t{sizeof(T)})};
  }
  __device__ T operator[](uint32_t index) const {
    static_assert(sizeof(T) == 8 || sizeof(T) == 16);
    const uint32_t source = (*this + index).address;
    uint4 words{};
    if constexpr (sizeof(T) == 16) {
      asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "r"(source)
                   : "memory");
    } else {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(words.x), "=r"(words.y)
                   : "r"(source)
                   : "memory");
    }
    T value;
    memcpy(&value, &words, sizeof(T));
    return value;
  }
};

// A value on its way to the next stripe. Each word travels in one 64-bit store with its addressee's number,
// so neither side needs a fence.
template <class T>
class Letter {
 public:
  static constexpr int kWords = sizeof(T) / sizeof(uint32_t);  // NOLINT(bugprone-sizeof-expression)

  static __device__ void send(volatile uint64_t* slot, const T& value, uint32_t stripe) {
    uint32_t words[kWords];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int k = 0; k < kWords; ++k) slot[k] = (uint64_t{stripe} << 32) | words[k];
  }

  __device__ void peek(const volatile uint64_t* slot) {
#pragma unroll
    for (int k = 0; k < kWords; ++k) seen_[k] = slot[k];
  }

  // Waits unless the last peek found it.
  __device__ T receive(const volatile uint64_t* slot, uint32_t stripe) {
    uint32_t words[kWords];
    for (;; peek(slot)) {
      bool arrived = true;
#pragma unroll
      for (int k = 0; k < kWords; ++k) {
        arrived &= seen_[k] >> 32 == stripe;
        words[k] = static_cast<uint32_t>(seen_[k]);
      }
      if (arrived) break;
    }
    T value;
    memcpy(&value, words, sizeof(T));
    return value;
  }

 private:
  uint64_t seen_[kWords] = {};
};

template <class Strip>
__device__ __forceinline__ void run_task(const typename Strip::Params& params, const StripSchedule& schedule,
                                         int64_t task, const TableMemory& memory,
                                         typename Strip::Carry* inbox) {
  using Carry = typename Strip::Carry;
  using Partial = typename Strip::Partial;
  constexpr int kStripeRows = kWarpSize * Strip::kRows;
  constexpr int kCarryWords = Letter<Carry>::kWords;
  const int lane = lane_index();
  const int lanes = 1 << schedule.group_bits;
  const int member = lane & (lanes - 1);
  const auto stripe =
      static_cast<int32_t>(task < schedule.tasks_per_stripe ? 0 : task / schedule.tasks_per_stripe);
  const int64_t slot =
      (((task - (stripe * schedule.tasks_per_stripe)) * kWarpSize) + lane) >> schedule.group_bits;
  const bool present = slot < schedule.pairs;
  decltype(params.pair(0)) pair;
  if (present) pair = params.pair(schedule.first_pair + slot);
  // Where there are several stripes, the whole warp has one pair.
  if (stripe > 0 && stripe * kStripeRows >= pair.height) return;
  const bool last = (stripe + 1) * kStripeRows >= pair.height;
  const int32_t first_row = (stripe * kStripeRows) + (member * Strip::kRows);
  uint64_t* mail = schedule.mail + pinned(slot * schedule.mail_per_pair);

  Strip strip;
  if constexpr (Tabulated<Strip>) {
    __syncwarp();
    if (schedule.table_size > 0) strip.table().fill(params, pair, first_row, memory);
    strip.table().attach(memory);
  }
  // The unrolled loop has no idle lanes: those below the table repeat its first rows, and nobody listens.
  const bool has_rows = first_row < pair.height;
  const bool runs = Strip::kUnroll > 1 ? pair.height > 0 : has_rows;
  const int32_t own_steps = runs ? strip.begin(params, pair, has_rows ? first_row : 0) : 0;
  int32_t steps = has_rows && own_steps > 0 ? own_steps + (member * Strip::kLag) : 0;
  steps = across_lanes<Meeting::kNearestFirst>(steps, [](int32_t a, int32_t b) { return larger(a, b); });

  const int32_t expected = stripe > 0 ? pair.width : 0;
  const int32_t first_sent =
      pinned(!last && lane == kWarpSize - 1 ? Strip::kLag - 1 : std::numeric_limits<int32_t>::max());
  Letter<Carry> letter;
  Carry carry{};
  int32_t column = -member * Strip::kLag;
  for (int32_t base = 0; base < steps; base += kWarpSize) {
    const int32_t ahead = base + lane;
    const uint64_t* source = mail + (int64_t{ahead} * kCarryWords);
    const Carry entering = ahead < expected ? letter.receive(source, stripe)
                                            : Strip::top(params, smaller(ahead, params.width()));
    __syncwarp();
    inbox[lane] = entering;
    __syncwarp();
    if (ahead + kWarpSize < expected) letter.peek(source + (int64_t{kWarpSize} * kCarryWords));

    const auto from_lane_above = [&] {
      return shuffled(carry, [](uint32_t word) { return __shfl_up_sync(kAllLanes, word, 1); });
    };
    const auto send = [&](const Carry& below, int32_t from) {
      if (from < first_sent) return;
      Letter<Carry>::send(mail + (int64_t{from - (Strip::kLag - 1)} * kCarryWords), below, stripe + 1);
    };
    if constexpr (Strip::kUnroll > 1) {
      if (__all_sync(kAllLanes, column >= 0 && column + kWarpSize <= own_steps)) {
#pragma unroll 1
        for (int done = 0; done < kWarpSize; done += Strip::kUnroll, column += Strip::kUnroll) {
          // The stores come last, because no load moves up past one.
          Carry below[Strip::kUnroll];
#pragma unroll
          for (int k = 0; k < Strip::kUnroll; ++k) {
            const Carry first = inbox[done + k];
            const Carry above = from_lane_above();
            below[k] = carry = strip.step(params, member == 0 ? Carry{first} : Carry{above}, column + k);
          }
#pragma unroll
          for (int k = 0; k < Strip::kUnroll; ++k) send(below[k], column + k);
        }
        continue;
      }
    }
    const Carry* const end = inbox + smaller(steps - base, kWarpSize);
#pragma unroll 1
    for (const Carry* next = inbox; next != end; ++next, ++column) {
      Carry above = from_lane_above();
      if (member == 0) above = *next;
      if (static_cast<uint32_t>(column) >= static_cast<uint32_t>(own_steps)) continue;
      carry = strip.step(params, above, column);
      send(carry, column);
    }
  }

  const auto merge = [](const Partial& x, const Partial& y) { return Strip::merge(x, y); };
  Partial partial = has_rows ? strip.partial(params) : Partial{};
  partial = across_lanes<Meeting::kNearestFirst>(partial, merge, lanes);
  if (member != 0 || !present) return;
  uint64_t* total = mail + (int64_t{pair.width} * kCarryWords);
  if (stripe > 0) partial = Strip::merge(Letter<Partial>().receive(total, stripe), partial);
  if (last) {
    Strip::finish(params, pair, partial);
  } else {
    Letter<Partial>::send(total, partial, stripe + 1);
  }
}

// In uint4. Each warp's inbox holds what enters its next 32 columns from above.
template <class Strip>
constexpr int kInboxesSize = sizeof(typename Strip::Carry) * kWavefrontWarps * kWarpSize / sizeof(uint4);

template <class Strip>
__global__ void __launch_bounds__(kWavefrontWarps* kWarpSize)
    wavefront_kernel(const __grid_constant__ typename Strip::Params params,
                     const __grid_constant__ StripSchedule schedule) {
  extern __shared__ uint4 tables[];
  if (schedule.gate.closed()) return;
  const int64_t warp = threadIdx.x / kWarpSize;
  auto* inbox = reinterpret_cast<typename Strip::Carry*>(tables) + (warp * kWarpSize);
  uint4* common = tables + kInboxesSize<Strip>;
  const TableMemory memory{reinterpret_cast<uint32_t*>(common),
                           common + schedule.common_size + (warp * schedule.table_size)};
  if constexpr (Tabulated<Strip>) {
    if constexpr (Strip::Table::kShareable) {
      Strip::Table::prepare(params, memory);
      __syncthreads();
      if (schedule.table_size == 0 && warp == 0) {
        const int member = lane_index() & ((1 << schedule.group_bits) - 1);
        Strip::Table::fill_shared(params, member * Strip::kRows, memory);
      }
      __syncthreads();
    }
  }
  do {
    int64_t task = (int64_t{blockIdx.x} * (blockDim.x / kWarpSize)) + warp;
    if (schedule.tickets != nullptr) {
      if (lane_index() == 0) task = static_cast<int64_t>(atomicAdd(schedule.tickets, 1));
      task = broadcast(task, 0);
    }
    if (task >= schedule.tasks) return;
    run_task<Strip>(params, schedule, task, memory, inbox);
  } while (schedule.tickets != nullptr);
}

template <class T>
__global__ void clear_kernel(T* data, int64_t count, Gate gate) {
  if (gate.closed()) return;
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t k = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; k < count; k += stride) data[k] = {};
}

// Enough warps to give each of the card's schedulers one.
inline int64_t scheduler_count() { return int64_t{current_device().multiprocessors} * 4; }

template <class Strip>
void run_wavefront(const typename Strip::Params& params, Workspace& work, Gate gate = {}) {
  // The rows between stripes take at most this much, or one pair's; more pairs go in several launches.
  constexpr int64_t kMailBytes = int64_t{1} << 28;
  // Blocks with less shared memory than this pack well into a multiprocessor.
  constexpr int64_t kBlockTableBytes = int64_t{56} * 1024;
  constexpr int kWarpBits = 5;
  constexpr int kClearThreads = 256;
  const int64_t count = params.count();
  if (count == 0) return;
  const int64_t schedulers = scheduler_count();
  const int64_t strips = larger<int64_t>(divide_up(params.height(), Strip::kRows), 1);
  const int64_t stripes = divide_up(strips, kWarpSize);
  StripSchedule schedule{.gate = gate};
  while (schedule.group_bits < kWarpBits &&
         ((1 << schedule.group_bits) < strips || (count << schedule.group_bits) < schedulers * kWarpSize)) {
    ++schedule.group_bits;
  }

  int64_t warps = kWavefrontWarps;
  int64_t shared_size = kInboxesSize<Strip>;
  if constexpr (Tabulated<Strip>) {
    bool shared = false;
    if constexpr (Strip::Table::kShareable) {
      schedule.common_size = Strip::Table::common_size(params);
      shared = stripes == 1 && Strip::Table::is_shared(params);
    }
    const int32_t size = Strip::Table::size(params);
    if (!shared)
      warps = clamped<int64_t>(kBlockTableBytes / (size * int64_t{sizeof(uint4)}), 1, kWavefrontWarps);
    schedule.table_size = shared ? 0 : size;
    shared_size += schedule.common_size + (shared ? size : size * warps);
  }
  const int64_t most_blocks = schedulers * 2 * kWavefrontWarps / warps;

  int64_t batch = count;
  if (stripes > 1) {
    schedule.mail_per_pair = (int64_t{params.width()} * Letter<typename Strip::Carry>::kWords) +
                             Letter<typename Strip::Partial>::kWords;
    const int64_t most =
        larger<int64_t>(kMailBytes / (schedule.mail_per_pair * int64_t{sizeof(uint64_t)}), 1);
    batch = divide_up(count, divide_up(count, most));
  }
  for (; schedule.first_pair < count; schedule.first_pair += batch) {
    schedule.pairs = smaller(batch, count - schedule.first_pair);
    schedule.tasks_per_stripe = divide_up(schedule.pairs << schedule.group_bits, kWarpSize);
    schedule.tasks = schedule.tasks_per_stripe * stripes;
    const int64_t blocks = divide_up(schedule.tasks, warps);
    Workspace passing = work.nested();
    if (stripes > 1 || blocks > most_blocks) {
      const int64_t size = 1 + divide_up(schedule.pairs * schedule.mail_per_pair, 2);
      auto* memory = passing.allocate<uint4>(size);
      launch(clear_kernel<uint4>, {smaller(divide_up(size, kClearThreads), 2 * schedulers), kClearThreads},
             work.queue(), memory, size, gate);
      schedule.tickets = reinterpret_cast<unsigned long long*>(memory);
      schedule.mail = reinterpret_cast<uint64_t*>(memory + 1);
    }
    launch(wavefront_kernel<Strip>,
           {smaller(blocks, most_blocks), static_cast<int>(warps * kWarpSize), shared_size * sizeof(uint4)},
           work.queue(), params, schedule);
  }
}

}  // namespace torchext
