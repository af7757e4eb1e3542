#include "parallel/pass.h"

#include "attention/zero_finished/zero_finished.h"

namespace torchext::attention {
namespace {

// The columns of a row that stay: all or none.
TORCHEXT_DEVICE Extent kept(const ZeroFinished& op, int64_t sentence) {
  const int64_t position = op.step_tensor.given ? op.step_tensor(0) : op.step;
  if (position < 0) {
    op.positions.faults.report(kBadStep, sentence, 0, position);
    return {.bad = true};
  }
  const Extent extent = op.positions.extent(sentence);
  return {.length = extent.holds(position) ? op.state.sizes[1] : 0, .bad = extent.bad};
}

// On the GPU, 2^shift neighbouring steps share a row, with four to eight columns each.
template <class T>
void copy_rows(const ZeroFinished& op, Queue queue) {
  const int64_t width = op.state.sizes[1];
  const int shift = kOnGpu ? bits_for((width / 8) + 1) : 0;
  const auto copy = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t sentence = index >> shift;
    const Extent extent = kept(op, sentence);
    const T fill = extent.filler<Wide<T>>();
    const T* from = op.state.at<T>(sentence);
    T* to = op.out.at<T>(sentence);
    const int64_t step = kOnGpu ? int64_t{1} << shift : 1;
    for (int64_t d = index - (sentence << shift); d < width; d += step) {
      to[d] = extent.length > 0 ? from[d * op.state.strides[1]] : fill;
    }
  };
  for_each(copy, op.state.sizes[0] << shift, queue, width / 4);
}

}  // namespace

void zero_finished(const ZeroFinished& op, Queue queue) {
  dispatch_floating(op.state.dtype, [&]<class T>() { copy_rows<T>(op, queue); });
}

}  // namespace torchext::attention
