#include <algorithm>
#include <numeric>
#include <vector>

#include "attention/groups/groups.h"

namespace torchext::attention {

// A counting sort.
void sort_hypotheses(const Positions& positions, int32_t hypotheses, int32_t* starts, int32_t* order,
                     Workspace& /*work*/) {
  const int64_t size = positions.sentences + 2;
  std::vector<int64_t> sentences(hypotheses);
  std::fill_n(starts, size, 0);
  for (int32_t n = 0; n < hypotheses; ++n) {
    sentences[n] = positions.sentence_of(n);
    ++starts[sentences[n]];
  }
  std::partial_sum(starts, starts + size, starts);
  for (int32_t n = hypotheses; n-- > 0;) order[--starts[sentences[n]]] = n;
}

}  // namespace torchext::attention
