// The joiner's logits on Hopper, which never reach global memory.
//
// A block takes tiles of 128 nodes. Each of its two warpgroups builds the hidden values of 64 in shared
// memory, multiplies them by 128 classes at a time with wgmma, and hands the logits to a *sink* while they
// are in registers. One more thread streams the weight through a ring of stages, by bulk copies.
//
// setup.py compiles this file for sm_90a alone, and defines TORCHEXT_HOPPER, if it builds for 9.0.
#include "transducer/joint/hopper.h"

#ifdef TORCHEXT_HOPPER
#include "parallel/log_sum_exp.h"
#include "transducer/joint/wgmma.cuh"
#endif

namespace torchext::transducer {

#ifdef TORCHEXT_HOPPER
namespace {

constexpr int kGroups = 2;
constexpr int kTileNodes = kGroups * kGroupNodes;
constexpr int kThreads = (kGroups * kGroupSize) + kWarpSize;

// wgmma gives a thread two rows, eight apart, and of every eight columns the pair 2 * quarter(). The weight's
// rows are dealt out so that these columns are whole octets of classes.
TORCHEXT_DEVICE int row_in_group(int which) {
  return static_cast<int>((threadIdx.x % kGroupSize / kWarpSize * 16) + (8 * which) + (lane_index() / 4));
}
TORCHEXT_DEVICE int quarter() { return lane_index() % 4; }
TORCHEXT_DEVICE int class_of_column(int column) {
  return (column / 32 * 32) + (column % 8 / 2 * kOctet) + (column % 32 / 8 * 2) + (column % 2);
}
// How far a thread's logit i is from its first, in classes.
TORCHEXT_DEVICE int beyond_first(int i) { return (i / kOctet * 32) + (i % kOctet); }

// One of a thread's two nodes. Beyond the list it repeats the last one, and writes nothing.
struct TileRow {
  int32_t row;  // in the list
  int32_t node;
  Spot spot;
  bool is_listed;
};

// values[index], by selections, so that the array stays in registers.
template <int kCount>
TORCHEXT_DEVICE float pick(const float (&values)[kCount], uint32_t index) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    float half[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) half[i] = index % 2 == 0 ? values[2 * i] : values[(2 * i) + 1];
    return pick(half, index / 2);
  }
}

// The forward pass's sink. Like the other, it has a State for each node, and absorb() takes a thread's logits
// of one node, whose first is of class `first`.
struct Summaries {
  struct State {
    int32_t label;
    OnlineSoftmax<float> softmax;
  };

  TORCHEXT_DEVICE static State begin(const Lattices& lattices, const TileRow& own) {
    return {lattices.label(own.spot), {}};
  }
  template <class T>
  TORCHEXT_DEVICE static void take_hidden(const TileRow& /*own*/, int /*unit*/, const Octet<T>& /*values*/) {}

  TORCHEXT_DEVICE static void absorb(const Lattices& lattices, const TileRow& own, State& state, int first,
                                     float (&logits)[kColumns]) {
    const auto keep = [&](int32_t token, float Node<float>::* field) {
      const auto beyond = static_cast<uint32_t>(token - first);
      const float logit = pick(logits, (beyond / 32 * kOctet) + (beyond % kOctet));
      if (own.is_listed && beyond < kTileClasses && beyond % 32 < kOctet)
        lattices.node<float>(own.node).*field = logit;
    };
    keep(state.label, &Node<float>::label);
    if (in_range(lattices.blank - first, kTileClasses)) keep(lattices.blank, &Node<float>::blank);
    if (first + kTileClasses > lattices.tokens) {
      const auto choice = [&](int i) { return first - lattices.tokens + beyond_first(i); };
      if (lattices.duration_count > 0 && own.is_listed) {
        float* durations = lattices.durations_of<float>(own.node);
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (static_cast<uint32_t>(choice(i)) < static_cast<uint32_t>(lattices.duration_count))
            durations[choice(i)] = logits[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        logits[i] = choice(i) < 0 ? logits[i] : -static_cast<float>(kInfinity);
    }
    state.softmax.raise_peak(peak_of(logits));
    state.softmax.sum += sum_under(state.softmax.peak, logits);
  }

  TORCHEXT_DEVICE static void end(const Lattices& lattices, const TileRow& own, State& state) {
    state.softmax.raise_peak(across_lanes(state.softmax.peak, Largest{}, 4));
    const float sum = across_lanes(state.softmax.sum, Add{}, 4);
    if (!own.is_listed || quarter() != 0) return;
    lattices.node<float>(own.node).peak = state.softmax.peak;
    lattices.node<float>(own.node).sum = sum;
  }
  TORCHEXT_DEVICE static void pad(int32_t /*filled*/) {}
};

// The backward pass's sink.
template <class T>
struct Gradients : ChunkOperands<T> {
  using State = RowGradient<float>;

  TORCHEXT_DEVICE State begin(const Lattices& lattices, const TileRow& own) const {
    return {lattices, {own.node, own.spot}, this->gradient};
  }
  TORCHEXT_DEVICE void take_hidden(const TileRow& own, int unit, const Octet<T>& values) const {
    if (own.is_listed && unit < this->size) values.store(hidden_row(own.row) + unit);
  }

  TORCHEXT_DEVICE void absorb(const Lattices& lattices, const TileRow& own, const State& state, int first,
                              float (&logits)[kColumns]) const {
    const auto lessen = [&](int32_t token, float posterior) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (token - first == beyond_first(i)) logits[i] -= posterior;
      }
    };
#pragma unroll
    for (float& logit : logits) logit = state.share(logit);
    lessen(state.label, state.node.label);
    if (in_range(lattices.blank - first, kTileClasses)) lessen(lattices.blank, state.node.blank);
#pragma unroll
    for (float& logit : logits) logit *= state.factor;
    if (first + kTileClasses > lattices.tokens) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const int column = first + beyond_first(i);
        if (column >= lattices.tokens) logits[i] = state.extra(lattices, own.node, column);
      }
    }
