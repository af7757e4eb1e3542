// Losses over frames.
#pragma once

#include "core/fault.h"
#include "core/workspace.h"
#include "matrix/cells.h"

namespace torchext::matrix {

// Two scalars, both summed in a fixed order. With `mean`, the first is divided by the second, unless that is
// 0.
struct Totals {
  Reals first;
  Reals second;
  bool mean = false;
};

// loss[row] = log(sum of exp(logits[row])) - logits[row, target[row]], and the row's argmax.
struct Frames {
  Reals logits;
  Indices targets;  // [.., .., 1]
  Cells rows;
  void* normalisers = nullptr;  // two numbers a row, in the accumulation type
};

// `losses` is flat.
void cross_entropy(const Frames& frames, const Reals& losses, int64_t* argmax, FaultLog faults, Queue queue);
// The sum of the losses, and the number of rows that count.
void sum_frames(const Frames& frames, const Reals& losses, const Totals& totals, Workspace& work);
// `grad` is [.., .., 1] and `divisor` a scalar that is given for a mean, both in the accumulation type.
void cross_entropy_gradient(const Frames& frames, const Reals& grad, const Reals& divisor, const Reals& out,
                            Queue queue);

enum SparseFault : int8_t { kBadRow = 1, kBadColumn };

struct Entries {
  Reals probs;
  Indices rows;
  Indices columns;
  Reals weights;
  FaultLog faults;

  struct Entry {
    int64_t cell;  // its number, or -1 for a bad index
    double probability;
    double weight;
  };

  TORCHEXT_HD int64_t cell(int64_t row, int64_t column) const { return (row * probs.sizes[1]) + column; }

  TORCHEXT_HD Entry read(int64_t entry) const {
    const int64_t row = rows(entry);
    const int64_t column = columns(entry);
    const double weight = weights(entry);
    const bool good_row = in_range(row, probs.sizes[0]);
    if (good_row && in_range(column, probs.sizes[1])) return {cell(row, column), probs(row, column), weight};
    faults.report(good_row ? kBadColumn : kBadRow, entry, 0, good_row ? column : row);
    return {-1, kNaN, weight};
  }
};

// The sum over entries of weight * log(probs[row, column]), and the sum of the weights.
void sparse_likelihood(const Entries& entries, const Totals& totals, Workspace& work);

struct SparseGradients {
  Reals of_sum;  // the incoming ones, which are not given for a result that nobody used
  Reals of_total;
  Reals weights;
  Reals probs;  // flat, and not given if it is not wanted
  int64_t probs_bytes = 0;
};

void sparse_likelihood_gradients(const Entries& entries, const SparseGradients& grads, Workspace& work);

}  // namespace torchext::matrix
