// The GPU schedules of rows.h. Both read each input from memory once wherever the chip can hold a row.
//
// A narrow row lives in the registers of a team of up to 512 threads. A wide row is cut among a cluster of
// up to 8 blocks, which hold it in shared memory; without clusters one block takes it. What does not fit
// is read again on each pass.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <numeric>

#include "parallel/row_tile.cuh"

namespace torchext {

constexpr int kRowSlots = 4;  // 64 bytes in flight for each thread and operand
// 16 columns a thread, for kernels that have other uses for their registers.
template <class T>
constexpr int kFewSlots = sizeof(T) == 2 ? 2 : 4;
constexpr int kMostNarrowThreads = 512;
constexpr int64_t kMostNarrowPackets = int64_t{kRowSlots} * kMostNarrowThreads;
constexpr int kMostWideThreads = 1024;

// A row's packets start on a boundary of this many elements. Where several warps write a row, that is a whole
// 32-byte sector, so that no two of them share one.
template <class T>
TORCHEXT_HD int row_alignment(int64_t width) {
  return width > int64_t{2} * kWarpSize * Packet<T>::kSize ? 2 * Packet<T>::kSize : Packet<T>::kSize;
}

// What the two kinds of row share. Derived::reduce(identity, combine, f, operands...) is one thread's part.
template <class T, class Derived>
class GpuRow {
 public:
  using Value = Wide<T>;

  TORCHEXT_DEVICE int64_t index() const { return id_.index; }
  TORCHEXT_DEVICE Value first(const Reals& view) const { return static_cast<Value>(*start(view)); }

  template <class F, class... Operands>
  TORCHEXT_DEVICE Value max(const F& f, const Operands&... operands) {
    return over_row(-static_cast<Value>(kInfinity), Largest{}, f, operands...);
  }
  template <class F, class... Operands>
  TORCHEXT_DEVICE Value sum(const F& f, const Operands&... operands) {
    return over_row(Value{0}, Add{}, f, operands...);
  }
  template <class F, class G, class... Operands>
  TORCHEXT_DEVICE TwoSums<Value> sums(const F& f, const G& g, const Operands&... operands) {
    const auto both = [&](auto... values) { return TwoSums<Value>{f(values...), g(values...)}; };
    return over_row(TwoSums<Value>{}, Add{}, both, operands...);
  }

 private:
  friend Derived;

  TORCHEXT_DEVICE GpuRow(Team& team, const RowId& id, const Reals& out)
      : team_(&team),
        id_(id),
        out_(static_cast<T*>(out.data) + (id.index * row_width(out))),
        head_(static_cast<int>(reinterpret_cast<uintptr_t>(out_) / sizeof(T)) &
              (row_alignment<T>(row_width(out)) - 1)) {}

  TORCHEXT_DEVICE const T* start(const Reals& view) const { return view.at<T>(id_.outer, id_.inner); }
  // The column at which the row's n-th packet starts.
  TORCHEXT_DEVICE int64_t packet_column(int64_t n) const { return (n * Packet<T>::kSize) - head_; }
  TORCHEXT_DEVICE int64_t outer() const { return id_.outer; }
  TORCHEXT_DEVICE T* out() const { return out_; }

  template <class Result, class Combine, class F, class... Operands>
  TORCHEXT_DEVICE Result over_row(Result identity, const Combine& combine, const F& f,
                                  const Operands&... operands) {
    const Result own = static_cast<Derived*>(this)->reduce(identity, combine, f, operands...);
    return team_->reduce(own, identity, combine);
  }

  Team* team_;
  RowId id_;
  T* out_;
  int head_;
};

// An index past the last row gives an empty copy of that row, for threads that must still reach barriers.
template <class T, class Op>
class NarrowRow : public GpuRow<T, NarrowRow<T, Op>> {
  using Held = typename Tile<T, kRowSlots>::Held;

