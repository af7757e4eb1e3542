// A value for each cell of a batch, addressed as the scores are.
#pragma once

#include "core/views.h"

namespace torchext::lattice {

struct CellValues {
  Lists item_frames;
  Array<int32_t> frame_ends;  // of each frame's cells
  Array<int32_t> pdfs;
  Array<double> values;

  // The frame's index in the batch, or -1 in the padding.
  TORCHEXT_HD int32_t frame(int32_t item, int64_t t) const {
    const Range frames = item_frames[item];
    return t < frames.size() ? frames.begin + static_cast<int32_t>(t) : -1;
  }

  TORCHEXT_HD Range cells(int32_t frame) const { return Lists{frame_ends, pdfs.size}[frame]; }

  // The first of the cells that has the pdf, or -1.
  TORCHEXT_HD int32_t position(const Range& cells, int64_t pdf) const {
    int32_t low = cells.begin;
    for (int32_t high = cells.end; low < high;) {
      const int32_t middle = low + ((high - low) / 2);
      if (pdfs[middle] < pdf) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < cells.end && pdfs[low] == pdf ? low : -1;
  }
  TORCHEXT_HD double find(const Range& cells, int64_t pdf) const { return values[position(cells, pdf)]; }
};

}  // namespace torchext::lattice
