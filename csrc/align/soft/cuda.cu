#include "align/soft/soft.h"
#include "align/wavefront.cuh"

namespace torchext::align {

void soft_sweep(const SoftParams& params, Workspace& work) { run_wavefront<SoftStrip>(params, work); }

}  // namespace torchext::align
