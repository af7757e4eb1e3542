// For given word sequences, the log of the sum over the paths that have just those words.
#pragma once

#include "lattice/skeleton/skeleton.h"

namespace torchext::lattice {

struct Sequences {
  Indices words;    // [B, n, W]
  Indices lengths;  // [B, n]. An item's list ends at the first that is not from 0 to W
};

// Both wait. `sums` is [B, n].
void sum_paths(Workspace& work, const Skeleton& skeleton, const Sequences& sequences, Array<double> sums);

// The gradient of the edges' whole scores, which starts as zeros.
void differentiate_sums(Workspace& work, const Skeleton& skeleton, const Sequences& sequences,
                        const Reals& grad, const Lists& item_edges, Array<double> by_edge);

}  // namespace torchext::lattice
