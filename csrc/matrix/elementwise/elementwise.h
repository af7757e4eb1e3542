// Functions of the elements at one position of tensors of one shape and dtype.
#pragma once

#include "core/fault.h"
#include "core/views.h"

namespace torchext::matrix {

struct Operands {
  Reals inputs[4];
  Reals results[3];
  FaultLog faults;
};

// A gradient's inputs are the function's and then the incoming one. It has a result for each of the former.
void mul_div(const Operands& a_b_c, Queue queue);
void mul_div_gradient(const Operands& operands, Queue queue);

// In place. `rates`, if given, holds l1 and lr.
void l1_step(const Operands& weight_grad, double l1, double lr, const double* rates, Queue queue);

// Both of the rule's cases multiply the bias by r / target, held between 1 / max_factor and max_factor.
struct BiasRule {
  double target = 0;
  double max_factor = 0;
  double total = 0;
};

void rescale_bias(const Operands& bias_activity, const BiasRule& rule, Queue queue);
void rescale_bias_gradient(const Operands& operands, const BiasRule& rule, Queue queue);

}  // namespace torchext::matrix
