// A block takes a whole sweep. Its time is the number of rounds times the latency of one, so a round must
// do nothing but arithmetic:
//  - The newest node weights stay in shared memory.
//  - The block is several teams of kRoundLanes threads, which take the rounds in turn. While the others
//    compute, a team finds its next round's nodes and loads their arcs, none of which depends on the
//    recursion. A lone warp needs about five cycles an instruction, so that part must be short too.
#include <numbers>

#include "core/cuda.cuh"
#include "lattice/sweep/sweep.h"

namespace torchext::lattice {
namespace {

constexpr int kTeams = 3;
// A turn is too short for a trip to memory, so what lies this many arcs or nodes ahead is asked into L2.
constexpr uint32_t kAhead = kArcsPerLane * kRoundLanes;
constexpr uint32_t kRoundsAhead = 64;
// Arcs in decoders' lattices seldom reach further back than this many nodes.
constexpr int kWindow = 2048;
// A team reads older nodes from memory, where a round's results are sure to be two turns later.
static_assert(kWindow >= ((2 * kTeams) + 2) * kRoundLanes);

// The library's exp, log and division are slow for a lone warp. The hardware's own are good to 2^-22.
template <class Exact>
struct Quick : Exact {
  using Share = typename Exact::Share;

  TORCHEXT_DEVICE static Share share(const Weight& path, const Weight& peak) {
    float power = std::numbers::log2e_v<float> * static_cast<float>(path.score - shift_for(peak.score));
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    if constexpr (std::is_same_v<Share, double>) {
      return power;
    } else {
      return {power, power * path.cost};
    }
  }
  TORCHEXT_DEVICE static Weight finish(const Weight& peak, double sum) {
    auto bits = static_cast<float>(sum);
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(bits));
    return {shift_for(peak.score) + (std::numbers::ln2 * bits)};
  }
  TORCHEXT_DEVICE static Weight finish(const Weight& peak, const Weight& sum) {
    float guess = larger(static_cast<float>(sum.score), 1.0F);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(guess));
    return {finish(peak, sum.score).score, sum.cost * guess * (2 - (sum.score * guess))};
  }
};

struct Round {
  int32_t first_node = 0;
  int32_t shape = 0;
};

// A thread's place in a round. Its arcs are first_arc, first_arc + lanes, ... below arc_end.
struct Seat {
  int32_t own = 0;          // its node, within the sweep; 0 for none
  int32_t lanes = 1;        // that share the node
  int32_t warp_lanes = 0;   // the most that any node in this warp has; 0 if the warp is idle
  uint64_t stored[2] = {};  // where the node's arcs begin and end, not yet decoded
  uint32_t first_arc = 0;
  uint32_t arc_end = 0;
  int32_t oldest = 0;  // the first node that is still in the window
};

// `warp` is the first thread of this one's warp.
TORCHEXT_DEVICE Seat take_seat(const Sweep& sweep, const Round& round, int thread, int warp) {
  const RoundShape shape = RoundShape::unpack(round.shape);
  if (warp >= shape.lanes()) return {};
  const int medium_begin = shape.wide * kWideLanes;
  const int narrow_begin = medium_begin + (shape.medium * kMediumLanes);
  const auto lanes_at = [&](int lane) {
    const int several = lane < medium_begin ? kWideLanes : kMediumLanes;
    return lane < narrow_begin ? several : 1;
  };
  const uint32_t rank =
      (static_cast<uint32_t>(smaller(thread, medium_begin)) / kWideLanes) +
      (static_cast<uint32_t>(clamped(thread, medium_begin, narrow_begin) - medium_begin) / kMediumLanes) +
      larger(thread - narrow_begin, 0);
  const uint32_t own = round.first_node + rank;
  // The round overwrites up to kRoundLanes of the window's oldest entries while it reads.
  constexpr int kKept = kWindow - kRoundLanes;
  const auto first_node = static_cast<int32_t>(static_cast<uint32_t>(round.first_node) + sweep.nodes.begin);
  const bool seated = thread < shape.lanes() && own < static_cast<uint32_t>(sweep.nodes.size());
  Seat seat{.own = seated ? static_cast<int32_t>(own) : 0,
            .lanes = lanes_at(thread),
            .warp_lanes = lanes_at(warp),
            .oldest = larger(first_node, kKept) - kKept};
  seat.stored[0] = sweep.arc_ends.fetch(larger(seat.own - 1, 0));
  seat.stored[1] = sweep.arc_ends.fetch(seat.own);
  return seat;
}