#pragma unroll
    for (int i = 0; i < kColumns; i += kOctet) {
      float values[kOctet];
#pragma unroll
      for (int e = 0; e < kOctet; ++e) values[e] = logits[i + e];
      const int column = first + beyond_first(i);
      if (own.is_listed && column < this->gradient.width)
        Octet<T>::rounded(values).store(gradient_row(own.row) + column);
    }
  }

  TORCHEXT_DEVICE void end(const Lattices& /*lattices*/, const TileRow& own, State& /*state*/) const {
    if (own.is_listed && quarter() == 0 && this->has_ones)
      Octet<T>::rounded({1}).store(hidden_row(own.row) + this->size);
  }

  // All warpgroups of the grid clear the rows beyond the list.
  TORCHEXT_DEVICE void pad(int32_t filled) const {
    constexpr int64_t kWorkers = kGroups * kGroupSize;
    const auto clear = [&](T* from, T* to) {
      for (int64_t i = ((blockIdx.x * kWorkers) + threadIdx.x) * kOctet; i < to - from;
           i += gridDim.x * kWorkers * kOctet) {
        Octet<T>{}.store(from + i);
      }
    };
    clear(hidden_row(filled), hidden_row(this->rows));
    clear(gradient_row(filled), gradient_row(this->rows));
  }

  TORCHEXT_DEVICE T* hidden_row(int64_t row) const { return this->hidden + (row * this->pitch); }
  TORCHEXT_DEVICE T* gradient_row(int64_t row) const {
    return static_cast<T*>(this->gradient.data) + (row * this->gradient.width);
  }
};

// The four threads that hold a row's logits also build its hidden values, each two octets of every panel. Odd
// rows take theirs in the other order, so that their stores fall into other banks.
template <class T>
class PanelBuilder {
 public:
  TORCHEXT_DEVICE PanelBuilder(const Lattices& lattices, const Hidden<T>& hidden, const TileRow (&rows)[2])
      : hidden_(hidden), rows_(rows) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      encoded_[which] = hidden.encoded + hidden.encoded_row(lattices, rows[which].spot);
      predicted_[which] = hidden.predicted + hidden.predicted_row(lattices, rows[which].spot);
      keys_[which] = hidden.dropout.key(rows[which].spot);
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) fetch(0, n);
  }

  // Panels come in order, since each fetches the next one's inputs.
  template <class Sink>
  TORCHEXT_DEVICE void build(int panel, unsigned char* to, const Sink& sink) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const Octet<T> a = a_[n];
      const Octet<T> b = b_[n];
      fetch(panel + 1, n);
      const Octet<T> values = hidden_.values(a, b, keys_[n / 2], unit(panel, n));
      const int row = row_in_group(n / 2);
      *reinterpret_cast<uint4*>(to + (row * kRowBytes) + ((octet(n) ^ (row % 8)) * 16)) = {
          values.words[0], values.words[1], values.words[2], values.words[3]};
      sink.take_hidden(rows_[n / 2], unit(panel, n), values);
    }
  }

 private:
  TORCHEXT_DEVICE static int octet(int n) { return quarter() + (4 * ((n ^ row_in_group(0)) % 2)); }
  TORCHEXT_DEVICE static int unit(int panel, int n) { return (panel * kPanelDepth) + (octet(n) * kOctet); }

  TORCHEXT_DEVICE void fetch(int panel, int n) {
    a_[n] = b_[n] = {};
    if (unit(panel, n) >= hidden_.size) return;
    a_[n].load(encoded_[n / 2] + unit(panel, n));
    b_[n].load(predicted_[n / 2] + unit(panel, n));
  }

  const Hidden<T>& hidden_;
  const TileRow (&rows_)[2];
  const T* encoded_[2];
  const T* predicted_[2];
  uint64_t keys_[2];
  Octet<T> a_[4];
  Octet<T> b_[4];
};

