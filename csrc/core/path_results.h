// The tensors of a BestPath, which lattices and graphs both return.
#pragma once

#include "core/binding.h"

namespace torchext {

struct PathResults {
  Tensor score, pdfs, words, word_frames, word_lengths;

  // The words and their frames start as zeros.
  PathResults(const Call& call, DType dtype, int64_t items, int64_t frames, int64_t most_words)
      : score(call.empty({items}, dtype)),
        pdfs(call.empty({items, frames}, DType::kInt64)),
        words(call.empty({items, most_words}, DType::kInt64)),
        word_frames(call.empty({items, most_words}, DType::kInt64)),
        word_lengths(call.empty({items}, DType::kInt64)) {
    call.fill_bytes(words, 0);
    call.fill_bytes(word_frames, 0);
  }
};

inline int64_t* longs(const Tensor& tensor) { return static_cast<int64_t*>(tensor.data_ptr()); }

}  // namespace torchext
