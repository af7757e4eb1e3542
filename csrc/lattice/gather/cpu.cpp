#include "lattice/gather/gather.h"
#include "parallel/steps_cpu.h"

namespace torchext {

// Nearly every cell is a cache miss, so a block's scores are all requested before any is used.
template <>
void for_each(const lattice::ReadCells& step, int64_t count, Queue /*queue*/) {
  constexpr int64_t kBlock = 64;
  const Reals& scores = step.scoring.scores;
  parallel_for(count, kStepGrain, [&](int64_t begin, int64_t end) {
    dispatch_floating(scores.dtype, [&]<class T>() {
      for (int64_t first = begin; first < end; first += kBlock) {
        const int64_t last = smaller(first + kBlock, end);
        const int32_t item = step.item_frames.find(step.cells.frame.data[first]);
        const int64_t start = step.item_frames[item].begin;
        // Past the item's end this asks for the wrong memory, which does no harm.
        for (int64_t cell = first; cell < last; ++cell) {
          __builtin_prefetch(
              scores.at<T>(item, step.cells.frame.data[cell] - start, step.cells.pdf.data[cell]));
        }
        for (int64_t cell = first; cell < last; ++cell) step(cell);
      }
    });
  });
}

template void sum_lists(const lattice::SumPieces&, int64_t, Queue);
template void sum_lists(const lattice::SumEdges&, int64_t, Queue);
template void sum_lists(const lattice::MakeArcs&, int64_t, Queue);

}  // namespace torchext
