#include <cstring>

#include "lattice/rows/rows.h"
#include "parallel/lines_cpu.h"
#include "parallel/threads.h"

namespace torchext::lattice {

void write_rows(const RowsParams& params, Queue /*queue*/) {
  const int64_t items = params.result.sizes[0];
  const int64_t frames = params.result.sizes[1];
  const int64_t width = params.result.sizes[2];
  if (width == 0) return;
  constexpr int64_t kGrainEntries = 1 << 16;
  dispatch_floating(params.result.dtype, [&]<class T>() {
    parallel_for(items * frames, divide_up(kGrainEntries, width), [&](int64_t begin, int64_t end) {
      using Real = Wide<T>;
      Line<Real> read;
      Line<Real> written;
      for (int64_t index = begin; index < end; ++index) {
        const Row<T> row(params, static_cast<int32_t>(index / frames), index % frames);
        T* out = static_cast<T*>(params.result.data) + (index * width);
        if (row.has_softmax()) {
          const Reals& scores = params.scores;
          const Real* x = read.read(scores, row.scores() - scores.at<const T>(0), scores.strides[2], width);
          Real* wide = written.room(width);
          vectorised([&, copy = row] {
            for (int64_t pdf = 0; pdf < width; ++pdf)
              wide[pdf] = copy.ce_scale() * exponential(copy.log_softmax(x[pdf]));
          });
          narrow(wide, width, params.result, index * width);
        } else {
          std::memset(static_cast<void*>(out), 0, width * sizeof(T));
        }
        row.write_reference({out, 0, width}, 0, 1);
        row.write_cells({out, 0, width}, 0, 1);
      }
    });
  });
}

}  // namespace torchext::lattice
