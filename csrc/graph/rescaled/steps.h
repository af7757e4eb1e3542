// Instantiates the small steps, after parallel/steps_cpu.h or parallel/steps.cuh.
#pragma once

#include "graph/rescaled/prepare.h"
#include "graph/rescaled/results.h"
#include "parallel/steps.h"

namespace torchext {

template void for_each(const graph::rescaled::PrepareLists&, int64_t, Queue);
template void for_each(const graph::rescaled::PartialMaxima&, int64_t, Queue);
template void for_each(const graph::rescaled::PrepareFrames&, int64_t, Queue);
template void for_each(const graph::rescaled::PrepareEmissions&, int64_t, Queue);
template void for_each(const graph::rescaled::Settle&, int64_t, Queue);
template void for_each(const graph::rescaled::CellValues<graph::rescaled::Mode::kPlain>&, int64_t, Queue);
template void for_each(const graph::rescaled::CellValues<graph::rescaled::Mode::kLeaky>&, int64_t, Queue);
template void for_each(const graph::rescaled::CellValues<graph::rescaled::Mode::kCosts>&, int64_t, Queue);
template void for_each(const graph::rescaled::PartialSums&, int64_t, Queue);
template void for_each(const graph::rescaled::FrameFactors&, int64_t, Queue);
template void for_each(const graph::rescaled::AddSignal&, int64_t, Queue);

}  // namespace torchext