 public:
  TORCHEXT_DEVICE NarrowRow(const Op& op, Team& team, int64_t index, int64_t rows)
      : GpuRow<T, NarrowRow>(team, RowId::of(smaller(index, rows - 1), op.out), op.out),
        exists_(index < rows),
        tile_(this->packet_column(Team::member()), Team::threads() * Packet<T>::kSize,
              exists_ ? row_width(op.out) : 0) {
    if constexpr (Op::kMasked) {
      extent_ = op.extent(this->outer());
      tile_.restrict_to(extent_);
    }
  }

  TORCHEXT_DEVICE bool leads() const { return exists_ && Team::member() == 0; }
  TORCHEXT_DEVICE Held keep(const Reals& view) const {
    const T* row = this->start(view);
    // Gathering a row's ends would cost a second wait for memory. Mostly their packets lie inside the tensor.
    bool margins = false;
    if (tile_.ragged()) {
      const T* last_row = view.at<T>(view.sizes[0] - 1, view.sizes[1] - 1);
      margins = row - Packet<T>::kSize >= view.at<T>(0) && row + Packet<T>::kSize <= last_row;
    }
    return tile_.load(row, view.strides[2], margins);
  }
  TORCHEXT_DEVICE Held read(const Reals& view) const { return keep(view); }
  TORCHEXT_DEVICE auto columns(const Reals& view, Wide<T> fallback) const {
    return tile_.columns({&view, fallback});
  }

  template <class... Operands>
  TORCHEXT_DEVICE void pad(Wide<T> neutral, Operands&... operands) const {
    (tile_.pad(operands, neutral), ...);
  }
  template <class... Arguments>
  TORCHEXT_DEVICE auto reduce(const Arguments&... arguments) const {
    return tile_.template reduce<Op::kMasked>(arguments...);
  }
  template <class F, class... Operands>
  TORCHEXT_DEVICE void write(Wide<T> fill, const F& f, const Operands&... operands) const {
    Held results = tile_.map(f, operands...);
    if (Op::kMasked) tile_.pad(results, extent_.filler(fill));
    tile_.store(results, this->out());
  }

 private:
  bool exists_;
  Tile<T, kRowSlots> tile_;
  Extent extent_;
};

struct WidePlan {
  int blocks = 1;       // for each row
  int64_t packets = 0;  // for each block
  bool stashes = false;
};

// Each thread reads back only the packets that it stashed, so the stash needs no barrier.
template <class T, class Op>
class WideRow : public GpuRow<T, WideRow<T, Op>> {
  using Piece = Tile<T, kFewSlots<T>>;
  using Slot = typename Piece::Slot;

 public:
  struct Operand {
    const T* row;
    int64_t stride;
    const Slot* stash;
    Wide<T> neutral = 0;
  };

  TORCHEXT_DEVICE WideRow(const Op& op, Team& team, const RowId& id, const WidePlan& plan, Slot* stash)
      : GpuRow<T, WideRow>(team, id, op.out),
        packets_(plan.packets),
        first_(blockIdx.x % plan.blocks * plan.packets),
        end_(smaller(this->packet_column(first_ + packets_), row_width(op.out))),
        extent_(op.extent(id.outer)),
        stash_(plan.stashes ? stash : nullptr) {}

  TORCHEXT_DEVICE bool leads() const { return first_ == 0 && threadIdx.x == 0; }
  TORCHEXT_DEVICE static ColumnOperand<Wide<T>> columns(const Reals& view, Wide<T> fallback) {
    return {&view, fallback};
  }
  TORCHEXT_DEVICE Operand read(const Reals& view) const {
    return {this->start(view), view.strides[2], nullptr};
  }

