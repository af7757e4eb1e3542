// Many small products of unlike shapes. A library takes longer to launch each than the GPU does to compute
// it.
#pragma once

#include "parallel/products.h"

namespace torchext::matrix {

// As `multiply`, but all of one dtype. It returns false, and does nothing, where `multiply` is the faster.
bool multiply_small(std::span<const Product> products, Queue queue);

}  // namespace torchext::matrix
