// The joiner's logits on Hopper, which never reach global memory.
//
// A block takes tiles of 128 nodes, and its five warpgroups have three roles:
//
//   two builders      each write the hidden values of 64 nodes to shared memory, panel by panel
//   two multipliers   each multiply those by 128 classes at a time, and hand the logits to a *sink*
//   the fetcher       streams the weight through a ring of stages, by bulk copies
//
// A panel is rebuilt for the next tile as soon as the last classes have read it, so building overlaps the
// products.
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
constexpr int kThreads = ((2 * kGroups) + 1) * kGroupSize;
constexpr int kGroupWarps = kGroupSize / kWarpSize;
// Each thread starts with 96.
constexpr int kMultiplierRegisters = 136;
constexpr int kBuilderRegisters = 88;
constexpr int kFetcherRegisters = 32;

// wgmma gives a thread two rows, eight apart, and of every eight columns the pair 2 * quarter(). The weight's
// rows are dealt out so that these columns are whole octets of classes.
TORCHEXT_DEVICE int row_in_group(int which) {
  return static_cast<int>((threadIdx.x % kGroupSize / kWarpSize * 16) + (8 * which) + (lane_index() / 4));
}
TORCHEXT_DEVICE int quarter() { return lane_index() % 4; }
TORCHEXT_DEVICE int class_of_column(int column) {
  return (column / 32 * 32) + (column % 8 / 2 * kOctet) + (column % 32 / 8 * 2) + (column % 2);
}
// The class of a thread's first logit in a tile, and how far its logit i is from that.
TORCHEXT_DEVICE int first_class(int base) { return base + (quarter() * kOctet); }
TORCHEXT_DEVICE int beyond_first(int i) { return (i / kOctet * 32) + (i % kOctet); }

// One of a thread's two nodes. Beyond the list it repeats the last one, and writes nothing.
struct TileRow {
  int32_t row;  // in the list, or -1
  int32_t node;
  Spot spot;

  TORCHEXT_DEVICE bool is_listed() const { return row >= 0; }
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

// Combines term(i) over a thread's logits of one node, in several chains, since few warps hide the latency.
template <class Term, class Combine>
TORCHEXT_DEVICE float reduce_columns(const Term& term, const Combine& combine) {
  float chains[4] = {term(0), term(1), term(2), term(3)};
#pragma unroll
  for (int i = 4; i < kColumns; ++i) chains[i % 4] = combine(chains[i % 4], term(i));
  return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
}

// The forward pass's sink. Like the other, it has a State for each node, and absorb() takes a thread's logits
// of one node, from the tile of classes that begins at `base`. Logits beyond the classes are -inf.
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

  TORCHEXT_DEVICE static void absorb(const Lattices& lattices, const TileRow& own, State& state, int base,
                                     float (&logits)[kColumns]) {
    const auto keep = [&](int32_t token, float Node<float>::* field) {
      const auto beyond = static_cast<uint32_t>(token - first_class(base));
      if (own.is_listed() && beyond < kTileClasses && beyond % 32 < kOctet)
        lattices.node<float>(own.node).*field = pick(logits, (beyond / 32 * kOctet) + (beyond % kOctet));
    };
    keep(state.label, &Node<float>::label);
    if (in_range(lattices.blank - base, kTileClasses)) keep(lattices.blank, &Node<float>::blank);
    if (lattices.duration_count > 0 && base + kTileClasses > lattices.tokens) {
      const int first = first_class(base) - lattices.tokens;  // as a duration
      const uint32_t wanted = own.is_listed() ? lattices.duration_count : 0;
      float* to = lattices.durations_of<float>(own.node) + first;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (static_cast<uint32_t>(first + beyond_first(i)) < wanted) to[beyond_first(i)] = logits[i];
        if (first >= -beyond_first(i)) logits[i] = -static_cast<float>(kInfinity);
      }
    }
    auto& [peak, sum] = state.softmax;
    const float raised = fmax(peak, reduce_columns([&](int i) { return logits[i]; }, Largest{}));
    const float shift = shift_for(raised);
    sum = (sum * exponential(peak - shift)) +
          reduce_columns([&](int i) { return exponential(logits[i] - shift); }, Add{});
    peak = raised;
  }

  TORCHEXT_DEVICE static void end(const Lattices& lattices, const TileRow& own, State& state) {
    state.softmax.raise_peak(across_lanes(state.softmax.peak, Largest{}, 4));
    const float sum = across_lanes(state.softmax.sum, Add{}, 4);
    if (!own.is_listed() || quarter() != 0) return;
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
    if (own.is_listed()) values.store(hidden_row(own.row) + unit);
  }

  TORCHEXT_DEVICE void absorb(const Lattices& lattices, const TileRow& own, const State& state, int base,
                              float (&logits)[kColumns]) const {
    const int first = first_class(base);
    const auto lessen = [&](int32_t token, float posterior) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (token - first == beyond_first(i)) logits[i] -= posterior;
      }
    };
