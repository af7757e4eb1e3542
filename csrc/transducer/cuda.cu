#include "parallel/log_sum_exp.h"
#include "transducer/rows.h"
#include "transducer/sweep.h"

namespace torchext::transducer {
namespace {

constexpr int kMostSweepThreads = 1024;
constexpr int kMostChoiceLanes = 8;
constexpr int kAhead = 4;  // frames, by which a sweep fetches its scores early

// A block takes one direction of one item, an anti-diagonal at a time, through global memory. A team
// takes a node, and its members share out the durations.
template <class Real>
__global__ void __launch_bounds__(kMostSweepThreads) sweep_kernel(const __grid_constant__ Sweep sweep) {
  const auto item = static_cast<int32_t>(blockIdx.x / sweep.directions());
  const bool backward = blockIdx.x % sweep.directions() == 1;
  const Lengths lengths = sweep.lattices.lengths[item];
  const int64_t diagonals = lengths.frames == 0 ? 0 : int64_t{lengths.frames} + lengths.labels;
  for (int64_t diagonal = 0; diagonal < diagonals; ++diagonal) {
    const int64_t last = smaller<int64_t>(diagonal, lengths.labels);
    for (int64_t first = larger<int64_t>(diagonal - lengths.frames + 1, 0); first <= last;
         first += blockDim.y) {
      const int64_t u = first + Team::number();
      if (!__any_sync(kAllLanes, u <= last)) break;
      const Spot spot = Sweep::reached(lengths, backward,
                                       {item, static_cast<int32_t>(diagonal - u), static_cast<int32_t>(u)});
      ArcPair terms;
      if (u <= last) {
        const int32_t ahead = clamped(spot.frame + (backward ? -kAhead : kAhead), 0, lengths.frames - 1);
        const int32_t later = sweep.lattices.index({item, ahead, spot.position});
        prefetch(&sweep.lattices.node<Real>(later));
        if (!sweep.regular()) prefetch(sweep.lattices.durations_of<Real>(later));
        terms = sweep.terms<Real>(lengths, backward, spot, Team::member(), Team::threads());
      }
      const auto over_team = [](auto value, auto combine) {
        return across_lanes<Meeting::kNearestFirst>(value, combine, Team::threads());
      };
      const double shift = shift_for(over_team(fmax(terms.blank, terms.label), Largest{}));
      const Real sum = over_team(
          std::exp(static_cast<Real>(terms.blank - shift)) + std::exp(static_cast<Real>(terms.label - shift)),
          Add{});
      if (u <= last && Team::member() == 0) sweep.value(backward, spot) = shift + std::log(sum);
    }
    __syncthreads();
  }
  if (!backward && Team::member() == 0 && Team::number() == 0) sweep.finish<Real>(lengths, item);
}

// The same for a regular lattice in float32, with a thread for each position. What a node takes from the
// frame before stays in a register, what it takes from its neighbour passes through shared memory, and scores
// are loaded some steps ahead. So no step waits for global memory.
template <bool kBackward>
TORCHEXT_DEVICE void sweep_positions(const Sweep& sweep, int32_t item,
                                     double (&passed)[2][kMostSweepThreads + 1]) {
  const Lattices& lattices = sweep.lattices;
  const Lengths lengths = lattices.lengths[item];
  const auto thread = static_cast<int32_t>(threadIdx.x);
  double own = thread == 0 ? 0 : -kInfinity;
  if (lengths.frames > 0) {
    // A thread is at its frame step - thread. When idle, it reads a node all the same, to save a branch.
    const uint32_t frames = thread <= lengths.labels ? lengths.frames : 0;
    const Spot start = Sweep::reached(lengths, kBackward, {item, 0, smaller(thread, lengths.labels)});
    const int32_t first_index = lattices.index(start);
    const int32_t stride = (kBackward ? -1 : 1) * lattices.items * lattices.positions;
    const auto index_at = [&](uint32_t frame) {
      return first_index + (static_cast<int32_t>(frame < frames ? frame : 0) * stride);
    };
    float2 next[kAhead];
    const auto fetch = [&](uint32_t frame) {
#pragma unroll
      for (int k = 0; k < kAhead; ++k)
        next[k] = *reinterpret_cast<const float2*>(&lattices.node<float>(index_at(frame + k)).blank);
    };
    if (thread == 0) passed[0][0] = passed[1][0] = -kInfinity;
    fetch(-thread);
    for (uint32_t step = 0; step < static_cast<uint32_t>(lengths.frames + lengths.labels); step += kAhead) {
      const uint32_t first = step - thread;
      ArcPair arcs[kAhead];
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        const uint32_t frame = start.frame + (kBackward ? -(first + k) : first + k);
        arcs[k] = {next[k].x, next[k].y + sweep.delay_bonus(lengths, static_cast<int32_t>(frame))};
      }
      fetch(first + kAhead);
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        if (first + k < frames) {
          const double beside = passed[k % 2][thread];
          const double value = log_add<float>(kBackward ? extended(own, arcs[k].blank) : own,
                                              kBackward ? extended(beside, arcs[k].label) : beside);
          passed[(k + 1) % 2][thread + 1] = kBackward ? value : extended(value, arcs[k].label);
          own = kBackward ? value : extended(value, arcs[k].blank);
          (kBackward ? sweep.beta : sweep.alpha)[index_at(first + k)] = value;
        }
        __syncthreads();
      }
    }
  }
  if (!kBackward && thread == lengths.labels) sweep.totals[item] = own;
}

