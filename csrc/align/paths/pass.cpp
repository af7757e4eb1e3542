#include "align/paths/counts.h"
#include "align/paths/paths.h"

namespace torchext::align {

struct Marked {
  int64_t score;
  int64_t mark;
};

template <Task kTask>
class PathStrip : public StripDefaults {
 public:
  using Params = PathParams;
  using Partial = Outcome;
  struct Carry {
    Marked best;
    Marked down;
  };
  static constexpr int kRows = PathParams::kStripRows;

  TORCHEXT_HD int32_t begin(const Params& params, const Box& box, int32_t first_row) {
    const Scoring& scoring = params.scoring;
    first_row_ = first_row;
    last_row_ = box.height - 1 - first_row;
    middle_row_ = ((box.height - 1) / 2) - first_row;
    last_ = box.last;
    // A path down the left edge enters the middle row in column 0 by an insertion, whose mark is 0.
    const auto left = [&](int64_t rows) {
      return box.after_insertion ? -rows * scoring.extend : scoring.edge(rows);
    };
    corner_ = {left(first_row), 0};
    for (int row = 0; row < kRows; ++row) {
      tokens_[row] = box.rows[first_row + smaller(row, last_row_)];
      best_[row] = {left(first_row + row + 1), 0};
      across_[row] = {best_[row].score - scoring.open, 0};
    }
    if (kTask != Task::kLocate && last_row_ < kRows) outcome_ = {left(box.height), 0, 1};
    if (kTask == Task::kTrace) choices_ = params.choices + params.choice_index(box.output, first_row, 0);
    columns_.begin(box.columns, box.width);
    return box.width;
  }
  static TORCHEXT_HD Carry top(const Params& params, int32_t column) {
    const int64_t cell = params.scoring.edge(column + 1);
    return {{cell, 0}, {cell - params.scoring.open, 0}};
  }

  TORCHEXT_HD Carry step(const Params& params, const Carry& above, int32_t column) {
    const Scoring& scoring = params.scoring;
    const int64_t token = columns_.take(column);
    Marked diagonal = corner_;
    Marked down = above.down;
    corner_ = above.best;
    uint32_t choices = 0;
    TORCHEXT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Marked pair = {diagonal.score + scoring.substitution(tokens_[row], token), diagonal.mark};
      if constexpr (kTask == Task::kLocate) {
        const int64_t place = (int64_t{first_row_ + row} << 32) + column;
        if (diagonal.score <= 0) pair = {pair.score - diagonal.score, place};
        if (row <= last_row_ && pair.score > 0) {
          outcome_ = merge(outcome_, {pair.score, pair.mark, place + (int64_t{1} << 32) + 1});
        }
      } else if (kTask == Task::kSplit && row == middle_row_) {
        pair.mark = (int64_t{column + 1} * 4) + kPair;
        down.mark = (int64_t{column + 1} * 4) + kInsertion;
      }
      diagonal = best_[row];
      const Marked across = across_[row];
      // The cell's state, given the move that follows: the choices are indexed by that move.
      const auto choose = [&](Move next, int64_t after_down, int64_t after_across, int64_t after_pair) {
        Marked chosen = {down.score - after_down, down.mark};
        uint32_t move = kInsertion;
        prefer(chosen, move, {across.score - after_across, across.mark}, kDeletion);
        prefer(chosen, move, {pair.score - after_pair, pair.mark}, kPair);
        choices |= move << ((8 * row) + (2 * next));
        return chosen;
      };
      best_[row] = choose(kPair, 0, 0, 0);
      if (kTask != Task::kLocate && row == last_row_) {
        Marked end = best_[row];
        if (last_ != kAnyMove) end = last_ == kPair ? pair : down;
        outcome_ = {end.score, end.mark, 1};
      }
      across_[row] = choose(kDeletion, scoring.open, scoring.extend, scoring.open);
      down = choose(kInsertion, scoring.extend, scoring.open, scoring.open);
    }
    if constexpr (kTask == Task::kTrace) choices_[column] = choices;
    return {best_[kRows - 1], down};
  }

  TORCHEXT_HD Partial partial(const Params& /*params*/) const { return outcome_; }
  // Of equal local paths, the one that ends first in a, and then in b.
  static TORCHEXT_HD Partial merge(const Partial& x, const Partial& y) {
    if (x.end == 0 || y.end == 0) return x.end == 0 ? y : x;
    return x.score > y.score || (x.score == y.score && x.end < y.end) ? x : y;
  }
  static TORCHEXT_HD void finish(const Params& params, const Box& box, Partial outcome) {
    if (box.height == 0) outcome.score = params.scoring.edge(box.width);
    if (!box.valid) outcome.score = kInvalidInteger;
    params.results[box.output] = outcome;
  }

 private:
  static TORCHEXT_HD void prefer(Marked& chosen, uint32_t& move, const Marked& other, Move other_move) {
    const bool better = other.score > chosen.score;
    chosen.score = larger(chosen.score, other.score);
    chosen.mark = kTask != Task::kTrace && better ? other.mark : chosen.mark;
    move += static_cast<uint32_t>(better) * (other_move - move);
  }

  Reader<int64_t> columns_;
  int64_t tokens_[kRows] = {};
  Marked best_[kRows] = {};
  Marked across_[kRows] = {};
  Marked corner_ = {};
  Outcome outcome_;
  uint32_t* choices_ = nullptr;
  int32_t first_row_ = 0;
  int32_t last_row_ = 0;
  int32_t middle_row_ = 0;
  int32_t last_ = kAnyMove;
};

void count_errors(const PairParams& params, Workspace& work) { run_strips<CountStrip>(params, work, 2); }

void find_paths(Task task, const PathParams& params, Workspace& work) {
  constexpr double kCellCost = 6;
  if (task == Task::kLocate) return run_strips<PathStrip<Task::kLocate>>(params, work, kCellCost);
  if (task == Task::kSplit) return run_strips<PathStrip<Task::kSplit>>(params, work, kCellCost);
  run_strips<PathStrip<Task::kTrace>>(params, work, kCellCost);

  // Follows a box's choices from its last cell, and writes the letters of a CIGAR.
  const auto walk = TORCHEXT_LAMBDA(int64_t index) {
    const Box box = params.pair(index);
    uint8_t* letter = params.operations + ((index + 1) * (params.most_rows + params.most_columns));
    int32_t row = box.height;
    int32_t column = box.width;
    uint32_t move = kPair;
    for (int32_t forced = box.last; row > 0 || column > 0; forced = kAnyMove) {
      if (row == 0 || column == 0) {
        move = row == 0 ? kDeletion : kInsertion;
      } else if (forced != kAnyMove) {
        move = forced;
      } else {
        const uint32_t choices = params.choices[params.choice_index(index, row - 1, column - 1)];
        move = (choices >> ((8 * ((row - 1) % PathParams::kStripRows)) + (2 * move))) & 3U;
      }
      row -= move == kDeletion ? 0 : 1;
      column -= move == kInsertion ? 0 : 1;
      if (move == kPair) {
        *--letter = box.rows[row] == box.columns[column] ? '=' : 'X';
      } else {
        *--letter = move == kInsertion ? 'I' : 'D';
      }
    }
  };
  for_each_task(walk, params.count(), work.queue());
}

}  // namespace torchext::align
