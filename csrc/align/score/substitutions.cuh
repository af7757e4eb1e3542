// Ways for a strip to get its rows' substitution scores in one column.
//
// After advance(column), add(diagonal, row) is the diagonal cell plus the score, and for packed cells
// packed(row) is the score of rows `row` and `row + 16` in this column and the one before. A lifted score has
// the opening cost added. Rows and columns outside the pair score 0 or less, so they raise no local maximum.
#pragma once

#include "align/score/score.h"
#include "parallel/wavefront.h"

namespace torchext::align {

constexpr int kHalfRows = 16;
constexpr uint32_t kBothHalves = 0x10001;

// Picks bytes as __byte_perm does; a selector of 8 or more gives that byte's sign.
__device__ __forceinline__ uint32_t permute_signed(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Matrices of up to this size whose lifted scores fit a byte get a profile.
constexpr int kLargestProfile = 63;

// A byte for each of the lane's rows against each symbol, in shared memory at [symbol][chunk][lane]. One
// load gives the scores of up to 16 rows, and no two lanes meet in a bank.
template <int kRows, bool kLifted>
class Profile {
 public:
  using Table = Profile;
  static constexpr bool kShareable = true;

  static int32_t size(const ScoreParams& params) { return (symbols(params) + 1) * kRows * kWarpSize / 16; }
  static int32_t common_size(const ScoreParams& params) {
    return static_cast<int32_t>(divide_up(int64_t{symbols(params) + 1} * pitch(params), 4));
  }

  // Copies the matrix as bytes, with a last row and column of zeros.
  static __device__ void prepare(const ScoreParams& params, const TableMemory& memory) {
    const int count = symbols(params);
    const int row_bytes = 4 * pitch(params);
    const int64_t lift = kLifted ? params.scoring.open : 0;
    auto* bytes = reinterpret_cast<int8_t*>(memory.common);
    for (auto k = static_cast<int>(threadIdx.x); k < (count + 1) * row_bytes;
         k += static_cast<int>(blockDim.x)) {
      const int row = k / row_bytes;
      const int column = k % row_bytes;
      bytes[k] =
          static_cast<int8_t>(row < count && column < count ? params.scoring.matrix(row, column) + lift : 0);
    }
  }

  static __device__ void fill(const ScoreParams& params, const Pair& pair, int32_t first_row,
                              const TableMemory& memory) {
    if (first_row >= pair.height) return;
    const int count = symbols(params);
    const auto* codes = static_cast<const uint8_t*>(pair.rows.data);
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t* rows[kChunkRows];
#pragma unroll
      for (int k = 0; k < kChunkRows; ++k) {
        const int32_t row = first_row + (chunk * kChunkRows) + k;
        const int start = (row < pair.height ? codes[row] : count) * pitch(params);
        rows[k] = memory.common + start;
      }
      Chunk* target = reinterpret_cast<Chunk*>(memory.warp) + ((chunk * kWarpSize) + lane_index());
#pragma unroll 1
      for (int word = 0; 4 * word <= count; ++word) {
        // Four symbols at a time: each group of four rows is a 4 x 4 transposition of bytes.
        Chunk columns[4];
#pragma unroll
        for (int k = 0; k < kChunkRows; k += 4) {
          const uint32_t first = __byte_perm(rows[k][word], rows[k + 1][word], 0x5140);
          const uint32_t second = __byte_perm(rows[k][word], rows[k + 1][word], 0x7362);
          const uint32_t third = __byte_perm(rows[k + 2][word], rows[k + 3][word], 0x5140);
          const uint32_t fourth = __byte_perm(rows[k + 2][word], rows[k + 3][word], 0x7362);
          columns[0].words[k / 4] = __byte_perm(first, third, 0x5410);
          columns[1].words[k / 4] = __byte_perm(first, third, 0x7632);
          columns[2].words[k / 4] = __byte_perm(second, fourth, 0x5410);
          columns[3].words[k / 4] = __byte_perm(second, fourth, 0x7632);
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const int symbol = (4 * word) + k;
          if (symbol <= count) target[int64_t{symbol} * kPerSymbol] = columns[k];
        }
      }
    }
  }

  static bool is_shared(const ScoreParams& params) { return params.pairs.rows.count() == 1; }
  static __device__ void fill_shared(const ScoreParams& params, int32_t first_row,
                                     const TableMemory& memory) {
    fill(params, params.pairs.rows_alone(), first_row, memory);
  }

  __device__ void attach(const TableMemory& memory) {
    chunks_ = SharedPointer<Chunk>::to(reinterpret_cast<const Chunk*>(memory.warp) + lane_index());
  }

  __device__ void begin(const ScoreParams& params, const Pair& pair, int32_t /*first_row*/) {
    columns_.begin({pair.columns.data, 1}, pair.width, symbols(params));
    previous_ = chunks_ + (symbols(params) * kPerSymbol);
  }
  __device__ void advance(int32_t column) {
    const SharedPointer<Chunk> current = chunks_ + (columns_.take(column) * kPerSymbol);
    scores_[0] = current[0];
    if constexpr (kChunks == 2) scores_[1] = previous_[kWarpSize];
    previous_ = current;
  }
  __device__ int32_t add(int32_t diagonal, int row) const {
    return __dp4a(static_cast<int32_t>(scores_[0].words[row / 4]), 1 << (8 * (row % 4)), diagonal);
  }
  __device__ uint32_t packed(int row) const {
    return permute_signed(scores_[0].words[row / 4], scores_[1].words[row / 4],
                          0xc480 + (0x1111 * (row % 4)));
  }

 private:
  static constexpr int kChunkRows = smaller(kRows, kHalfRows);
  static constexpr int kChunks = kRows / kChunkRows;
  static constexpr int kPerSymbol = kChunks * kWarpSize;
  struct alignas(kChunkRows) Chunk {
    uint32_t words[kChunkRows / 4];
  };

  static TORCHEXT_HD int symbols(const ScoreParams& params) {
    return static_cast<int>(params.scoring.matrix.sizes[0]);
  }
  // Words in a row of the matrix's copy: odd, so that its rows start in different banks.
  static TORCHEXT_HD int pitch(const ScoreParams& params) { return ((symbols(params) / 4) + 1) | 1; }

  SharedPointer<Chunk> chunks_;
  SharedPointer<Chunk> previous_;
  Reader<uint32_t, uint8_t> columns_;
  Chunk scores_[kChunks];
};

// Match or mismatch, for any tokens. Where their Stored type is known, a step has no branch.
template <class Cell, class Token, int kRows, bool kLifted, class Stored = void>
class Comparison {
 public:
  __device__ void begin(const ScoreParams& params, const Pair& pair, int32_t first_row) {
    const Scoring& scoring = params.scoring;
    const int64_t lift = kLifted ? scoring.open : 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const bool inside = first_row + row < pair.height;
      tokens_[row] = static_cast<Token>(pair.rows[inside ? first_row + row : first_row]);
      match_[row] = static_cast<Cell>(inside ? scoring.match + lift : 0);
      mismatch_[row] = static_cast<Cell>(inside ? scoring.mismatch + lift : 0);
    }
    columns_.begin(pair.columns, pair.width);
  }
  __device__ void advance(int32_t column) { token_ = columns_.take(column); }
  __device__ Cell add(Cell diagonal, int row) const {
    return diagonal + (tokens_[row] == token_ ? match_[row] : mismatch_[row]);
  }

