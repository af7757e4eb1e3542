// out[b, d] = state[b, d] if position `step` of sentence b is valid, and otherwise 0.
#pragma once

#include "attention/positions.h"

namespace torchext::attention {

struct ZeroFinished {
  Positions positions;
  Indices step_tensor;  // on the device; if it is not given, `step` counts
  int64_t step = 0;
  Reals state;
  Reals out;
};

void zero_finished(const ZeroFinished& op, Queue queue);

}  // namespace torchext::attention
