// A lane holds 128 rows. Two tables in shared memory find the rows that equal a column's symbol: one for
// bytes and one for any tokens. Entry e of a lane is at [e][lane], so no two lanes meet in a bank.
#include "align/edit/edit.h"
#include "parallel/wavefront.h"

namespace torchext::align {
namespace {

using Word = unsigned __int128;
constexpr int kBits = 128;
constexpr int kParts = kBits / kWarpSize;

__device__ __forceinline__ Word word_of(const uint4& parts) {
  return (Word{(uint64_t{parts.w} << 32) | parts.z} << 64) | ((uint64_t{parts.y} << 32) | parts.x);
}

__device__ __forceinline__ int32_t sum_down(const Differences<Word>& down, int32_t rows) {
  return sum_differences(static_cast<uint64_t>(down.more), static_cast<uint64_t>(down.less), rows) +
         sum_differences(static_cast<uint64_t>(down.more >> 64), static_cast<uint64_t>(down.less >> 64),
                         rows - 64);
}

// The rows for which `test` holds, where lane k has the symbols of rows k, k + 32 and so on.
template <class Symbol, class Test>
__device__ __forceinline__ uint4 vote(const Symbol (&symbols)[kParts], const Test& test) {
  return {__ballot_sync(kAllLanes, test(symbols[0])), __ballot_sync(kAllLanes, test(symbols[1])),
          __ballot_sync(kAllLanes, test(symbols[2])), __ballot_sync(kAllLanes, test(symbols[3]))};
}

// Keeps the rows whose bit in `plane` is that of `wanted`, which is all zeros or all ones.
__device__ __forceinline__ void narrow(uint4& rows, const uint4& plane, uint32_t wanted) {
  rows = {rows.x & ~(plane.x ^ wanted), rows.y & ~(plane.y ^ wanted), rows.z & ~(plane.z ^ wanted),
          rows.w & ~(plane.w ^ wanted)};
}

__device__ __forceinline__ uint32_t spread(uint32_t bits, int bit) { return 0U - ((bits >> bit) & 1U); }

// For each lane that has rows in turn, the warp reads them together and calls body(lane, symbols).
template <class Symbol, class Read, class Body>
__device__ __forceinline__ void for_each_strip(const Pair& pair, int32_t first_row, const Read& read,
                                               const Body& body) {
  const int32_t own_rows = pair.height - first_row;
  const Sequence own = pair.rows.from(own_rows > 0 ? first_row : 0);
  for (uint32_t owners = __ballot_sync(kAllLanes, own_rows > 0); owners != 0; owners &= owners - 1) {
    const int owner = __ffs(static_cast<int>(owners)) - 1;
    const void* data = broadcast(own.data, owner);
    const int32_t rows = broadcast(own_rows, owner);
    Symbol symbols[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int row = (part * kWarpSize) + lane_index();
      symbols[part] = row < rows ? read(data, row) : 0;
    }
    body(owner, symbols);
  }
}

// Entries 0 to 15 hold the rows with each low half of a byte, and 16 to 31 those with each high half.
class Nibbles {
 public:
  using Columns = Reader<uint32_t, uint8_t>;
  static constexpr bool kShareable = false;

  static int32_t size(const EditParams& /*params*/) { return 2 * kValues * kWarpSize; }

  static __device__ void fill(const EditParams& params, const Pair& pair, int32_t first_row,
                              const TableMemory& memory) {
    const int entry = lane_index();
    const int64_t stride = params.pairs.rows.symbols.strides[1];
    const auto read = [&](const void* data, int row) { return Sequence{data, stride}.get<uint8_t>(row); };
    for_each_strip<uint32_t>(pair, first_row, read, [&](int owner, const uint32_t (&symbols)[kParts]) {
      uint4 low = {~0U, ~0U, ~0U, ~0U};
      uint4 high = low;
#pragma unroll
      for (int bit = 0; bit < 4; ++bit) {
        narrow(low, vote(symbols, [&](uint32_t s) { return (s & (1U << bit)) != 0; }), spread(entry, bit));
        narrow(high, vote(symbols, [&](uint32_t s) { return (s & (kValues << bit)) != 0; }),
               spread(entry, bit));
      }
      memory.warp[(entry * kWarpSize) + owner] = entry < kValues ? low : high;
    });
  }
  __device__ void attach(const TableMemory& memory) {
    entries_ = SharedPointer<uint4>::to(memory.warp + lane_index());
  }

  __device__ Word equal(uint32_t symbol) const {
    return word_of(entries_[symbol % kValues * kWarpSize]) &
           word_of(entries_[(kValues + (symbol / kValues)) * kWarpSize]);
  }

 private:
  static constexpr int kValues = 16;
  SharedPointer<uint4> entries_;
};

// Entry p holds bit p of each row's token. Only the bits up to the warp's highest set one are compared.
class Planes {
 public:
  using Columns = Reader<int64_t>;
  static constexpr bool kShareable = false;

  static TORCHEXT_HD int32_t most_planes(const EditParams& params) {
    return params.pairs.has(DType::kInt64) ? 64 : 32;
  }
  static int32_t size(const EditParams& params) { return most_planes(params) * kWarpSize; }

