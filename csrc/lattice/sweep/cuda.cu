// A block takes a whole sweep. Its time is the number of rounds times the latency of one, so a round must
// do nothing but arithmetic:
//  - The newest node weights stay in shared memory.
//  - The block is several teams of kRoundLanes threads, which take the rounds in turn. While the others
//    compute, a team finds its next round's nodes and loads their arcs, none of which depends on the
//    recursion.
#include <numbers>

#include "core/cuda.cuh"
#include "lattice/sweep/sweep.h"

namespace torchext::lattice {
namespace {

// A turn has three stages: fetch the arcs; decode them, and fetch the next turn's arc ranges; compute.
constexpr int kTeams = 3;
// A stage is too short for a trip to memory, so what lies this many arcs or nodes ahead is asked into L2.
constexpr uint32_t kAhead = kArcsPerLane * kRoundLanes;
// Arcs in decoders' lattices seldom reach further back than this many nodes.
constexpr int kWindow = 2048;
// A team reads older nodes while the round before its own is computed, so that round must be in the window.
static_assert(kWindow >= 2 * kRoundLanes);

TORCHEXT_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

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
  int32_t node = -1;
  int32_t lanes = 1;        // that share the node
  int32_t warp_lanes = 0;   // the most that any node in this warp has; 0 if the warp is idle
  uint64_t stored[2] = {};  // where the node's arcs begin and end, not yet decoded
  uint32_t first_arc = 0;
  uint32_t arc_end = 0;
  int32_t oldest = 0;  // the first node that is still in the window
};

TORCHEXT_DEVICE Seat take_seat(const Sweep& sweep, const Round& round, int thread) {
  const RoundShape shape = RoundShape::unpack(round.shape);
  const int medium_begin = shape.wide * kWideLanes;
  const int narrow_begin = medium_begin + (shape.medium * kMediumLanes);
  const auto lanes_at = [&](int lane) {
    if (lane >= narrow_begin) return lane < shape.lanes() ? 1 : 0;
    return lane < medium_begin ? kWideLanes : kMediumLanes;
  };
  if ((thread & -kWarpSize) >= shape.lanes()) return {};
  // The round overwrites up to kRoundLanes of the window's oldest entries while it reads.
  constexpr int kKept = kWindow - kRoundLanes;
  const auto first_node = static_cast<int32_t>(static_cast<uint32_t>(round.first_node) + sweep.nodes.begin);
  Seat seat{.warp_lanes = lanes_at(thread & -kWarpSize), .oldest = larger(first_node, kKept) - kKept};
  if (thread >= shape.lanes()) return seat;
  seat.lanes = lanes_at(thread);
  const int rank = (smaller(thread, medium_begin) / kWideLanes) +
                   ((clamped(thread, medium_begin, narrow_begin) - medium_begin) / kMediumLanes) +
                   larger(thread - narrow_begin, 0);
  const auto own = static_cast<int32_t>(static_cast<uint32_t>(round.first_node) + rank);
  if (own < 1 || own >= sweep.nodes.size()) return seat;
  seat.node = sweep.nodes.begin + own;
  seat.stored[0] = sweep.arc_ends.fetch(own - 1);
  seat.stored[1] = sweep.arc_ends.fetch(own);
  return seat;
}

TORCHEXT_DEVICE void prefetch_arc(const SweepParams& p, const Sweep& sweep, uint32_t arc) {
  if (arc < static_cast<uint32_t>(sweep.arcs.end)) prefetch(p.arcs.arcs.data + arc);
}

TORCHEXT_DEVICE void prefetch_arc_end(const Sweep& sweep, uint32_t node) {
  const Column& ends = sweep.arc_ends;
  if (node < static_cast<uint32_t>(ends.size)) prefetch(ends.words + (uint64_t{ends.bits} * node / 32));
}

TORCHEXT_DEVICE void look_ahead(const SweepParams& p, const Sweep& sweep, const Seat& seat) {
#pragma unroll
  for (int k = 0; k < kArcsPerLane; ++k) {
    const uint32_t arc = seat.first_arc + (k * seat.lanes);
    if (arc < seat.arc_end) prefetch_arc(p, sweep, arc + kAhead);
  }
  if (seat.node >= 0) prefetch_arc_end(sweep, seat.node - sweep.nodes.begin + kAhead);
}

// A stage of its own, so that nothing waits for the loads above.
TORCHEXT_DEVICE void find_arcs(const Sweep& sweep, Seat& seat, int thread) {
  if (seat.node < 0) return;
  const int32_t own = seat.node - sweep.nodes.begin;
  seat.first_arc = sweep.arc_at(sweep.arc_ends.decode(seat.stored[0], own - 1)) + (thread & (seat.lanes - 1));
  seat.arc_end = sweep.arc_at(sweep.arc_ends.decode(seat.stored[1], own));
}

// kArcsPerLane paths into a node, complete but for the weights that are still to come from the window.
template <class Semiring>
struct Paths {
  Arc arcs[kArcsPerLane];
  Weight weights[kArcsPerLane];
  int32_t places[kArcsPerLane];  // in the window, whose last entry stays Weight{}

