// Best paths through boxes: parts of a pair's table, with a's symbols on the rows.
//
// The tie rule: walking back from the end, take an insertion if a best path allows it, else a deletion, else
// a pair. The recurrence is that of score/score.h. Each state can also carry a mark, which it takes from its
// predecessor under the rule, so one pass in linear memory finds where the path crosses a row.
#pragma once

#include "align/pairs.h"

namespace torchext::align {

enum Move : uint8_t { kInsertion, kDeletion, kPair, kAnyMove };

enum class Task : int8_t {
  kTrace,   // records every cell's choices, and walks back
  kSplit,   // marks the column and the move by which the path enters the middle row
  kLocate,  // finds the local path's last cell, and marks its first
};

// The columns of `boxes`. kBefore is the move that led to the box, and kLast the one that must end it.
enum BoxField : int8_t { kItemA, kItemB, kStartA, kEndA, kStartB, kEndB, kBefore, kLast, kBoxFields };

struct Box : Pair {
  bool after_insertion = false;
  int32_t last = kAnyMove;
};

struct Marked {
  int64_t score;
  int64_t mark;
};

// A row of `results`.
struct Outcome {
  int64_t score = 0;
  int64_t mark = 0;  // column * 4 + move from kSplit; row * 2^32 + column from kLocate
  int64_t end = 0;   // row * 2^32 + column, or 0 if nothing was found
};

struct PathParams {
  Pairs pairs;
  Scoring scoring;
  Indices boxes;
  int32_t most_rows = 0;
  int32_t most_columns = 0;
  Outcome* results = nullptr;
  uint32_t* choices = nullptr;    // [box][strip][column], a byte a row
  uint8_t* operations = nullptr;  // [box][most_rows + most_columns], filled from the end

  static constexpr int kStripRows = 4;

  TORCHEXT_HD int64_t count() const { return boxes.sizes[0]; }
  TORCHEXT_HD int32_t height() const { return most_rows; }
  TORCHEXT_HD int32_t width() const { return most_columns; }
  TORCHEXT_HD int64_t choice_index(int64_t box, int32_t row, int32_t column) const {
    return (((box * divide_up(most_rows, kStripRows)) + (row / kStripRows)) * most_columns) + column;
  }

  TORCHEXT_HD Box pair(int64_t index) const {
    const auto field = [&](BoxField name) { return boxes(index, name); };
    const auto inside = [&](BoxField start, BoxField end, int32_t length, int32_t most) {
      return in_range(field(end), length + 1) && in_range(field(start), field(end) + 1) &&
             field(end) - field(start) <= most;
    };
    Box box;
    box.output = index;
    if (!in_range(field(kItemA), pairs.rows.count()) || !in_range(field(kItemB), pairs.columns.count()))
      return box;
    const Pair whole = pairs.items(field(kItemA), field(kItemB));
    if (!whole.valid || !inside(kStartA, kEndA, whole.height, most_rows) ||
        !inside(kStartB, kEndB, whole.width, most_columns)) {
      return box;
    }
    return {{whole.rows.from(field(kStartA)), whole.columns.from(field(kStartB)), index,
             static_cast<int32_t>(field(kEndA) - field(kStartA)),
             static_cast<int32_t>(field(kEndB) - field(kStartB)), true},
            field(kBefore) == kInsertion,
            static_cast<int32_t>(field(kLast) & kAnyMove)};
  }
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
    if (!box.valid) outcome.score = kInvalid;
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

// Follows a box's choices from its last cell, and writes the letters of a CIGAR.
struct Walk {
  PathParams params;

  TORCHEXT_HD void operator()(int64_t index) const {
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
  }
};

void find_paths(Task task, const PathParams& params, Workspace& work);

}  // namespace torchext::align
