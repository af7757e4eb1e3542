// y = softmax(scale * x) or its logarithm over the valid positions of each row, and the gradient from y.
#pragma once

#include "attention/positions.h"

namespace torchext::attention {

struct SoftmaxRows {
  static constexpr bool kMasked = true;

  Reals out;
  Positions positions;
  double scale = 1;

  TORCHEXT_HD Extent extent(int64_t hypothesis) const {
    return positions.extent(positions.sentence_of(hypothesis));
  }
};

void softmax(const SoftmaxRows& rows, const Reals& scores, bool log, Queue queue);
void softmax_gradient(const SoftmaxRows& rows, const Reals& grad, const Reals& result, bool log, Queue queue);

}  // namespace torchext::attention
