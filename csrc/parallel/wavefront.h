// Dynamic programmes over a table whose cells depend on their neighbours above, to the left and between.
//
// A *pair* is one table, with a row for each element of one sequence and a column for each of another. A
// *strip* owns kRows consecutive rows, keeps their state in registers, and crosses the columns one by one:
//
//   Params                                   with count(), the largest height() and width(), and pair(index),
//                                            whose result has its own height and width, 0 by default
//   int32_t begin(params, pair, first_row)   sets up the left edge; returns how many steps to take
//   Carry top(params, column)                what enters a column from the table's upper edge
//   Carry step(params, carry, column)        takes the carry of the strip above, gives that of the one below
//   Partial partial(params), merge(x, y)     the strips' shares of the result; Partial{} changes nothing
//   finish(params, pair, partial)            writes the result, even for a pair without rows
//
// Carry and Partial are whole 32-bit words; top, merge and finish are static. A strip inherits StripDefaults.
#pragma once

#include "parallel/pass.h"

namespace torchext {

struct StripDefaults {
  static constexpr int kLag = 1;  // the columns by which a strip's carry trails the one it took, plus 1
  // Above 1, the GPU has a second loop without branches, this many steps long, for when all lanes are busy.
  static constexpr int kUnroll = 1;
};

}  // namespace torchext

#ifdef __CUDACC__
#include "parallel/wavefront.cuh"
#else
#include "parallel/wavefront_cpu.h"
#endif

namespace torchext {

// For a pass. `cell_cost` is a generous guess at the nanoseconds that the CPU takes for a cell.
template <class Strip>
void run_strips(const typename Strip::Params& params, [[maybe_unused]] Workspace& work,
                [[maybe_unused]] double cell_cost) {
#ifdef __CUDACC__
  run_wavefront<Strip>(params, work);
#else
  refuse_bindings<Strip>();
  run_jobs<StripWorker<Strip> >(params, params.count(), cell_cost * params.height() * params.width());
#endif
}

}  // namespace torchext
