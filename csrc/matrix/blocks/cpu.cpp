#include "matrix/blocks/small_products.h"

namespace torchext::matrix {

// The CPU launches nothing.
bool multiply_small(std::span<const Product> /*products*/, Queue /*queue*/) { return false; }

}  // namespace torchext::matrix