// A turn later, so that nothing waits for the loads above. Without a node there are no arcs.
TORCHEXT_DEVICE void find_arcs(const Sweep& sweep, Seat& seat, int thread) {
  seat.first_arc = sweep.arc_at(sweep.arc_ends.decode(seat.stored[0], larger(seat.own - 1, 0))) +
                   (thread & (seat.lanes - 1));
  seat.arc_end = sweep.arc_at(sweep.arc_ends.decode(seat.stored[1], seat.own));
}

TORCHEXT_DEVICE void prefetch_arc_end(const Sweep& sweep, uint32_t node) {
  const Column& ends = sweep.arc_ends;
  prefetch(ends.word_of(smaller<uint32_t>(node, ends.size)));
}

TORCHEXT_DEVICE void ask_ahead(const SweepParams& p, const Seat& seat, uint32_t arc) {
#pragma unroll
  for (int k = 0; k < kArcsPerLane; k += 2) {
    prefetch(p.arcs.arcs.data + smaller<uint32_t>(arc + (k * seat.lanes) + kAhead, p.arcs.arcs.size - 1));
  }
}

// An entry of the window. The compiler would put off finding its address until the round's turn has come.
struct Place {
  uint32_t address;

  TORCHEXT_DEVICE static Place of(const Weight* window, int32_t index) {
    auto address = static_cast<uint32_t>(__cvta_generic_to_shared(window + index));
    asm volatile("" : "+r"(address));
    return {address};
  }
  TORCHEXT_DEVICE Weight read() const {
    Weight weight;
    asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];"
                 : "=d"(weight.score), "=d"(weight.cost)
                 : "r"(address)
                 : "memory");
    return weight;
  }
  TORCHEXT_DEVICE void write(const Weight& weight) const {
    asm volatile("st.shared.v2.f64 [%0], {%1, %2};" ::"r"(address), "d"(weight.score), "d"(weight.cost)
                 : "memory");
  }
};

// kArcsPerLane paths into a node, complete but for the weights that are still to come from the window.
template <class Semiring>
struct Paths {
  Arc arcs[kArcsPerLane];
  Weight weights[kArcsPerLane];
  Place places[kArcsPerLane];  // the window's last entry stays Weight{}

  TORCHEXT_DEVICE void load(const SweepParams& p, const Seat& seat, uint32_t first) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      const uint32_t index = first + (k * seat.lanes);
      auto bits = __builtin_bit_cast(uint4, Arc{});
      if (index < seat.arc_end) bits = __ldg(reinterpret_cast<const uint4*>(p.arcs.arcs.data + index));
      arcs[k] = __builtin_bit_cast(Arc, bits);
    }
  }

  TORCHEXT_DEVICE void decode(const SweepParams& p, const Seat& seat, const Weight* window) {
    bool unusual = p.arcs.edge_costs.size > 0;
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      weights[k] = {arcs[k].score, static_cast<double>(arcs[k].tag)};
      places[k] = Place::of(window, arcs[k].node >= seat.oldest ? arcs[k].node & (kWindow - 1) : kWindow);
      unusual |= static_cast<uint32_t>(arcs[k].node) < static_cast<uint32_t>(seat.oldest);
    }
    if (!unusual) [[likely]]
      return;
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      weights[k] =
          Semiring::extend(p.nodes[arcs[k].node < seat.oldest ? arcs[k].node : -1], p.arcs.weight(arcs[k]));
    }
  }

  TORCHEXT_DEVICE void complete() {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) weights[k] = Semiring::extend(places[k].read(), weights[k]);
  }

  static_assert(kArcsPerLane == 4);
  TORCHEXT_DEVICE Weight best() const {
    return Semiring::better(Semiring::better(weights[0], weights[1]),
                            Semiring::better(weights[2], weights[3]));
  }
  TORCHEXT_DEVICE typename Semiring::Share shares(const Weight& peak) const {
    return (Semiring::share(weights[0], peak) + Semiring::share(weights[1], peak)) +
           (Semiring::share(weights[2], peak) + Semiring::share(weights[3], peak));
  }
};

// Combines the values of the lanes that share a node. Every lane of the warp must call it.
template <class T, class Combine>
TORCHEXT_DEVICE T across_seat(T value, const Seat& seat, const Combine& combine) {
  if (seat.warp_lanes == 1) return value;
#pragma unroll
  for (int distance = 1; distance < kMediumLanes; distance *= 2) {
    const T both = combine(value, exchange(value, distance));
    if (seat.lanes > 1) value = both;
  }
  if (seat.warp_lanes == kMediumLanes) return value;
#pragma unroll
  for (int distance = kMediumLanes; distance < kWideLanes; distance *= 2) {
    value = combine(value, exchange(value, distance));
  }
  return value;
}

