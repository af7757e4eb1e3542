// Prepares a substitution matrix and its sequences.
#pragma once

#include "align/pairs.h"

namespace torchext::align {

// A copy on the device. It travels inside kernels' arguments, so that nothing waits and a CUDA graph keeps
// its own.
int32_t* send_words(Workspace& work, std::span<const int32_t> words);

// Replaces a side's symbols by indices of a matrix of this size, and marks the items that have one outside
// it. `letters` holds each character's index, or -1; without it, symbols are indices.
void encode(Workspace& work, Side& side, Array<const int32_t> letters, int64_t size, FaultLog faults);

}  // namespace torchext::align
