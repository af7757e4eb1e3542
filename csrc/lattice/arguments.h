// Checks the arguments that the lattice operators share, and turns them into what kernels see.
#pragma once

#include "core/batch_arguments.h"
#include "lattice/gather/gather.h"

namespace torchext::lattice {

// A call on the device of the scores, or without them on that of the batch.
Call begin_call(const OptionalTensor& scores, const TensorList& lattices);

// One column of a table, after checking the table.
Array<const int32_t> column_of(const Call& call, const Tensor& table, Column column, const char* name);

Batch view_batch(const Call& call, std::span<const Tensor> tensors, const char* name);

// Requires [B, T, V] to cover the batch.
void require_fit(const Batch& batch, const int64_t (&sizes)[3], const char* name);

Scoring view_scoring(const Call& call, const Batch& batch, const OptionalTensor& scores,
                     const OptionalTensor& log_prior, const OptionalTensor& edge_scores,
                     double acoustic_scale, double graph_scale, double word_penalty);

struct ReferenceArguments {
  OptionalTensor pdfs;
  OptionalTensor phones;
  OptionalTensor classes;
  std::vector<int64_t> silence_phones;
  int64_t accuracy_unit = 0;
  bool one_silence_class = false;
  int64_t boost_unit = 0;
  double boost = 0;
  double max_silence = 0;
};

Targets view_targets(const Call& call, const Batch& batch, const Scoring& scoring,
                     const OptionalTensor& pdfs);
Reference view_reference(Call& call, const Batch& batch, const Scoring& scoring,
                         const ReferenceArguments& given);

// Raises what the kernels reported, if anything.
void raise_fault(const Call& call, const Targets& targets);

}  // namespace torchext::lattice
