// A block takes a whole sweep. Its time is the number of rounds times the latency of one, so a round must
// do nothing but arithmetic:
//  - The newest node weights stay in shared memory.
//  - The block is several teams of kRoundLanes threads, which take the rounds in turn. While the others
//    compute, a team finds its next round's nodes and loads their arcs, none of which depends on the
//    recursion.
#include <cub/util_type.cuh>

#include "core/cuda.cuh"
#include "lattice/sweep/sweep.h"

namespace torchext::lattice {
namespace {

// A turn has four stages: fetch the arc ranges, fetch the arcs, decode them, compute.
constexpr int kTeams = 4;
// Arcs in decoders' lattices seldom reach further back than this many nodes.
constexpr int kWindow = 2048;
// A team reads older nodes while the round before its own is computed, so that round must be in the window.
static_assert(kWindow >= 2 * kRoundLanes);

struct Round {
  int32_t first_node = 0;
  int32_t shape = 0;
};

// A thread's place in a round. Its arcs are first_arc, first_arc + lanes, ... below arc_end.
struct Seat {
  int32_t node = -1;
  int32_t lanes = 1;       // that share the node
  int32_t warp_lanes = 0;  // the most that any node in this warp has; 0 if the warp is idle
  Range stored{};          // the node's arcs, not yet checked
  uint32_t first_arc = 0;
  uint32_t arc_end = 0;
  int32_t oldest = 0;  // the first node that is still in the window
};

__device__ __forceinline__ Seat take_seat(const SweepParams& p, const Round& round, int thread) {
  const RoundShape shape = RoundShape::unpack(round.shape);
  const int medium_begin = shape.wide * kWideLanes;
  const int narrow_begin = medium_begin + (shape.medium * kMediumLanes);
  const auto lanes_at = [&](int lane) {
    if (lane >= narrow_begin) return lane < shape.lanes() ? 1 : 0;
    return lane < medium_begin ? kWideLanes : kMediumLanes;
  };
  // The round overwrites up to kRoundLanes of the window's oldest entries while it reads.
  constexpr int kKept = kWindow - kRoundLanes;
  Seat seat{.warp_lanes = lanes_at(thread & -kWarpSize), .oldest = larger(round.first_node, kKept) - kKept};
  if (thread >= shape.lanes()) return seat;
  seat.lanes = lanes_at(thread);
  const int rank = (smaller(thread, medium_begin) / kWideLanes) +
                   ((clamped(thread, medium_begin, narrow_begin) - medium_begin) / kMediumLanes) +
                   larger(thread - narrow_begin, 0);
  seat.node = static_cast<int32_t>(static_cast<uint32_t>(round.first_node) + rank);
  seat.stored = {p.node_arcs.ends[seat.node - 1], p.node_arcs.ends[seat.node]};
  return seat;
}

// A stage of its own, so that nothing waits for the loads above.
__device__ __forceinline__ void find_arcs(const SweepParams& p, Seat& seat, int thread) {
  seat.arc_end = clamped(seat.stored.end, 0, p.arcs.arcs.size);
  seat.first_arc = larger(seat.stored.begin, 0) + (thread & (seat.lanes - 1));
}

// kArcsPerLane paths into a node, complete but for the weights that are still to come from the window.
template <class Semiring>
struct Paths {
  Arc arcs[kArcsPerLane];
  Weight weights[kArcsPerLane];
  int32_t places[kArcsPerLane];  // in the window, whose last entry stays Weight{}

  __device__ __forceinline__ void load(const SweepParams& p, const Seat& seat, uint32_t first) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      const uint32_t index = first + (k * seat.lanes);
      arcs[k] = {};
      if (index < seat.arc_end) arcs[k] = p.arcs.arcs.data[index];
    }
  }

  __device__ __forceinline__ void decode(const SweepParams& p, const Seat& seat) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) {
      const int32_t node = arcs[k].node;
      weights[k] = p.arcs.weight(arcs[k]);
      places[k] = node >= seat.oldest ? node & (kWindow - 1) : kWindow;
      if (node >= 0 && node < seat.oldest) weights[k] = Semiring::extend(p.nodes[node], weights[k]);
    }
  }

  __device__ __forceinline__ void complete(const Weight* window) {
#pragma unroll
    for (int k = 0; k < kArcsPerLane; ++k) weights[k] = Semiring::extend(window[places[k]], weights[k]);
  }

  static_assert(kArcsPerLane == 4);
  __device__ __forceinline__ Weight best() const {
    return Semiring::better(Semiring::better(weights[0], weights[1]),
                            Semiring::better(weights[2], weights[3]));
  }
  __device__ __forceinline__ typename Semiring::Share shares(const Weight& peak) const {
    return (Semiring::share(weights[0], peak) + Semiring::share(weights[1], peak)) +
           (Semiring::share(weights[2], peak) + Semiring::share(weights[3], peak));
  }
};

// Combines the values of the lanes that share a node. Every lane of the warp must call it.
template <class T, class Combine>
__device__ __forceinline__ T across_lanes(T value, const Seat& seat, const Combine& combine) {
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
__device__ __forceinline__ Weight sum_node(const SweepParams& p, const Seat& seat, Paths<Semiring>& paths,
                                           const Weight* window) {
  using Share = typename Semiring::Share;
  const auto better = [](const Weight& a, const Weight& b) { return Semiring::better(a, b); };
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
    for_all(seat.first_arc + kWarpArcs, [&] { peak = better(peak, paths.best()); });
    peak = across_lanes(peak, seat, better);
    if constexpr (kSums) for_all(seat.first_arc, [&] { sum = sum + paths.shares(peak); });
  } else {
    peak = across_lanes(paths.best(), seat, better);
    sum = paths.shares(peak);
  }
  if constexpr (kSums) sum = across_lanes(sum, seat, plus);
  return Semiring::finish(peak, sum);
}

// Teams meet here from different stages, which __syncthreads() does not allow.
__device__ __forceinline__ void next_stage() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <class Semiring>
__global__ void __launch_bounds__(kTeams* kRoundLanes, 1)
    sweep_kernel(const __grid_constant__ SweepParams p) {
  __shared__ cub::Uninitialized<Weight[kWindow + 1]> storage;
  Weight* window = storage.Alias();
  const Sweep sweep = p[static_cast<int32_t>(blockIdx.x)];
  if (sweep.nodes.size() == 0) return;
  const auto team = static_cast<int>(threadIdx.x / kRoundLanes);
  const auto thread = static_cast<int>(threadIdx.x % kRoundLanes);
  if (threadIdx.x == 0) {
    window[kWindow] = window[sweep.nodes.begin & (kWindow - 1)] = {};
    p.nodes.set(sweep.nodes.begin, {});
  }

  const auto load_round = [&](int32_t round) {
    return round < sweep.rounds.end ? Round{p.rounds.first_node[round], p.rounds.shape[round]} : Round{};
  };
  Round upcoming = load_round(sweep.rounds.begin + team);
  // Each team runs one stage behind the one before, and all pass the same number of barriers.
  for (int stage = 0; stage < team; ++stage) next_stage();
  for (int32_t first = sweep.rounds.begin; first < sweep.rounds.end; first += kTeams) {
    Seat seat = take_seat(p, upcoming, thread);
    upcoming = load_round(first + kTeams + team);
    next_stage();
    Paths<Semiring> paths;
    find_arcs(p, seat, thread);
    if (seat.warp_lanes > 0) paths.load(p, seat, seat.first_arc);
    next_stage();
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
    launch(sweep_kernel<Semiring>, {params.count(), kTeams * kRoundLanes}, queue, params);
  });
}

}  // namespace torchext::lattice
