// The joiner inside the loss. For each node,
//
//   hidden = keep * activation(encoded[t] + predicted[u])        logits = weight @ hidden + bias
//
// Neither is kept. The forward pass reduces the logits to a Node, and the backward pass forms them again for
// the nodes that have mass. The GPU rounds hidden values to the inputs' dtype for its products. Logits are
// never rounded.
#pragma once

#include "transducer/lattices.h"

namespace torchext::transducer {

// The order of ACTIVATIONS in torchext/transducer/_joint.py.
enum class Activation : int8_t { kTanh, kRelu };

// Four tensors of one dtype.
struct Joiner {
  Reals encoded;    // [B, T, J]
  Reals predicted;  // [B, U + 1, J]
  Reals weight;     // [V + D, J]
  Reals bias;       // [V + D], if given
  Activation activation = Activation::kTanh;
  double dropout = 0;
  const int64_t* seed = nullptr;  // with dropout
};

// Contiguous. The first two are given together or not at all, and so are the last two.
struct JoinerGradients {
  Reals encoded;
  Reals predicted;
  Reals weight;
  Reals bias;
};

// Each may wait for the GPU once, for a count of nodes, unless a CUDA graph is being captured.
void summarise(Workspace& work, const Lattices& lattices, const Joiner& joiner);
void differentiate(Workspace& work, const Lattices& lattices, const Joiner& joiner, const Incoming& incoming,
                   double skip_below, const JoinerGradients& gradients);

}  // namespace torchext::transducer
