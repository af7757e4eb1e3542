// Best paths through boxes: parts of a pair's table, with a's symbols on the rows.
//
// The tie rule: walking back from the end, take an insertion if a best path allows it, else a deletion, else
// a pair. The recurrence is that of score/score.h. Each state can also carry a mark, which it takes from its
// predecessor under the rule, so one pass in linear memory finds where the path crosses a row.
#pragma once

#include "align/pairs.h"
#include "align/scoring.h"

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

// `results` is [3, pairs]: substitutions, insertions and deletions.
void count_errors(const PairParams& params, Workspace& work);

void find_paths(Task task, const PathParams& params, Workspace& work);

}  // namespace torchext::align