 private:
  Reader<Token, Stored> columns_;
  Token token_ = 0;
  Token tokens_[kRows];
  Cell match_[kRows];
  Cell mismatch_[kRows];
};

// Match or mismatch for bytes, two at a time. The mismatch must not be positive.
class PackedComparison {
 public:
  __device__ void begin(const ScoreParams& params, const Pair& pair, int32_t first_row) {
    const auto symbol = [&](int32_t row) -> uint32_t {
      return row < pair.height ? pair.rows.get<uint8_t>(row) : kNoRow;
    };
#pragma unroll
    for (int row = 0; row < kHalfRows; ++row) {
      rows_[row] = symbol(first_row + row) | (symbol(first_row + kHalfRows + row) << 16);
    }
    columns_.begin(pair.columns, pair.width, kNoColumn);
    match_ = static_cast<uint32_t>(params.scoring.match + params.scoring.open) * kBothHalves;
    change_ = static_cast<uint32_t>(params.scoring.mismatch - params.scoring.match);
  }
  __device__ void advance(int32_t column) { symbols_ = (symbols_ << 16) | columns_.take(column); }
  // A negative low half has borrowed from the high one, as a 32-bit addition needs.
  __device__ uint32_t packed(int row) const {
    return match_ + (__vminu2(rows_[row] ^ symbols_, kBothHalves) * change_);
  }

 private:
  static constexpr uint32_t kNoRow = 0x100;
  static constexpr uint32_t kNoColumn = 0x200;
  Reader<uint32_t, uint8_t> columns_;
  uint32_t symbols_ = kNoColumn;
  uint32_t match_ = 0;
  uint32_t change_ = 0;
  uint32_t rows_[kHalfRows];
};

// Any matrix, read from global memory.
template <int kRows>
class Lookup {
 public:
  __device__ void begin(const ScoreParams& params, const Pair& pair, int32_t first_row) {
    matrix_ = &params.scoring.matrix;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      codes_[row] = first_row + row < pair.height ? static_cast<int32_t>(pair.rows[first_row + row]) : -1;
    }
    columns_.begin(pair.columns, pair.width);
  }
  __device__ void advance(int32_t column) { code_ = columns_.take(column); }
  __device__ int64_t add(int64_t diagonal, int row) const {
    return diagonal + (codes_[row] < 0 ? 0 : (*matrix_)(codes_[row], code_));
  }

 private:
  const Indices* matrix_ = nullptr;
  Reader<int32_t> columns_;
  int32_t code_ = 0;
  int32_t codes_[kRows];
};

}  // namespace torchext::align
