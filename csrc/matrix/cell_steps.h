// Puts the steps of cells.h on the launcher of parallel/steps.h. Only a cpu.cpp or cuda.cu includes this.
#pragma once

#include "matrix/cells.h"

#ifdef __CUDACC__
#include "parallel/steps.cuh"
#else
#include "parallel/steps_cpu.h"
#endif

namespace torchext::matrix {

template <class Op, class T>
struct CellStep {
  Cells cells;
  Op op;

  TORCHEXT_STEP void operator()(int64_t index) const { op.template operator()<T>(cells[index]); }
};

template <class Op>
void for_each_cell(const Op& op, Queue queue) {
  const Cells cells = op.cells();
  dispatch_floating(op.out.dtype,
                    [&]<class T>() { for_each(CellStep<Op, T>{cells, op}, cells.count, queue); });
}

}  // namespace torchext::matrix
