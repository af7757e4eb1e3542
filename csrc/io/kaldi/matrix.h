// Kaldi's matrices: text, binary and the three compressed forms.
#pragma once

#include "io/kaldi/objects.h"

namespace torchext::io {

struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  // The values lie by row, in `doubles` if `wide` and otherwise in `floats`.
  bool wide = false;
  std::vector<float> floats;
  std::vector<double> doubles;
};

// Reuses the memory of `matrix`.
void read_matrix(Input& input, Matrix& matrix);

}  // namespace torchext::io