__global__ void __launch_bounds__(kMostSweepThreads)
    regular_sweep_kernel(const __grid_constant__ Sweep sweep) {
  __shared__ double passed[2][kMostSweepThreads + 1];
  const auto item = static_cast<int32_t>(blockIdx.x / sweep.directions());
  if (blockIdx.x % sweep.directions() == 1) {
    sweep_positions<true>(sweep, item, passed);
  } else {
    sweep_positions<false>(sweep, item, passed);
  }
}

constexpr int kRowThreads = 128;
constexpr int kLoads = 4;  // of 16 bytes, which a thread has in flight

// A row is an aligned body, which moves in packets, and an edge of single elements before and after it. Rows
// of an odd number of classes, such as 1,025, start at every alignment. A strided row is all edge.
struct RowCut {
  int32_t head;
  int32_t packets;
  int32_t body;
  int32_t edge;

  TORCHEXT_DEVICE RowCut(int32_t width, int32_t before_body, int32_t packet_size)
      : head(before_body),
        packets((width - head) / packet_size),
        body(packets * packet_size),
        edge(width - body) {}

  TORCHEXT_DEVICE int32_t edge_column(int32_t index) const { return index < head ? index : index + body; }
};

// A team of up to a warp takes a row. A thread has about `share` of its `width` elements.
Grid row_grid(const Rows& rows, int64_t width, int64_t share) {
  const int threads = team_size(clamped<int64_t>(width / share, 4, kWarpSize));
  return {divide_up(rows.count, kRowThreads / threads), threads, 0, kRowThreads / threads};
}

template <class T>
__global__ void __launch_bounds__(kRowThreads)
    summarise_kernel(const __grid_constant__ Lattices lattices, const __grid_constant__ Rows rows) {
  using Real = Wide<T>;
  constexpr int kSize = Packet<T>::kSize;
  constexpr auto kNothing = -static_cast<Real>(kInfinity);
  const int member = Team::member();
  const int threads = Team::threads();
  const Rows::Place place = rows.place(lattices, smaller<int64_t>(Team::index(), rows.count - 1));
  const bool valid =
      Team::index() < rows.count && place.node >= 0 && lattices.lengths[place.spot.item].has(place.spot);
  if (!__any_sync(kAllLanes, valid)) return;

  const T* row = static_cast<const T*>(rows.data) + place.offset;
  const auto logit = [&](int32_t column) { return static_cast<Real>(row[column * rows.strides[3]]); };
  const int32_t width = valid && lattices.normalise ? lattices.tokens : 0;
  const RowCut cut(width, rows.strides[3] == 1 ? unaligned_head(row, width) : width, kSize);
  // The first member picks the blank's logit, and the second the label's.
  const bool picks = valid && member < 2;
  const Real picked = picks ? logit(member == 0 ? lattices.blank : lattices.label(place.spot)) : 0;
  const Real first_of_edge[1] = {member < cut.edge ? logit(cut.edge_column(member)) : kNothing};

  OnlineSoftmax<Real> softmax;
  const auto add = [&](const auto& values) {
    softmax.raise_peak(peak_of(values));
    softmax.sum += sum_under(softmax.peak, values);
  };
  for (int32_t first = member; first < cut.packets; first += kLoads * threads) {
    Lanes<T, kSize> packets[kLoads];
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      const int32_t packet = first + (n * threads);
      packets[n].fill_others(0, kNothing);
      if (packet < cut.packets) packets[n].load(row + cut.head + (packet * kSize));
    }
    Real values[kLoads * kSize];
#pragma unroll
    for (int e = 0; e < kLoads * kSize; ++e) values[e] = packets[e / kSize][e % kSize];
    add(values);
  }
  add(first_of_edge);
#pragma unroll 1
  for (int32_t index = member + threads; index < cut.edge; index += threads) {
    const Real value[1] = {logit(cut.edge_column(index))};
    add(value);
  }
  softmax.raise_peak(across_lanes(softmax.peak, Largest{}, threads));
  softmax.sum = across_lanes(softmax.sum, Add{}, threads);
  const Real label = exchange(picked, 1);
  if (!valid) return;
  if (member == 0) lattices.node<Real>(place.node) = {softmax.peak, softmax.sum, picked, label};
#pragma unroll 1
  for (int choice = member; choice < lattices.duration_count; choice += threads) {
    lattices.durations_of<Real>(place.node)[choice] = logit(lattices.tokens + choice);
  }
}

