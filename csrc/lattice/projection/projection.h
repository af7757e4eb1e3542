// An output layer, computed only where lattices read it. For an entry e at row r = (b, t) and pdf v,
//
//   score[e] = hidden[r] . weight[v] + bias[v]
//
// So with g the scores' gradient, that of hidden[r] sums g[e] weight[v] over the row's entries, and that of
// weight[v] sums g[e] hidden[r] over the pdf's. An entry whose g is 0 takes no part.
#pragma once

#include "core/workspace.h"
#include "structures/lattice/layout.h"

namespace torchext::lattice {

// The batch's cells, then those of the numerators or the reference's pdf in each frame, if there is either.
struct Entries {
  static constexpr int kParts = 2;
  Array<int32_t> rows;  // b * T + t
  Array<int32_t> pdfs;
  Array<Range> spans;  // [B * T, kParts]: a row's entries
};

// The spans start as zeros.
void list_entries(Workspace& work, const Batch& batch, const Batch& numerators, const Indices& targets,
                  int64_t frames, const Entries& entries);

struct Layer {
  Reals hidden;  // [B, T, D]
  Reals weight;  // [V, D]
  Reals bias;

  TORCHEXT_HD int64_t rows() const { return hidden.sizes[0] * hidden.sizes[1]; }
  TORCHEXT_HD int64_t pdfs() const { return weight.sizes[0]; }
  TORCHEXT_HD int64_t width() const { return weight.sizes[1]; }
  TORCHEXT_HD bool has(int32_t row, int32_t pdf) const {
    return in_range(row, rows()) && in_range(pdf, pdfs());
  }
  TORCHEXT_HD int64_t hidden_offset(uint32_t row) const {
    const auto frames = static_cast<uint32_t>(hidden.sizes[1]);
    return hidden.offset(row / frames, row % frames);
  }
};

// Scores and their gradient have the layer's wide dtype. An entry outside the layer scores NaN.
void project(Workspace& work, const Layer& layer, const Entries& entries, void* scores);

// The gradients are contiguous. One that is not `given` is not wanted.
void project_backward(Workspace& work, const Layer& layer, const Entries& entries, const void* grad,
                      const Layer& gradients);

}  // namespace torchext::lattice
