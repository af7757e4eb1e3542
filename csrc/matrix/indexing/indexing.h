// Operators that pick rows or columns: gathers, sums of ranges of columns, and splices of frames.
//
// Each gradient is a gather too: an element adds up its readers in their own order, in float64, so that
// nothing is added atomically. There `in` is the incoming gradient.
#pragma once

#include "core/fault.h"
#include "core/workspace.h"

namespace torchext::matrix {

// An index of -1 gives zeros.
struct Gathering {
  Reals in;
  Reals out;
  Indices index;
  FaultLog faults;
};

void gather_rows(const Gathering& op, Queue queue);
void gather_columns(const Gathering& op, Queue queue);

// The readers of row or column n are order[starts[n]] to order[starts[n + 1] - 1].
struct Collecting {
  Reals in;
  Reals out;
  Indices starts;
  Indices order;
};

void collect_rows(const Collecting& op, Queue queue);
void collect_columns(const Collecting& op, Queue queue);

struct ColumnRanges {
  Reals in;
  Reals out;
  Indices bounds;  // [K, 2]
  FaultLog faults;
};

void sum_ranges(const ColumnRanges& op, Queue queue);
void sum_ranges_gradient(const ColumnRanges& op, Workspace& work);

// The offsets travel as kernel arguments, of which there may be 4 KB.
constexpr int kMostOffsets = 256;

// out[b, t, k * D + d] = x[b, clamp(t + offsets[k], 0, length[b] - 1), d], and 0 from frame length[b] on.
struct Splicing {
  Reals in;
  Reals out;
  Indices lengths;
  FaultLog faults;
  int count = 0;
  int64_t offsets[kMostOffsets] = {};  // none larger in size than T
};

void splice(const Splicing& op, Queue queue);
void splice_gradient(const Splicing& op, Queue queue);

}  // namespace torchext::matrix
