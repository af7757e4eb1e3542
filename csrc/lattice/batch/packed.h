// One lattice's tables in one int32 tensor, and the batch that is their concatenation.
#pragma once

#include "core/batch_arguments.h"
#include "lattice/batch/tables.h"

namespace torchext::lattice {

inline Ints ints(const Call& call, const Tensor& tensor, const char* name) {
  const auto array = call.array<const int32_t>(tensor, name);
  return {array.data, static_cast<size_t>(array.size)};
}

// Which kind of lattice packed tables belong to. A word lattice's slots and holders are only counted,
// because align_edges fills them.
enum class Kind : int8_t { kPlain, kWithPhones, kWords };

Tensor pack(const Call& call, const Tables& tables, Kind kind, const Tensor& graph_scores,
            const Tensor& acoustic_scores);

// The tensors of layout.h; for word lattices, with the units and options after them.
TensorList concatenate(const Call& call, const TensorList& packed, bool words);

}  // namespace torchext::lattice
