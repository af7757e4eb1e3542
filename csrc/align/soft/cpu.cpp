#include "align/relay.h"
#include "align/soft/soft.h"

namespace torchext::align {

void soft_sweep(const SoftParams& params, Workspace& /*work*/) {
  constexpr double kCellCost = 40;
  run_strips<SoftStrip>(params, kCellCost);
}

}  // namespace torchext::align