#pragma unroll
    for (float& logit : logits) logit = state.share(logit);
    lessen(state.label, state.node.label);
    if (in_range(lattices.blank - base, kTileClasses)) lessen(lattices.blank, state.node.blank);
#pragma unroll
    for (int i = 0; i < kColumns; i += kOctet) {
      float values[kOctet];
#pragma unroll
      for (int e = 0; e < kOctet; ++e) values[e] = logits[i + e] * state.factor;
      const int column = first + beyond_first(i);
      if (own.is_listed() && column < this->gradient.width)
        Octet<T>::rounded(values).store(gradient_row(own.row) + column);
    }
  }

  // The durations were written as tokens, and are now written again.
  TORCHEXT_DEVICE void end(const Lattices& lattices, const TileRow& own, const State& state) const {
    __syncwarp();
    if (!own.is_listed()) return;
#pragma unroll 1
    for (int column = lattices.tokens + quarter(); column < lattices.classes(); column += 4)
      gradient_row(own.row)[column] = state.extra(lattices, own.node, column);
    if (quarter() == 0 && this->has_ones) Octet<T>::rounded({1}).store(hidden_row(own.row) + this->size);
  }

  // All multipliers of the grid clear the rows beyond the list.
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

// Four threads build a row's hidden values, each two octets of every panel. The next four take a row that is
// four further on, so that their stores fall into other banks.
TORCHEXT_DEVICE int row_to_build(int which) {
  const int row = row_in_group(which);
  return (row / 8 * 8) + (row % 8 / 2) + (row % 2 * 4);
}

template <class T>
class PanelBuilder {
 public:
  TORCHEXT_DEVICE PanelBuilder(const Lattices& lattices, const Hidden<T>& hidden, const TileRow (&rows)[2])
      : hidden_(hidden), rows_(rows) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      encoded_[which] = hidden.encoded + hidden.encoded_row(lattices, rows[which].spot) + unit(0, 0);
      predicted_[which] = hidden.predicted + hidden.predicted_row(lattices, rows[which].spot) + unit(0, 0);
      keys_[which] = hidden.dropout.key(rows[which].spot);
      asm volatile("" : "+l"(encoded_[which]), "+l"(predicted_[which]));  // or each load works them out anew
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) fetch(n);
  }

  // Panels come in order, since each fetches the next one's inputs.
  template <class Sink>
  TORCHEXT_DEVICE void build(int panel, bool is_last, uint32_t to, const Sink& sink) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      encoded_[which] += kPanelDepth;
      predicted_[which] += kPanelDepth;
    }
    const int row = row_to_build(0);
    to += (row * kRowBytes) + ((quarter() ^ (row % 8)) * sizeof(Octet<T>));
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const Octet<T> values = hidden_.values(a_[n], b_[n], keys_[n / 2], unit(panel, n));
      if (!is_last) fetch(n);
      store_shared((to ^ (n % 2 * kRowBytes / 2)) + (n / 2 * 8 * kRowBytes), values.words);
      sink.take_hidden(rows_[n / 2], unit(panel, n), values);
    }
  }

 private:
  TORCHEXT_DEVICE static int unit(int panel, int n) {
    return (panel * kPanelDepth) + (quarter() * kOctet) + (n % 2 * kPanelDepth / 2);
  }

  TORCHEXT_DEVICE void fetch(int n) {
    a_[n].load(encoded_[n / 2] + (n % 2 * kPanelDepth / 2));
    b_[n].load(predicted_[n / 2] + (n % 2 * kPanelDepth / 2));
  }

  const Hidden<T>& hidden_;
  const TileRow (&rows_)[2];
  const T* encoded_[2];
  const T* predicted_[2];
  uint64_t keys_[2];
  Octet<T> a_[4];
  Octet<T> b_[4];
};

