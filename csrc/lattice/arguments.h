// Checks the arguments that the lattice operators share, and turns them into what kernels see.
#pragma once

#include "lattice/passes.h"
#include "lattice/rows/rows.h"
#include "structures/lattice/tensors.h"

namespace torchext::lattice {

// A call on the device of the scores, or without them on that of the batch.
Call begin_call(const OptionalTensor& scores, const TensorList& lattices);

// Requires [B, T, V] to cover the batch.
void require_fit(const Batch& batch, const int64_t (&sizes)[3], const char* name);

// Without tensors, it has no items.
Batch view_numerators(const Call& call, const TensorList& numerators, const Batch& batch);

// `scores` is [B, T, V], or a Projection's vector.
Scoring view_scoring(const Call& call, const Batch& batch, const OptionalTensor& scores,
                     const OptionalTensor& log_prior, const OptionalTensor& edge_scores,
                     double acoustic_scale, double graph_scale, double word_penalty);

struct ReferenceArguments {
  OptionalTensor pdfs;
  OptionalTensor phones;
  bool whole = false;
  OptionalTensor classes;
  std::vector<int64_t> silence_phones;
  int64_t accuracy_unit = 0;
  bool one_silence_class = false;
  int64_t boost_unit = 0;
  double boost = 0;
  double max_silence = 0;
  int64_t num_pdfs = 0;  // V, which scores that are kept by cell do not tell
};

Targets view_targets(const Call& call, const Batch& batch, const Scoring& scoring, const OptionalTensor& pdfs,
                     int64_t num_pdfs);
Reference view_reference(Call& call, const Batch& batch, const Scoring& scoring,
                         const ReferenceArguments& given);

// Raises what the kernels reported, if anything.
void raise_fault(const Call& call, const Targets& targets);

// What a forward operator keeps for _lattice_backward, as parts of one float64 tensor. Its size must agree
// with torchext.lattice._total.saved_like.
struct Saved {
  struct Marks {
    Array<double> edges;
    CellValues cells;
  };

  Tensor tensor;
  Array<double> weights;  // as in ItemFactors
  Array<FrameNote> notes;
  Marks lattices;
  Marks numerators;

  // Allocates the tensor unless it is given.
  Saved(const Call& call, const Batch& batch, const Batch& numerator_batch, const OptionalTensor& given = {});
};

}  // namespace torchext::lattice