// A warpgroup's shared memory, and its place in the ring.
struct Group {
  int number;
  unsigned char* panels;
  uint32_t stages;
  Ring& ring;
  Turn turn;

  // Multiplies by the next tile of classes. prepare(panel) runs while the panel before is multiplied.
  template <class T, class Prepare>
  TORCHEXT_DEVICE void multiply(const HopperJoiner<T>& joiner, float (&sums)[2 * kColumns],
                                const Prepare& prepare) {
    int earlier = 0;
    for (int panel = 0; panel < joiner.panels; ++panel) {
      prepare(panel);
      ring.full[turn.stage].wait(turn.parity);
      start_product<T>(sums, shared_address(panels) + (panel * kHiddenPanelBytes),
                       stages + (turn.stage * kStageBytes), panel > 0);
      await_products<1>();
      if (panel > 0 && lane_index() == 0) ring.empty[earlier].arrive();
      earlier = turn.stage;
      turn.advance(joiner.stages);
    }
    await_products<0>();
    if (lane_index() == 0) ring.empty[earlier].arrive();
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // no use may move ahead of the wait
  }
};

template <class T, class Sink>
TORCHEXT_DEVICE void take_tile(const HopperJoiner<T>& joiner, const Sink& sink, const TileRow (&rows)[2],
                               Group& group) {
  const Lattices& lattices = joiner.lattices;
  typename Sink::State states[2] = {sink.begin(lattices, rows[0]), sink.begin(lattices, rows[1])};
  float sums[2 * kColumns] = {};
  PanelBuilder<T> builder(lattices, joiner.hidden, rows);
  meet_group(group.number);  // the last tile's products have read the panels
  group.multiply(joiner, sums, [&](int panel) {
    builder.build(panel, group.panels + (panel * kHiddenPanelBytes), sink);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    meet_group(group.number);
  });
  for (int tile = 0; tile < joiner.class_tiles; ++tile) {
    const int first = (tile * kTileClasses) + (quarter() * kOctet);
    Octet<float> bias[kColumns / kOctet];
#pragma unroll
    for (int i = 0; i < kColumns; i += kOctet) bias[i / kOctet].load(joiner.bias + first + beyond_first(i));
    if (tile > 0) group.multiply(joiner, sums, [](int /*panel*/) {});
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      float logits[kColumns];
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        logits[i] = sums[(i / 2 * 4) + (2 * which) + (i % 2)] + bias[i / kOctet][i % kOctet];
      sink.absorb(lattices, rows[which], states[which], first, logits);
    }
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) sink.end(lattices, rows[which], states[which]);
}

template <class T, class Sink>
__global__ void __launch_bounds__(kThreads, 1)
    joiner_kernel(const __grid_constant__ HopperJoiner<T> joiner, const __grid_constant__ NodeList list,
                  const __grid_constant__ Sink sink) {
  extern __shared__ unsigned char memory[];
  __shared__ Ring ring;
  unsigned char* panels =
      memory + ((kPanelAlignment - (shared_address(memory) % kPanelAlignment)) % kPanelAlignment);
  const uint32_t stages = shared_address(panels) + (kGroups * joiner.panels * kHiddenPanelBytes);
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < joiner.stages; ++stage) {
      ring.full[stage].expect_arrivals(1);
      ring.empty[stage].expect_arrivals(kGroups * kGroupSize / kWarpSize);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  const int32_t count = list.filled();
  const int64_t start = int64_t{blockIdx.x} * kTileNodes;
  const int64_t step = int64_t{gridDim.x} * kTileNodes;
  // The shuffle tells the compiler that the number is the same throughout a warp.
  const int number = broadcast(static_cast<int>(threadIdx.x / kGroupSize), 0);
  if (number < kGroups) {
    Group group{number, panels + (number * joiner.panels * kHiddenPanelBytes), stages, ring, {}};
    for (int64_t first = start; first < count; first += step) {
      TileRow rows[2];
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const int64_t wanted = first + (number * kGroupNodes) + row_in_group(which);
        const auto row = static_cast<int32_t>(smaller<int64_t>(wanted, count - 1));
        const int32_t node = list.node(row);
        rows[which] = {row, node, joiner.lattices.spot(node), wanted < count};
      }
      take_tile(joiner, sink, rows, group);
    }
    sink.pad(count);
  } else if (lane_index() == 0) {
    Turn turn;
    for (int64_t first = start; first < count; first += step) {
      for (int n = 0; n < joiner.class_tiles * joiner.panels; ++n) {
        ring.empty[turn.stage].wait(turn.parity ^ 1U);
        ring.full[turn.stage].copy_stage(stages + (turn.stage * kStageBytes),
                                         joiner.weight + (int64_t{n} * kStageBytes / sizeof(T)));
        turn.advance(joiner.stages);
      }
    }
  }
}