  TORCHEXT_DEVICE void load(const SweepParams& p, const Seat& seat, uint32_t first) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      const uint32_t index = first + (k * seat.lanes);
      arcs[k] = {};
      if (index < seat.arc_end) arcs[k] = p.arcs.arcs.data[index];
    }
  }

  TORCHEXT_DEVICE void decode(const SweepParams& p, const Seat& seat) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      const int32_t node = arcs[k].node;
      weights[k] = p.arcs.weight(arcs[k]);
      places[k] = node >= seat.oldest ? node & (kWindow - 1) : kWindow;
      if (node >= 0 && node < seat.oldest) weights[k] = Semiring::extend(p.nodes[node], weights[k]);
    }
  }

  TORCHEXT_DEVICE void complete(const Weight* window) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) weights[k] = Semiring::extend(window[places[k]], weights[k]);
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

template <class Semiring>
TORCHEXT_DEVICE Weight sum_node(const SweepParams& p, const Seat& seat, Paths<Semiring>& paths,
                                const Weight* window) {
  using Share = typename Semiring::Share;
  const auto plus = [](const Share& a, const Share& b) { return a + b; };
  constexpr bool kSums = !std::is_same_v<Semiring, TropicalSemiring>;
  Weight peak;
  Share sum{};
  paths.complete(window);
  // The rare node with more arcs than its warp holds reads them again for each pass.
  constexpr uint32_t kWarpArcs = kArcsPerLane * kWideLanes;
  if (seat.warp_lanes == kWideLanes && __any_sync(kAllLanes, seat.first_arc + kWarpArcs < seat.arc_end)) {
    const auto for_all = [&](uint32_t first, const auto& visit) {
#pragma unroll 1
      for (; first < seat.arc_end; first += kWarpArcs) {
        paths.load(p, seat, first);
        paths.decode(p, seat);
        paths.complete(window);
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
  if constexpr (kSums) sum = across_seat(sum, seat, plus);
  return Semiring::finish(peak, sum);
}

// Teams meet here from different stages, which __syncthreads() does not allow.
TORCHEXT_DEVICE void next_stage() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <class Semiring>
__global__ void __launch_bounds__(kTeams* kRoundLanes, 1)
    sweep_kernel(const __grid_constant__ SweepParams p) {
  __shared__ Uninitialized<Weight[kWindow + 1]> storage;
  Weight* window = storage.get();
  const Sweep sweep = p[static_cast<int32_t>(blockIdx.x)];
  if (sweep.nodes.size() == 0) return;
  const auto team = static_cast<int>(threadIdx.x / kRoundLanes);
  const auto thread = static_cast<int>(threadIdx.x % kRoundLanes);
  if (threadIdx.x == 0) {
    window[kWindow] = window[sweep.nodes.begin & (kWindow - 1)] = {};
    p.nodes.set(sweep.nodes.begin, {});
  }

  const auto load_round = [&](int32_t round) {
    return Round{sweep.round_first_nodes[round], sweep.round_shapes[round]};
  };
  for (uint32_t i = threadIdx.x; i < kAhead; i += blockDim.x) {
    prefetch_arc(p, sweep, sweep.arcs.begin + i);
    prefetch_arc_end(sweep, i);
  }
  Seat next = take_seat(sweep, load_round(team), thread);
  Round upcoming = load_round(kTeams + team);
  // Each team runs one stage behind the one before, and all pass the same number of barriers.
  for (int stage = 0; stage < team; ++stage) next_stage();
  for (int32_t first = 0; first < sweep.round_shapes.size; first += kTeams) {
    Seat seat = next;
    Paths<Semiring> paths;
    if (seat.warp_lanes > 0) {
      find_arcs(sweep, seat, thread);
      paths.load(p, seat, seat.first_arc);
      look_ahead(p, sweep, seat);
    }
    next_stage();
    next = take_seat(sweep, upcoming, thread);
    upcoming = load_round(first + (2 * kTeams) + team);
    if (seat.warp_lanes > 0) paths.decode(p, seat);
    next_stage();
    if (seat.warp_lanes > 0) {
      const Weight weight = sum_node(p, seat, paths, window);
      if (seat.node >= 0 && (thread & (seat.lanes - 1)) == 0) {
        window[seat.node & (kWindow - 1)] = weight;
        p.nodes.set(seat.node, weight);
      }
    }
    next_stage();
  }
  for (int stage = team + 1; stage < kTeams; ++stage) next_stage();
}

}  // namespace

void sweep(const SweepParams& params, Queue queue) {
  dispatch_semiring(params.semiring, params.float64, [&]<class Semiring>(Semiring) {
    constexpr bool kQuick =
        std::is_same_v<Semiring, LogSemiring<float>> || std::is_same_v<Semiring, ExpectationSemiring<float>>;
    auto* kernel = sweep_kernel<std::conditional_t<kQuick, Quick<Semiring>, Semiring>>;
    launch(kernel, {params.count(), kTeams * kRoundLanes}, queue, params);
  });
}

}  // namespace torchext::lattice
