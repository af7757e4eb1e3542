// Makes a batch where its arrays are, for lattices whose edges take one frame or none.
#pragma once

#include "structures/lattice/draft.h"

namespace torchext::lattice {

// As FrameLattices in torchext/structures/_build.py.
struct FrameLattices {
  Lists item_states;
  Lists item_edges;
  Ints state_frames;
  Ints sources;
  Ints targets;
  Ints words;
  Reals graph_scores;
  Reals acoustic_scores;
  Ints pdfs;
  Ints phones;
  Ints labels;
  int32_t flags = 0;
};

// Writes the records into what allocate(words) gives, and returns what each holds. It waits for sizes.
std::vector<Summary> build_records(Workspace& work, const FrameLattices& given,
                                   const std::function<uint32_t*(int64_t)>& allocate);

}  // namespace torchext::lattice