int64_t bytes_before_stages(int64_t panels) {
  return kPanelAlignment + (kGroups * panels * kHiddenPanelBytes);
}

template <class T, class Sink>
void run(const HopperJoiner<T>& joiner, const NodeList& list, const Sink& sink, Queue queue) {
  const int64_t blocks = smaller<int64_t>(divide_up(list.most, kTileNodes), current_device().multiprocessors);
  const auto bytes = static_cast<size_t>(bytes_before_stages(joiner.panels) + (joiner.stages * kStageBytes));
  launch(joiner_kernel<T, Sink>, {blocks, kThreads, bytes}, queue, joiner, list, sink);
}

template <class T>
void pack_stages(Workspace& work, const Joiner& given, HopperJoiner<T>& joiner) {
  const Reals from = given.weight;
  const Reals given_bias = given.bias;
  const int panels = joiner.panels;
  const int64_t classes = int64_t{joiner.class_tiles} * kTileClasses;
  T* weight = work.allocate<T>(classes * panels * kPanelDepth);
  float* bias = work.allocate<float>(classes);
  for_each(
      TORCHEXT_LAMBDA(int64_t i) {
        const int64_t stage = i / (kTileClasses * kPanelDepth);
        const auto column = static_cast<int>(i / kPanelDepth % kTileClasses);
        const int64_t row = (stage / panels * kTileClasses) + class_of_column(column);
        const int64_t unit = (stage % panels * kPanelDepth) + ((i % kPanelDepth) ^ (column % 8 * kOctet));
        const bool is_class = row < from.sizes[0];
        weight[i] = static_cast<float>(is_class && unit < from.sizes[1] ? from(row, unit) : 0.0);
        if (unit == 0) bias[row] = static_cast<float>(is_class && given_bias.given ? given_bias(row) : 0.0);
      },
      classes * panels * kPanelDepth, work.queue());
  joiner.weight = weight;
  joiner.bias = bias;
}

}  // namespace

template <class T>
std::optional<HopperJoiner<T>> HopperJoiner<T>::make(Workspace& work, const Lattices& lattices,
                                                     const Joiner& given, const Hidden<T>& hidden) {
  if (current_device().capability != 90 || !use_hopper_paths()) return {};
  const int64_t panels = divide_up(hidden.size, kPanelDepth);
  const int64_t room = limits_of(joiner_kernel<T, Summaries>).shared_bytes - bytes_before_stages(panels);
  const int64_t stages = smaller<int64_t>(room / kStageBytes, kMostStages);
  if (stages < 2) return {};
  HopperJoiner joiner{lattices, hidden, static_cast<int>(divide_up(lattices.classes(), kTileClasses)),
                      static_cast<int>(panels), static_cast<int>(stages)};
  pack_stages(work, given, joiner);
  return joiner;
}

template <class T>
void HopperJoiner<T>::summarise(const NodeList& list, Queue queue) const {
  run(*this, list, Summaries{}, queue);
}

template <class T>
void HopperJoiner<T>::differentiate(const NodeList& list, const ChunkOperands<T>& out, Queue queue) const {
  run(*this, list, Gradients<T>{out}, queue);
}

#else

template <class T>
std::optional<HopperJoiner<T>> HopperJoiner<T>::make(Workspace&, const Lattices&, const Joiner&,
                                                     const Hidden<T>&) {
  return {};
}
template <class T>
void HopperJoiner<T>::summarise(const NodeList&, Queue) const {}
template <class T>
void HopperJoiner<T>::differentiate(const NodeList&, const ChunkOperands<T>&, Queue) const {}

#endif

template struct HopperJoiner<Half>;
template struct HopperJoiner<BFloat16>;

}  // namespace torchext::transducer
