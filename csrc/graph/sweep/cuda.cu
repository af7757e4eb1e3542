// A team is a block. A few lanes share each list, and a whole warp takes the lists that are far longer.
#include <bit>

#include "graph/sweep/signal.h"
#include "graph/sweep/small.cuh"
#include "graph/sweep/sweep.h"
#include "parallel/team.cuh"

namespace torchext::graph {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kSignalThreads = 256;
constexpr int kSmallSignalArcs = 4096;
// A list is long if its own lanes would each get more entries than this.
constexpr int kLongList = 16;

struct BlockShape {
  int lanes = 1;  // for each list
  int buffers[2] = {};
  int shared_bytes = 0;
};

constexpr Meeting kOrder = Meeting::kNearestFirst;
using SumTeam = TeamOf<sizeof(RunningSum<ExpectationSemiring<double>>)>;

// Enough of a team for the signal.
struct ListSums {
  int lanes;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int threads() { return static_cast<int>(blockDim.x); }

  template <class RangeOf, class Part, class Store>
  __device__ void sum_lists(int32_t count, const RangeOf& range, const Part& part, const Store& store) const {
    const int shift = __ffs(lanes) - 1;
    const int lane = lane_index();
    for (int32_t first = (thread() - lane) >> shift; first < count; first += threads() >> shift) {
      const int32_t list = first + (lane >> shift);
      const bool leads = list < count && (lane & (lanes - 1)) == 0;
      const Range own = list < count ? range(list) : Range{};
      const bool is_long = own.size() > kLongList * lanes;
      const auto sum =
          across_lanes<kOrder>(part(list, is_long ? Range{} : own, lane & (lanes - 1), lanes), Add{}, lanes);
      if (leads && !is_long) store(list, sum);
      for (unsigned left = __ballot_sync(kAllLanes, leads && is_long); left != 0; left &= left - 1) {
        const int32_t other = first + ((__ffs(static_cast<int>(left)) - 1) >> shift);
        const auto whole = across_lanes<kOrder>(part(other, range(other), lane, kWarpSize), Add{});
        if (lane == 0) store(other, whole);
      }
    }
  }
};

struct Block : ListSums {
  BlockShape shape;
  double* shared;
  SumTeam team;

  template <class Visit>
  __device__ void for_each(int32_t count, const Visit& visit) const {
    for (int32_t i = thread(); i < count; i += threads()) visit(i);
  }

  template <class Test>
  __device__ bool any(int32_t count, const Test& test) const {
    bool found = false;
    for_each(count, [&](int32_t i) { found |= test(i); });
    return __syncthreads_or(found ? 1 : 0) != 0;
  }

  template <class Part>
  __device__ auto sum_all(const Part& part) {
    return team.reduce<kOrder>(part(thread(), threads()), {}, Add{});
  }

  __device__ double* buffer(int which, int64_t count) const {
    return count > 0 && count <= shape.buffers[which] ? shared + (which == 0 ? 0 : shape.buffers[0])
                                                      : nullptr;
  }
  __device__ static void sync() { __syncthreads(); }

  template <class Semiring>
  __device__ bool shortcut(const Trellis& trellis, int32_t item, bool forward, int32_t length) const {
    return SmallGraph(trellis, item, forward, shared, shape.shared_bytes).sweep<Semiring>(length);
  }
};

template <class Semiring>
__global__ void __launch_bounds__(kMostThreads)
    sweep_kernel(const __grid_constant__ SweepParams p, BlockShape shape) {
  extern __shared__ double shared[];  // NOLINT(bugprone-dynamic-static-initializers)
  __shared__ SumTeam::Storage storage;
  Block block{{shape.lanes}, shape, shared, SumTeam(storage)};
  Sweep<Semiring, Block>(p, block, static_cast<int32_t>(blockIdx.x)).run();
}

template <class Real>
__global__ void __launch_bounds__(kSignalThreads)
    signal_kernel(const __grid_constant__ SignalParams p, ListSums team) {
  const auto frames = static_cast<uint32_t>(p.signal.rows.sizes[1]);
  add_frame_signal<Real>(p, team, static_cast<int32_t>(blockIdx.x / frames),
                         static_cast<int32_t>(blockIdx.x % frames));
}

// About four entries of an average list for each lane.
int lanes_for(int64_t entries, int64_t lists) {
  const int64_t wanted = clamped<int64_t>(entries / larger<int64_t>(4 * lists, 1), 1, kWarpSize);
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(wanted)));
}

}  // namespace

void sweep(const SweepParams& params, Queue queue) {
  const Graphs& graphs = params.trellis.graphs;
  if (params.trellis.totals.size == 0) return;
  BlockShape shape{lanes_for(graphs.arc_count(), graphs.state_count())};
  const int64_t mean_states = divide_up(graphs.state_count(), graphs.count());
  const int64_t mean_arcs = divide_up(graphs.arc_count(), graphs.count());
  // The graphs of a batch may be larger than their mean.
  const int64_t slack = graphs.count() == 1 ? 1 : 2;
  const int64_t wanted = larger(mean_states * shape.lanes, divide_up(slack * mean_arcs, kOwnArcs));
  const int64_t threads = clamped<int64_t>(divide_up(wanted, kWarpSize) * kWarpSize, 128, kMostThreads);

  // Half of the shared memory stays the L1 cache's.
  const int64_t room = current_device().most_shared_bytes / static_cast<int64_t>(2 * sizeof(double));
  const int64_t states = graphs.count() == 1 ? mean_states : smaller(slack * mean_states, room);
  const int64_t width = params.trellis.frames.scores.sizes[2];
  if (states <= room) shape.buffers[1] = static_cast<int>(states);
  if (width <= room - shape.buffers[1] && width * graphs.count() <= graphs.arc_count())
    shape.buffers[0] = static_cast<int>(width);

  int64_t doubles = shape.buffers[0] + shape.buffers[1];
  if (const int64_t most_arcs = threads * kOwnArcs; mean_arcs <= most_arcs) {
    const int64_t bytes = SmallGraph::bytes(slack * mean_states, most_arcs);
    doubles = larger(doubles, smaller(divide_up(bytes, sizeof(double)), room));
  }
  shape.shared_bytes = static_cast<int>(doubles * sizeof(double));

  const Grid grid{int64_t{params.trellis.item_count()} * params.directions, static_cast<int>(threads),
                  static_cast<size_t>(shape.shared_bytes)};
  dispatch_semiring(params.semiring, params.float64, [&]<class Semiring>(Semiring) {
    launch(sweep_kernel<Semiring>, grid, queue, params, shape);
  });
}

void add_signal(const SignalParams& params, Queue queue) {
  const Graphs& graphs = params.trellis.graphs;
  // In a small graph one list, such as the blank's, takes most of the time, and further warps would idle.
  const bool is_small = graphs.arc_count() <= int64_t{kSmallSignalArcs} * graphs.count();
  launch(params.signal.rows.dtype == DType::kFloat64 ? signal_kernel<double> : signal_kernel<float>,
         {params.trellis.item_count() * params.signal.rows.sizes[1], is_small ? kWarpSize : kSignalThreads},
         queue, params, ListSums{lanes_for(graphs.arc_count(), graphs.segment_pdf.size)});
}

}  // namespace torchext::graph
