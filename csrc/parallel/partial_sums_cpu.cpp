#include <vector>

#include "parallel/partial_sums.h"
#include "parallel/threads.h"

namespace torchext {

template <class Real>
void add_partial_sums(const Real* partials, int64_t parts, int64_t count, const Reals& out, Queue /*queue*/) {
  constexpr int64_t kGrain = 4096;
  const Reals flat = flattened(out);
  parallel_for(count, kGrain, [&](int64_t begin, int64_t end) {
    std::vector<double> sums(end - begin);
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t i = begin; i < end; ++i) sums[i - begin] += partials[(part * count) + i];
    }
    for (int64_t i = begin; i < end; ++i) flat.set(i, sums[i - begin]);
  });
}

template void add_partial_sums(const float*, int64_t, int64_t, const Reals&, Queue);
template void add_partial_sums(const double*, int64_t, int64_t, const Reals&, Queue);

}  // namespace torchext
