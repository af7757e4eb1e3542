// A batch of lattices as operators take and return it.
#pragma once

#include "core/batch_arguments.h"
#include "structures/lattice/draft.h"

namespace torchext::lattice {

// The fields of LatticeTensors and WordTensors in torchext/structures/_tables.py, in their order.
enum Field : int8_t {
  kEndsField,     // int32 [kBatchTables, B]
  kRecordsField,  // int32
  // These are empty until align_edges makes them. The first two have kSizeBias spare entries.
  kSlotCellsField,
  kHolderPiecesField,
  kPieceScoresField,
  // Sizes, as [n + kSizeBias, 0]. The first is that of each table up to kCells.
  kTotalsField,
  kLongestField = kTotalsField + (kCells + 1),
  kMostWordsField,
  kPdfCountField,
  kHasPhonesField,
  kLatticeFields,
  // A word batch goes on with the sizes of kSlots, kHolders and kOptions.
  kWordTotalsField = kLatticeFields,
  kTransitionsField = kWordTotalsField + 3,  // float64: the HMMs' log transition matrices
  kWordFields,
};

// Checks the tensors of a LatticeBatch.
Batch view_batch(const Call& call, std::span<const Tensor> tensors, const char* name);

// A batch's tensors, less a word batch's transitions. allocate(words) gives the tensor of the records.
TensorList batch_tensors(const Call& call, std::span<const Summary> items, bool words,
                         const std::function<Tensor(int64_t)>& allocate);

}  // namespace torchext::lattice
