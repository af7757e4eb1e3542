// The algorithms that are made of the others.
#include "parallel/algorithms.h"

#include "core/errors.h"

namespace torchext {

Lists lists_of(Workspace& work, Array<int32_t> sizes) {
  if (sizes.size == 0) return {};
  scan(work, sizes);
  const int32_t total = work.read(sizes.data + sizes.size - 1);
  require(in_range(total, std::numeric_limits<int32_t>::max()),
          "the batch is too large: one of its tables needs 2^31 - 1 entries or more");
  return {sizes, total};
}

Kept compact(Workspace& work, Array<const bool> keep) {
  Kept kept = compact_padded(work, keep);
  kept.old_of_new.size = work.read(kept.count);
  return kept;
}

}  // namespace torchext