#if __CUDA_ARCH__ == 900
// Of the product of an 8 x 4 and a 4 x 8 matrix, which have an entry in each lane: those four lanes' row, and
// this lane's two columns.
TORCHEXT_DEVICE double2 product(double left, double right) {
  double2 own;
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%4, %4};"
               : "=d"(own.x), "=d"(own.y)
               : "d"(left), "d"(right), "d"(0.0));
  return own;
}

// Times a matrix of ones, a tensor core adds four lanes in less time than two shuffles take.
template <bool kWide>
TORCHEXT_DEVICE double sum_of_lanes(double value) {
  static_assert(kMediumLanes == 4);
  if constexpr (kWide) {
    const double2 fours = product(1, value);
    value = fours.x + fours.y;
  }
  return product(value, 1).x;
}
template <bool kWide>
TORCHEXT_DEVICE Weight sum_of_lanes(const Weight& value) {
  return {sum_of_lanes<kWide>(value.score), sum_of_lanes<kWide>(value.cost)};
}
#endif

template <bool kHopper, class Share>
TORCHEXT_DEVICE Share sum_of_seat(const Share& own, const Seat& seat) {
#if __CUDA_ARCH__ == 900
  if (kHopper) {
    if (seat.warp_lanes == 1) return own;
    if (seat.warp_lanes == kWideLanes) return sum_of_lanes<true>(own);
    const Share sum = sum_of_lanes<false>(own);
    return seat.lanes > 1 ? sum : own;
  }
#endif
  return across_seat(own, seat, [](const Share& a, const Share& b) { return a + b; });
}

template <class Semiring>
TORCHEXT_DEVICE Weight best_of_seat(const Weight& own, const Seat& seat) {
#if __CUDA_ARCH__ >= 800
  if (!std::is_same_v<Semiring, TropicalSemiring> && seat.warp_lanes == kWideLanes) {
    // Doubles are ordered like their bits, once those of the negative ones are flipped.
    const int flip = __double2hiint(own.score) >> 31;
    const int high = __double2hiint(own.score) ^ (flip & 0x7fffffff);
    const int top = __reduce_max_sync(kAllLanes, high);
    const auto low = static_cast<uint32_t>(high == top ? __double2loint(own.score) ^ flip : 0);
    const auto rest = static_cast<int>(__reduce_max_sync(kAllLanes, low));
    return {__hiloint2double(top ^ ((top >> 31) & 0x7fffffff), rest ^ (top >> 31))};
  }
#endif
  return across_seat(own, seat, [](const Weight& a, const Weight& b) { return Semiring::better(a, b); });
}

constexpr uint32_t kWarpArcs = kArcsPerLane * kWideLanes;

// The rare node with more arcs than its warp holds is `crowded`, and reads them again for each pass.
template <bool kHopper, class Semiring>
TORCHEXT_DEVICE Weight sum_node(const SweepParams& p, const Seat& seat, bool crowded, Paths<Semiring>& paths,
                                const Weight* window) {
  using Share = typename Semiring::Share;
  constexpr bool kSums = !std::is_same_v<Semiring, TropicalSemiring>;
  Weight peak;
  Share sum{};
  paths.complete();
  if (crowded) [[unlikely]] {
    const auto for_all = [&](uint32_t first, const auto& visit) {
#pragma unroll 1
      for (; __any_sync(kAllLanes, first < seat.arc_end); first += kWarpArcs) {
        paths.load(p, seat, first);
        ask_ahead(p, seat, first);
        paths.decode(p, seat, window);
        paths.complete();
        visit();
      }
    };
    peak = paths.best();
    for_all(seat.first_arc + kWarpArcs, [&] { peak = Semiring::better(peak, paths.best()); });
    peak = best_of_seat<Semiring>(peak, seat);
    if constexpr (kSums) for_all(seat.first_arc, [&] { sum = sum + paths.shares(peak); });
  } else {
    peak = best_of_seat<Semiring>(paths.best(), seat);
    sum = paths.shares(peak);
  }
  if constexpr (kSums) sum = sum_of_seat<kHopper>(sum, seat);
  return Semiring::finish(peak, sum);
}