  TORCHEXT_DEVICE Operand keep(const Reals& view) {
    const Operand operand{this->start(view), view.strides[2], stash_};
    if (stash_ == nullptr) return operand;
    const int64_t end = smaller(end_, extent_.length);
    Slot* to = stash_ + threadIdx.x;
    for (int64_t column = this->packet_column(first_ + threadIdx.x); column < end;
         column += blockDim.x * Piece::kSize, to += blockDim.x) {
      const T* from = operand.row + (column * operand.stride);
      if (column >= 0 && column + Piece::kSize <= end_ && Slot::fits(from, operand.stride)) {
        __pipeline_memcpy_async(to, from, sizeof(Slot));
      } else {
        Slot slot;
        slot.gather(from, operand.stride, Tile<T, 1>(column, 0, end).inside(0));
        *to = slot;
      }
    }
    __pipeline_commit();
    stash_ += packets_;
    return operand;
  }

  template <class... Operands>
  TORCHEXT_DEVICE static void pad(Wide<T> neutral, Operands&... operands) {
    ((operands.neutral = neutral), ...);
  }

  template <class Result, class Combine, class F, class... Operands>
  TORCHEXT_DEVICE Result reduce(Result identity, const Combine& combine, const F& f,
                                const Operands&... operands) const {
    Result total = identity;
    for_each_piece([&](const Piece& piece, int64_t packet) {
      total = combine(total,
                      piece.template reduce<Op::kMasked>(
                          identity, combine, f, padded(operands, piece, bring(operands, piece, packet))...));
    });
    return total;
  }

  template <class F, class... Operands>
  TORCHEXT_DEVICE void write(Wide<T> fill, const F& f, const Operands&... operands) const {
    for_each_piece([&](const Piece& piece, int64_t packet) {
      auto results = piece.map(f, bring(operands, piece, packet)...);
      if (Op::kMasked) piece.pad(results, extent_.filler(fill));
      piece.store(results, this->out());
    });
  }

 private:
  template <class Body>
  TORCHEXT_DEVICE void for_each_piece(const Body& body) const {
    const int step = static_cast<int>(blockDim.x) * Piece::kSize;
    // Pieces that start up to here are wholly valid.
    const int64_t last_whole = (extent_.mask != nullptr ? 0 : smaller(end_, extent_.length)) -
                               (((kFewSlots<T> - 1) * step) + Piece::kSize);
    __pipeline_wait_prior(0);
#pragma unroll 1
    for (int64_t packet = threadIdx.x; packet < packets_; packet += kFewSlots<T> * blockDim.x) {
      const int64_t column = this->packet_column(first_ + packet);
      if (column >= 0 && column <= last_whole) [[likely]] {
        body(Piece(column, step), packet);
        continue;
      }
      Piece piece(column, step, end_);
      if (Op::kMasked) piece.restrict_to(extent_);
      body(piece, packet);
    }
  }

  TORCHEXT_DEVICE static auto bring(const Operand& operand, const Piece& piece, int64_t packet) {
    if (operand.stash == nullptr) return piece.load(operand.row, operand.stride);
    typename Piece::Held held;
#pragma unroll
    for (int k = 0; k < kFewSlots<T>; ++k) {
      if (piece.valid(k) != 0) held.slots[k] = operand.stash[static_cast<int>(packet) + (k * blockDim.x)];
    }
    return held;
  }
  TORCHEXT_DEVICE static auto bring(const ColumnOperand<Wide<T>>& operand, const Piece& piece,
                                    int64_t /*packet*/) {
    return piece.columns(operand);
  }

  template <class Source, class Brought>
  TORCHEXT_DEVICE static Brought padded(const Source& source, const Piece& piece, Brought brought) {
    if constexpr (Op::kMasked && std::is_same_v<Source, Operand>) piece.pad(brought, source.neutral);
    return brought;
  }

