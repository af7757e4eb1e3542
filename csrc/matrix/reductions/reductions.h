// Sums and norms over runs of columns, the diagonal of a product, and their gradients.
#pragma once

#include "core/workspace.h"
#include "matrix/cells.h"

namespace torchext::matrix {

struct Groups {
  Cells cells;       // (i, j) is a row, and k a group in it
  int64_t size = 0;  // of a group
  Reals a;
  Reals b;       // for operators with two operands
  Reals out;     // contiguous and shaped like a, for those that write
  Reals result;  // one value a group, set by number
  Reals given;   // one value a group
};

// result = the p-norm of a. If `out` is given, that gets the norm's gradient times `given` instead.
void group_norms(const Groups& groups, double p, Queue queue);

// result = the sum of a * b. If `out` is given, it gets a * given: together, both gradients of scale_groups.
void group_dots(const Groups& groups, Queue queue);

// out = in * scales, with a scale for each `group_size` columns.
void scale_groups(const Reals& in, const Reals& scales, const Reals& out, int64_t group_size, Queue queue);

TORCHEXT_HD bool lies_along_columns(const Strided& view) {
  return view.strides[1] == 1 && view.strides[2] != 1;
}

// out[m] = sum over k of a[m, k] * b[m, k], where b is the product's right operand, transposed. If both lie
// along k, group_dots is faster.
void diag_matmul_by_squares(const Reals& a, const Reals& b, const Reals& out, Workspace& work);

// Its gradient: out = in * factors, where `factors` is constant along rows or along columns.
void scale_squares(const Reals& in, const Reals& factors, const Reals& out, bool by_row, Queue queue);

}  // namespace torchext::matrix
