// The least edit distance between each item's reference and the words of any of its paths.
#pragma once

#include "core/fault.h"
#include "core/workspace.h"
#include "structures/lattice/layout.h"

namespace torchext::lattice {

struct OracleParams {
  Indices references;  // [B, U]
  Indices lengths;     // [B]
  FaultLog faults;
  int64_t* errors = nullptr;
};

void find_oracle_errors(Workspace& work, const Batch& batch, const OracleParams& params);

}  // namespace torchext::lattice
