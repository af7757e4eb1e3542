// Which positions of B sentences are valid, and which sentence each of N hypotheses reads.
#pragma once

#include "core/fault.h"
#include "parallel/extent.h"

namespace torchext::attention {

enum FaultKind : int8_t { kBadIndex = 1, kBadLength, kBadStep };

struct Positions {
  Indices lengths;  // [B]
  Strided mask;     // [B, S]
  Indices index;    // [N]
  int64_t sentences = 0;
  int64_t width = 0;
  FaultLog faults;

  // A bad index gives B, the sentence after the last.
  TORCHEXT_HD int64_t sentence_of(int64_t hypothesis) const {
    if (!index.given) return hypothesis;
    const int64_t sentence = index(hypothesis);
    if (in_range(sentence, sentences)) return sentence;
    faults.report(kBadIndex, hypothesis, 0, sentence);
    return sentences;
  }

  TORCHEXT_HD Extent extent(int64_t sentence) const {
    Extent extent;
    extent.bad = sentence == sentences;
    if (extent.bad) return extent;
    if (mask.given) {
      extent.mask = mask.at<const uint8_t>(sentence);
      extent.mask_stride = mask.strides[1];
    }
    const int64_t length = lengths.given ? lengths(sentence) : width;
    extent.bad = length < 0 || length > width;
    extent.length = extent.bad ? 0 : length;
    if (extent.bad) faults.report(kBadLength, sentence, 0, length);
    return extent;
  }
};

}  // namespace torchext::attention