// Teams meet here from different stages, which __syncthreads() does not allow.
TORCHEXT_DEVICE void next_stage() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <class Semiring, bool kHopper = false>
__global__ void __launch_bounds__(kTeams* kRoundLanes, 1)
    sweep_kernel(const __grid_constant__ SweepParams p) {
  __shared__ Uninitialized<Weight[kWindow + 1]> storage;
  Weight* window = storage.get();
  const Sweep sweep = p[static_cast<int32_t>(blockIdx.x)];
  if (sweep.nodes.size() == 0) return;
  // From a shuffle the compiler knows that a whole warp has the same value, and so branches as one.
  const uint32_t first_thread = broadcast(threadIdx.x, 0);
  const auto team = static_cast<int>(first_thread / kRoundLanes);
  // Mostly just a team's first warps have nodes. Turned like this, each team's are on different schedulers.
  const uint32_t turn = 3 * team * kWarpSize;
  const auto warp = static_cast<int>((first_thread + turn) % kRoundLanes);
  const auto thread = static_cast<int>((threadIdx.x + turn) % kRoundLanes);
  if (threadIdx.x == 0) {
    window[kWindow] = window[sweep.nodes.begin & (kWindow - 1)] = {};
    p.nodes.set(sweep.nodes.begin, {});
  }
  const int32_t rounds = smaller(sweep.round_first_nodes.size, sweep.round_shapes.size);
  if (rounds == 0 || sweep.arcs.size() == 0) return;
  for (uint32_t i = threadIdx.x; i < kAhead; i += blockDim.x) {
    prefetch(p.arcs.arcs.data + smaller<uint32_t>(sweep.arcs.begin + i, sweep.arcs.end - 1));
    prefetch_arc_end(sweep, i);
  }
  __syncthreads();

  const auto load_round = [&](int32_t round) {
    const int32_t known = smaller(round, rounds - 1);
    return Round{sweep.round_first_nodes.data[known], sweep.round_shapes.data[known]};
  };
  Seat next = take_seat(sweep, load_round(team), thread, warp);
  Round upcoming = load_round(team + kTeams);
  const auto look_ahead = [&](int32_t round) {
    next = take_seat(sweep, upcoming, thread, warp);
    upcoming = load_round(round + (2 * kTeams));
  };
  // Each team runs one stage behind the one before, and all pass the same number of barriers.
  for (int stage = 0; stage < team; ++stage) next_stage();
  for (int32_t round = team; round - team < rounds; round += kTeams) {
    // Waiting for one load waits for all, so a stage uses the last one's before it begins its own.
    Seat seat = next;
    if (round >= rounds) seat.warp_lanes = 0;
    if (seat.warp_lanes > 0) find_arcs(sweep, seat, thread);
    if (seat.warp_lanes == 0) {
      next_stage();
      look_ahead(round);
      // The last warp is nearly always idle.
      const auto later = smaller<uint32_t>(round + kRoundsAhead, rounds - 1);
      prefetch(sweep.round_first_nodes.data + later);
      prefetch(sweep.round_shapes.data + later);
      for (int stage = 1; stage < kTeams; ++stage) next_stage();
      continue;
    }
    Paths<Semiring> paths;
    paths.load(p, seat, seat.first_arc);
    next_stage();
    // Or the compiler moves what follows into the stage before, which is the longer.
    asm volatile("" : "+r"(seat.own), "+r"(seat.first_arc), "+r"(upcoming.shape), "+r"(upcoming.first_node));
    ask_ahead(p, seat, seat.first_arc);
    prefetch_arc_end(sweep, seat.own + kAhead);
    const bool crowded =
        __any_sync(kAllLanes, seat.lanes == kWideLanes && seat.first_arc + kWarpArcs < seat.arc_end);
    const int32_t node = seat.own > 0 && (thread & (seat.lanes - 1)) == 0 ? sweep.nodes.begin + seat.own : -1;
    paths.decode(p, seat, window);
    const Place place = Place::of(window, node & (kWindow - 1));
    look_ahead(round);

    next_stage();
    const Weight weight = sum_node<kHopper>(p, seat, crowded, paths, window);
    if (node >= 0) place.write(weight);
    next_stage();
    p.nodes.set(node, weight);
  }
  for (int stage = team + 1; stage < kTeams; ++stage) next_stage();
}

}  // namespace

void sweep(const SweepParams& params, Queue queue) {
  dispatch_semiring(params.semiring, params.float64, [&]<class Semiring>(Semiring) {
    constexpr bool kQuick =
        std::is_same_v<Semiring, LogSemiring<float>> || std::is_same_v<Semiring, ExpectationSemiring<float>>;
    const Grid grid{params.count(), kTeams * kRoundLanes};
    if constexpr (kQuick) {
      launch(use_hopper_paths() ? sweep_kernel<Quick<Semiring>, true> : sweep_kernel<Quick<Semiring>>, grid,
             queue, params);
    } else {
      launch(sweep_kernel<Semiring>, grid, queue, params);
    }
  });
}

}  // namespace torchext::lattice