// What the warpgroups of a block share.
template <class T>
struct Block {
  const HopperJoiner<T>& joiner;
  const NodeList& list;
  int32_t count;
  uint32_t memory;  // each group's panels, and then the stages
  Barrier barriers;

  TORCHEXT_DEVICE Ring weights() const { return {barriers}; }
  TORCHEXT_DEVICE Ring hidden(int group) const { return {barriers[(group + 1) * Ring::kBarriers]}; }
  TORCHEXT_DEVICE uint32_t panel(int group, int which) const {
    return memory + (((group * joiner.panels) + which) * kHiddenPanelBytes);
  }
  TORCHEXT_DEVICE uint32_t stage(const Turn& turn) const {
    return panel(kGroups, 0) + (turn.stage * kStageBytes);
  }

  // Calls body(first row, parity) for each tile.
  template <class Body>
  TORCHEXT_DEVICE void for_tiles(const Body& body) const {
    uint32_t parity = 0;
    for (uint32_t first = blockIdx.x * kTileNodes; first < static_cast<uint32_t>(count);
         first += gridDim.x * kTileNodes, parity ^= 1U) {
      body(first, parity);
    }
  }

  TORCHEXT_DEVICE TileRow row(uint32_t first, int group, int in_group) const {
    const uint32_t wanted = first + (group * kGroupNodes) + in_group;
    const bool is_listed = wanted < static_cast<uint32_t>(count);
    const int32_t node = list.node(is_listed ? static_cast<int32_t>(wanted) : count - 1);
    return {is_listed ? static_cast<int32_t>(wanted) : -1, node, joiner.lattices.spot(node)};
  }

  TORCHEXT_DEVICE void fetch() const {
    Turn turn;
    for_tiles([&](uint32_t /*first*/, uint32_t /*parity*/) {
      for (int n = 0; n < joiner.class_tiles * joiner.panels; ++n, turn.advance(joiner.stages)) {
        weights().empty[turn.stage].wait(turn.parity ^ 1U);
        weights().full[turn.stage].copy_stage(stage(turn),
                                              joiner.weight + (int64_t{n} * kStageBytes / sizeof(T)));
      }
    });
  }

  template <class Sink>
  TORCHEXT_DEVICE void build(int group, const Sink& sink) const {
    for_tiles([&](uint32_t first, uint32_t parity) {
      const TileRow rows[2] = {row(first, group, row_to_build(0)), row(first, group, row_to_build(1))};
      PanelBuilder<T> builder(joiner.lattices, joiner.hidden, rows);
      for (int which = 0; which < joiner.panels; ++which) {
        hidden(group).empty[which].wait(parity ^ 1U);
        builder.build(which, which == joiner.panels - 1, panel(group, which), sink);
        publish_shared();
        hidden(group).full[which].arrive();
      }
    });
  }