// The team writes every token as a plain one, and then two members write the blank and the label again.
template <class T, class Out>
__global__ void __launch_bounds__(kRowThreads)
    differentiate_kernel(const __grid_constant__ Lattices lattices, const __grid_constant__ Rows rows,
                         const __grid_constant__ GradientRows out) {
  using Real = Wide<T>;
  constexpr int kSize = Packet<Out>::kSize;
  constexpr int kPackets = kLoads * sizeof(Out) / sizeof(T);
  if (Team::index() >= rows.count) return;
  const int member = Team::member();
  const int threads = Team::threads();
  const Rows::Place place = rows.place(lattices, Team::index());
  const RowGradient<Real> gradient(lattices, place, out);
  const T* row = static_cast<const T*>(rows.data) + place.offset;
  Out* to = static_cast<Out*>(out.data) + (Team::index() * out.width);

  const bool reads = gradient.has_softmax();
  const auto logit = [&](int32_t column) {
    return reads ? static_cast<Real>(row[column * rows.strides[3]]) : 0;
  };
  const auto head = static_cast<int32_t>(unaligned_head(to, lattices.tokens));
  const bool alike = !reads || Lanes<T, kSize>::fits(row + head, rows.strides[3]);
  const RowCut cut(lattices.tokens, alike ? head : lattices.tokens, kSize);
  const int32_t special = member == 0 ? lattices.blank : gradient.label;
  const Real special_logit = member < 2 ? logit(special) : 0;
  Real edge_logit = member < cut.edge ? logit(cut.edge_column(member)) : 0;

  if (reads) {
    for (int32_t first = member; first < cut.packets; first += kPackets * threads) {
      Lanes<T, kSize> packets[kPackets];
#pragma unroll
      for (int n = 0; n < kPackets; ++n) {
        const int32_t packet = first + (n * threads);
        if (packet < cut.packets) packets[n].load(row + cut.head + (packet * kSize));
      }
#pragma unroll
      for (int n = 0; n < kPackets; ++n) {
        const int32_t packet = first + (n * threads);
        Real values[kSize];
#pragma unroll
        for (int e = 0; e < kSize; ++e) values[e] = gradient.plain(packets[n][e]);
        if (packet < cut.packets) Lanes<Out, kSize>::rounded(values).store(to + cut.head + (packet * kSize));
      }
    }
  } else {
    for (int32_t packet = member; packet < cut.packets; packet += threads) {
      Lanes<Out, kSize>{}.store(to + cut.head + (packet * kSize));
    }
  }
#pragma unroll 1
  for (int32_t index = member; index < cut.edge; index += threads) {
    to[cut.edge_column(index)] = reads ? gradient.plain(edge_logit) : 0;
    if (index + threads < cut.edge) edge_logit = logit(cut.edge_column(index + threads));
  }
#pragma unroll 1
  for (int32_t column = lattices.tokens + member; column < out.width; column += threads) {
    to[column] = gradient.extra(lattices, place.node, column);
  }
  __syncwarp();
  if (member < 2 && gradient.has_mass()) to[special] = gradient.special(lattices, special, special_logit);
}

}  // namespace

void run_sweep(const Sweep& sweep, Queue queue) {
  const Lattices& lattices = sweep.lattices;
  const int64_t blocks = all_blocks(int64_t{lattices.items} * sweep.directions());
  const int members = team_size(smaller(sweep.choices(), kMostChoiceLanes));
  const auto threads = static_cast<int>(smaller<int64_t>(
      divide_up(int64_t{lattices.positions} * members, kWarpSize) * kWarpSize, kMostSweepThreads));
  if (sweep.regular() && lattices.positions <= threads && !lattices.float64) {
    launch(regular_sweep_kernel, {blocks, threads}, queue, sweep);
  } else {
    launch(lattices.float64 ? sweep_kernel<double> : sweep_kernel<float>,
           {blocks, members, 0, threads / members}, queue, sweep);
  }
}

void summarise(const Lattices& lattices, const Rows& rows, Queue queue) {
  dispatch_floating(rows.dtype, [&]<class T>() {
    // In half precision it is arithmetic that limits, and long shares spread a row's fixed cost.
    const Grid grid = row_grid(rows, lattices.normalise ? lattices.tokens : 0, sizeof(T) == 2 ? 128 : 32);
    launch(summarise_kernel<T>, grid, queue, lattices, rows);
  });
}

void differentiate(const Lattices& lattices, const Rows& rows, const GradientRows& out, Queue queue) {
  dispatch_floating(out.dtype, [&]<class Out>() {
    auto* kernel =
        rows.dtype == out.dtype ? differentiate_kernel<Out, Out> : differentiate_kernel<Wide<Out>, Out>;
    launch(kernel, row_grid(rows, lattices.tokens, int64_t{kLoads} * Packet<Out>::kSize), queue, lattices,
           rows, out);
  });
}

}  // namespace torchext::transducer
