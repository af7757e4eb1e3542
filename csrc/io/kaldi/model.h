// The transition model at the head of a Kaldi model file.
#pragma once

#include "io/kaldi/objects.h"

namespace torchext::io {

// Indexed by transition-id; entry 0 is unused. topology.h says what the states are.
struct Model {
  std::vector<int32_t> pdfs{-1};
  std::vector<int32_t> phones{-1};
  std::vector<int32_t> states{-1};
  std::vector<int32_t> hmm_states{-1};
  std::vector<int32_t> next_states{-1};
  std::vector<double> log_probs;
};

Model read_model(Input& input);

}  // namespace torchext::io
