// What the operators on encoder states [B, S, D] have in common.
#pragma once

#include "attention/groups.h"
#include "parallel/partial_sums.h"

namespace torchext::attention {

struct SharedStates {
  Groups groups;
  Reals states;

  TORCHEXT_HD int64_t length() const { return states.sizes[1]; }
  TORCHEXT_HD int64_t depth() const { return states.sizes[2]; }
  TORCHEXT_HD Extent extent(int64_t group) const { return groups.positions.extent(group); }
};

// out[n, s] = sum over d of Term::of(vectors[n, d], states[sentence of n, s, d], scales[d]) at valid
// positions, and 0 at the others. A term of zeros must be 0. Energy explains Term::kFactors.
template <class Term>
struct PairSums : SharedStates {
  Reals vectors;  // [N, D]
  Reals scales;   // [D], if Term::kScaled
  Reals out;      // [N, S], contiguous
};

// pair_sums_cpu.h and pair_sums.cuh define it.
template <class Term>
void pair_sums(const PairSums<Term>& op, Queue queue);

}  // namespace torchext::attention
