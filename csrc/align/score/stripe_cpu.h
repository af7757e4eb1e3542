// A stripe of a table on the CPU. Its rows lie in Farrar's order: lane l of vector k holds row l * depth + k.
#pragma once

#include <bitset>

#include "align/score/score.h"
#include "align/vectors.h"

namespace torchext::align {

template <class Cell, int kBytes>
class Stripe {
 public:
  using Vector = typename VectorOf<Cell, kBytes>::Type;
  using Slot = typename VectorOf<Cell, kBytes>::Slot;
  static constexpr int kLanes = kBytes / sizeof(Cell);
  static constexpr int kMostDepth = 240;  // the state and a column's scores fit the first-level cache
  static constexpr int kRows = kLanes * kMostDepth;

  static Vector all(int64_t value) { return Vector{} + static_cast<Cell>(value); }

  [[gnu::flatten]] void load(const Pair& pair, int32_t first_row) {
    const int32_t rows = smaller(pair.height - first_row, kRows);
    const Sequence sequence = pair.rows.from(first_row);
    if (sequence.data == loaded_ && rows == rows_) return;
    loaded_ = sequence.data;
    rows_ = rows;
    const int32_t depth = depth_ = static_cast<int32_t>(divide_up(rows, kLanes));
    cached_.reset();
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int32_t k = 0; k < depth; ++k) {
        const int32_t row = (lane * depth) + k;
        symbols_[(k * kLanes) + lane] = sequence[smaller(row, rows - 1)];
        inside_[k].value[lane] = static_cast<Cell>(row < rows ? -1 : 0);
      }
    }
  }

  int32_t depth() const { return depth_; }

  // The rows' scores against a symbol; 0 past the pair's end.
  const Slot* scores(const Scoring& scoring, int64_t symbol) {
    const auto place = static_cast<uint8_t>(symbol);
    Slot* found = &scores_[static_cast<size_t>(place) * depth_];
    if (!cached_[place] || keys_[place] != symbol) {
      cached_[place] = true;
      keys_[place] = symbol;
      tabulate(scoring, symbol, reinterpret_cast<Cell*>(found));
    }
    return found;
  }

  Slot best[kMostDepth];
  Slot across[kMostDepth];

 private:
  static constexpr int kCached = 256;

  [[gnu::noinline, gnu::flatten]] void tabulate(const Scoring& scoring, int64_t symbol, Cell* cells) const {
    const int32_t count = depth_ * kLanes;
    const auto* inside = reinterpret_cast<const Cell*>(inside_);
    const auto fill = [&](const auto& score) {
#pragma GCC unroll 4
      for (int32_t k = 0; k < count; ++k) cells[k] = static_cast<Cell>(score(symbols_[k]) & inside[k]);
    };
    const Indices& matrix = scoring.matrix;
    if (!matrix.given) {
      return fill([symbol, match = scoring.match, other = scoring.mismatch](int64_t row) {
        return row == symbol ? match : other;
      });
    }
    const auto look_up = [&](const auto* column) {
      fill([column, stride = matrix.strides[0]](int64_t row) { return column[row * stride]; });
    };
    if (matrix.dtype == DType::kInt64) return look_up(matrix.at<const int64_t>(0, symbol));
    look_up(matrix.at<const int32_t>(0, symbol));
  }

  Slot inside_[kMostDepth];
  int64_t symbols_[kRows];
  int64_t keys_[kCached];
  Slot scores_[kCached * kMostDepth];  // [symbol % kCached][depth]
  const void* loaded_ = nullptr;
  int32_t rows_ = 0;
  int32_t depth_ = 0;
  std::bitset<kCached> cached_;
};

}  // namespace torchext::align
