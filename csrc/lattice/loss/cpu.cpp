#include "lattice/loss/loss.h"
#include "parallel/lines_cpu.h"
#include "parallel/steps_cpu.h"

namespace torchext {

template void sum_groups(const lattice::SettleItems&, int64_t, Queue);
template void for_each(const lattice::ScaleEdges&, int64_t, Queue);

void lattice::normalize_frames(const NormalizeParams& params, Queue /*queue*/) {
  const Reals& scores = params.scores;
  const int64_t width = scores.sizes[2];
  dispatch_floating(scores.dtype, [&]<class T>() {
    using Real = Wide<T>;
    parallel_lines(params.notes.size, width, [&](int64_t begin, int64_t end) {
      Line<Real> line;
      for (auto frame = static_cast<int32_t>(begin); frame < end; ++frame) {
        OnlineSoftmax<Real> softmax;
        if (const T* row = params.row<T>(frame)) {
          const Real* x = line.read(scores, row - scores.at<const T>(0), scores.strides[2], width);
          softmax.peak = max_line<Real>(width, [&](int64_t i) { return x[i]; });
          const Real shift = shift_for(softmax.peak);
          softmax.sum = sum_line<Real>(width, [&](int64_t i) { return exponential(x[i] - shift); });
        }
        params.finish(frame, softmax);
      }
    });
  });
}

}  // namespace torchext
