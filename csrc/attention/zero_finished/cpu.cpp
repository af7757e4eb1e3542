#include "attention/zero_finished/zero_finished.h"
#include "parallel/lines_cpu.h"

namespace torchext::attention {

void zero_finished(const ZeroFinished& op, Queue /*queue*/) {
  dispatch_floating(op.state.dtype, [&]<class T>() {
    parallel_lines(op.state.sizes[0], op.state.sizes[1], [&](int64_t begin, int64_t end) {
      for (int64_t sentence = begin; sentence < end; ++sentence) op.copy<T>(sentence, 0, 1);
    });
  });
}

}  // namespace torchext::attention