  __device__ void fill(const EditParams& params, const Pair& pair, int32_t first_row,
                       const TableMemory& memory) {
    mask_ = ~uint64_t{0} >> (64 - most_planes(params));
    const Strided& source = params.pairs.rows.symbols;
    const auto read = [&](const void* data, int row) {
      return static_cast<uint64_t>(Sequence{data, source.strides[1], source.dtype}[row]) & mask_;
    };
    int own_planes = 0;
    for_each_strip<uint64_t>(pair, first_row, read, [&](int owner, uint64_t (&tokens)[kParts]) {
      int plane = 0;
      for (; __any_sync(kAllLanes, (tokens[0] | tokens[1] | tokens[2] | tokens[3]) != 0); plane += kRound) {
#pragma unroll
        for (int bit = 0; bit < kRound; ++bit) {
          const uint4 rows = vote(tokens, [&](uint64_t token) { return ((token >> bit) & 1U) != 0; });
          if (lane_index() == owner) memory.warp[((plane + bit) * kWarpSize) + owner] = rows;
        }
#pragma unroll
        for (uint64_t& token : tokens) token >>= kRound;
      }
      planes_ = larger(planes_, plane);
      if (lane_index() == owner) own_planes = plane;
    });
    for (int plane = own_planes; plane < planes_; ++plane)
      memory.warp[(plane * kWarpSize) + lane_index()] = {};
  }
  __device__ void attach(const TableMemory& memory) {
    entries_ = SharedPointer<uint4>::to(memory.warp + lane_index());
  }

  __device__ Word equal(int64_t token) const {
    uint64_t bits = static_cast<uint64_t>(token) & mask_;
    uint4 rows = {~0U, ~0U, ~0U, ~0U};
#pragma unroll 1
    for (int plane = 0; plane < planes_; plane += kRound, bits >>= kRound) {
#pragma unroll
      for (int bit = 0; bit < kRound; ++bit) {
        narrow(rows, entries_[(plane + bit) * kWarpSize], spread(static_cast<uint32_t>(bits), bit));
      }
    }
    return bits == 0 ? word_of(rows) : 0;
  }

 private:
  static constexpr int kRound = 4;
  SharedPointer<uint4> entries_;
  uint64_t mask_ = 0;
  int planes_ = 0;
};

template <class Matches>
class EditStrip : public StripDefaults {
 public:
  using Params = EditParams;
  using Table = Matches;
  using Carry = uint32_t;  // a packed Slope
  using Partial = int32_t;
  static constexpr int kRows = kBits;

  __device__ Table& table() { return table_; }
  __device__ int32_t begin(const Params& /*params*/, const Pair& pair, int32_t first_row) {
    rows_ = pair.height - first_row;
    columns_.begin(pair.columns, pair.width);
    return pair.width;
  }
  static __device__ Carry top(const Params& /*params*/, int32_t /*column*/) { return 0; }
  __device__ Carry step(const Params& /*params*/, Carry above, int32_t column) {
    const Word equal = table_.equal(columns_.take(column));
    return static_cast<Carry>(advance<kBits>(down_, equal, Slope<Word>::unpacked(above)).packed());
  }
  __device__ Partial partial(const Params& /*params*/) const { return sum_down(down_, rows_); }
  static __device__ Partial merge(Partial x, Partial y) { return x + y; }
  static __device__ void finish(const Params& params, const Pair& pair, Partial total) {
    params.write(pair, total);
  }

 private:
  Table table_;
  typename Table::Columns columns_;
  Differences<Word> down_ = {~Word{0}, 0};
  int32_t rows_ = 0;
};

// For a few short pairs, where only latency counts: a warp for each, with a vote in place of a table.
__global__ void __launch_bounds__(kWavefrontWarps* kWarpSize)
    few_pairs_kernel(const __grid_constant__ EditParams params) {
  const int64_t index = (int64_t{blockIdx.x} * kWavefrontWarps) + (threadIdx.x / kWarpSize);
  if (index >= params.count()) return;
  const Pair pair = params.pair(index);
  const int lane = lane_index();
  int64_t tokens[kParts];
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const int row = (part * kWarpSize) + lane;
    tokens[part] = row < pair.height ? pair.rows[row] : 0;
  }
  Differences<Word> down = {~Word{0}, 0};
  for (int32_t base = 0; base < pair.width; base += kWarpSize) {
    const int64_t held = base + lane < pair.width ? pair.columns[base + lane] : 0;
    const int count = smaller(pair.width - base, kWarpSize);
#pragma unroll 2
    for (int k = 0; k < count; ++k) {
      const int64_t wanted = broadcast(held, k);
      advance<kBits>(down, word_of(vote(tokens, [&](int64_t token) { return token == wanted; })), {0, 0});
    }
  }
  if (lane == 0) params.write(pair, sum_down(down, pair.height));
}

}  // namespace

void edit_distances(const EditParams& params, Workspace& work) {
  if (params.height() <= kBits && params.count() <= 2 * scheduler_count()) {
    launch(few_pairs_kernel, {divide_up(params.count(), kWavefrontWarps), kWavefrontWarps * kWarpSize},
           work.queue(), params);
  } else if (params.pairs.bytes()) {
    run_wavefront<EditStrip<Nibbles>>(params, work);
  } else {
    run_wavefront<EditStrip<Planes>>(params, work);
  }
}

}  // namespace torchext::align