  int64_t packets_;
  int64_t first_;
  int64_t end_;
  Extent extent_;
  Slot* stash_;
};

template <class T, class Op>
__global__ void __maxnreg__((sizeof(T) == 2 && Op::kOperands > 1) ? 80 : 64)
    narrow_rows_kernel(const __grid_constant__ Op op, int64_t rows) {
  __shared__ Team::Storage storage;
  Team team(storage);
  NarrowRow<T, Op> row(op, team, Team::index(), rows);
  op(row);
}

template <class T, class Op>
__global__ void __launch_bounds__(kMostWideThreads)
    wide_rows_kernel(const __grid_constant__ Op op, WidePlan plan) {
  __shared__ Team::Storage storage;
  extern __shared__ uint4 stash[];
  Team team(storage, plan.blocks);
  WideRow<T, Op> row(op, team, RowId::of(blockIdx.x / plan.blocks, op.out), plan,
                     reinterpret_cast<Lanes<T, Packet<T>::kSize>*>(stash));
  op(row);
  team.disband();
}

// The most packets that one row of a contiguous tensor touches.
template <class T>
int64_t row_packets(int64_t width) {
  const int64_t alignment = row_alignment<T>(width);
  return divide_up(width + alignment - std::gcd(width, alignment), Packet<T>::kSize);
}

template <class T, class Op>
void launch_wide_rows(const Op& op, int64_t packets, Queue queue) {
  constexpr int64_t kGoodStash = int64_t{53} * 1024;  // leaves room for four blocks on a multiprocessor
  const auto kernel = wide_rows_kernel<T, Op>;
  const DeviceInfo& device = current_device();
  const int64_t rows = row_count(op.out);
  const KernelLimits limits = limits_of(kernel);
  const int most_stash = limits.shared_bytes;
  const int most_blocks = use_hopper_paths() ? limits.cluster_blocks : 1;

  WidePlan plan{.packets = packets};
  const auto stash_bytes = [&] { return plan.packets * Op::kKept * static_cast<int64_t>(sizeof(uint4)); };
  while (2 * plan.blocks <= most_blocks &&
         (stash_bytes() > kGoodStash || rows * plan.blocks < device.multiprocessors)) {
    plan.blocks *= 2;
    plan.packets = divide_up(packets, int64_t{plan.blocks} * 8) * 8;  // whole cache lines
  }
  plan.stashes = stash_bytes() <= most_stash;
  // A multiprocessor's threads are shared among its blocks. With few each, they do more between reductions.
  const int64_t neighbours =
      smaller(most_stash / stash_bytes(), divide_up(rows * plan.blocks, device.multiprocessors));
  const int64_t most_threads = kMostWideThreads / clamped<int64_t>(neighbours, 1, 8) / kWarpSize * kWarpSize;
  const int64_t pieces = divide_up(plan.packets, most_threads * kFewSlots<T>);
  const int threads = larger(team_size(divide_up(plan.packets, pieces * kFewSlots<T>)), 2 * kWarpSize);

  const size_t shared_bytes = plan.stashes ? static_cast<size_t>(stash_bytes()) : 0;
  launch(kernel, {all_blocks(rows * plan.blocks), threads, shared_bytes, 1, plan.blocks}, queue, op, plan);
}

// A team for each row.
inline Grid narrow_grid(int64_t rows, int64_t packets) {
  constexpr int kLeastBlockThreads = 128;
  const int threads = team_size(divide_up(packets, kRowSlots));
  const int teams = larger(kLeastBlockThreads / threads, 1);
  return {all_blocks(divide_up(rows, teams)), threads, 0, teams};
}

template <class Op>
void for_each_row(const Op& op, Queue queue) {
  const int64_t rows = row_count(op.out);
  if (rows == 0 || row_width(op.out) == 0) return;
  dispatch_floating(op.out.dtype, [&]<class T>() {
    const int64_t packets = row_packets<T>(row_width(op.out));
    if (packets > kMostNarrowPackets) {
      launch_wide_rows<T>(op, packets, queue);
      return;
    }
    launch(narrow_rows_kernel<T, Op>, narrow_grid(rows, packets), queue, op, rows);
  });
}

}  // namespace torchext