  template <class Sink>
  TORCHEXT_DEVICE void multiply(int group, const Sink& sink) const {
    const Barrier stages_read = weights().empty;
    const Barrier panels_read = hidden(group).empty;
    const uint32_t panels = panel_word(panel(group, 0));
    const uint32_t stages = panel_word(stage({}));
    Turn turn;
    // The products of the group's panels and one tile of classes.
    const auto form_sums = [&](int tile, uint32_t parity, float (&sums)[2 * kColumns]) {
      const bool frees_panels = lane_index() == 0 && tile == joiner.class_tiles - 1;
      int earlier = 0;
      const auto release = [&](int which) {
        stages_read[earlier].arrive_if(which >= 0 && lane_index() == 0);
        panels_read[which].arrive_if(which >= 0 && frees_panels);
      };
      for (int which = 0; which < joiner.panels; ++which) {
        if (tile == 0) hidden(group).full[which].wait(parity);
        weights().full[turn.stage].wait(turn.parity);
        start_product<T>(sums, panels + (which * (kHiddenPanelBytes / 16)),
                         stages + (turn.stage * (kStageBytes / 16)), which > 0);
        await_products<1>();
        release(which - 1);
        earlier = turn.stage;
        turn.advance(joiner.stages);
      }
      await_products<0>();
      release(joiner.panels - 1);
#pragma unroll
      for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");  // no use may move ahead of the wait
    };

    const Lattices& lattices = joiner.lattices;
    for_tiles([&](uint32_t first_row, uint32_t parity) {
      const TileRow rows[2] = {row(first_row, group, row_in_group(0)),
                               row(first_row, group, row_in_group(1))};
      typename Sink::State states[2] = {sink.begin(lattices, rows[0]), sink.begin(lattices, rows[1])};
      for (int tile = 0; tile < joiner.class_tiles; ++tile) {
        const int base = tile * kTileClasses;
        Octet<float> bias[kColumns / kOctet];
#pragma unroll
        for (int i = 0; i < kColumns; i += kOctet)
          bias[i / kOctet].load(joiner.bias + first_class(base) + beyond_first(i));
        float sums[2 * kColumns] = {};
        form_sums(tile, parity, sums);
        float logits[2][kColumns];
#pragma unroll
        for (int i = 0; i < 2 * kColumns; ++i) {
          const int column = (i / 4 * 2) + (i % 2);
          logits[i / 2 % 2][column] = sums[i] + bias[column / kOctet][column % kOctet];
          asm volatile("" : "+f"(logits[i / 2 % 2][column]));  // added now, the bias leaves its registers
        }
#pragma unroll
        for (int which = 0; which < 2; ++which)
          sink.absorb(lattices, rows[which], states[which], base, logits[which]);
      }
#pragma unroll
      for (int which = 0; which < 2; ++which) sink.end(lattices, rows[which], states[which]);
    });
    sink.pad(count);
  }
};

template <class T, class Sink>
__global__ void __launch_bounds__(kThreads, 1)
    joiner_kernel(const __grid_constant__ HopperJoiner<T> joiner, const __grid_constant__ NodeList list,
                  const __grid_constant__ Sink sink) {
  extern __shared__ unsigned char memory[];
  __shared__ uint64_t barriers[(kGroups + 1) * Ring::kBarriers];
  // The compiler keeps what comes from a shuffle, and knows that it is the same throughout a warp.
  const int group = broadcast(static_cast<int>(threadIdx.x / kGroupSize), 0);
  const uint32_t aligned = (shared_address(memory) + kPanelAlignment - 1) / kPanelAlignment * kPanelAlignment;
  const Block<T> block{
      joiner, list, list.filled(), broadcast(aligned, 0), {broadcast(shared_address(barriers), 0)}};
  if (threadIdx.x == 0) {
    block.weights().expect(1, kGroups * kGroupWarps);
    for (int each = 0; each < kGroups; ++each) block.hidden(each).expect(kGroupSize, kGroupWarps);
    publish_shared();
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();

  if (group < kGroups) {
    take_registers_up_to<kMultiplierRegisters>();
    block.multiply(group, sink);
  } else if (group < 2 * kGroups) {
    give_registers_down_to<kBuilderRegisters>();
    block.build(group - kGroups, sink);
  } else {
    give_registers_down_to<kFetcherRegisters>();
    if (threadIdx.x % kGroupSize == 0) block.fetch();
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
        if (unit != 0) return;
        bias[row] = is_class ? 0 : -static_cast<float>(kInfinity);
        if (is_class && given_bias.given) bias[row] = static_cast<float>(given_bias(row));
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
  const int64_t panels = hidden.size / kPanelDepth;
  const int64_t room = limits_of(joiner_kernel<T, Summaries>).shared_bytes - bytes_before_stages(panels);
  const int64_t stages = smaller<int64_t>(room / kStageBytes, kMostSlots);
  if (stages < 2 || panels > kMostSlots) return {};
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
