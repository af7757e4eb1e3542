#include "structures/lattice/tensors.h"

#include <algorithm>
#include <array>

#include "core/constants.h"

TORCHEXT_CONSTANT(lattice_block_bytes, torchext::lattice::kBlockWords * sizeof(uint32_t));

namespace torchext::lattice {

Batch view_batch(const Call& call, std::span<const Tensor> tensors, const char* name) {
  require_intact(tensors.size() == kLatticeFields, name);
  Batch batch;
  batch.ends = call.array<const int32_t>(tensors[kEndsField], name);
  require_intact(tensors[kEndsField].dim() == 2 && tensors[kEndsField].size(0) == kBatchTables, name);
  batch.items = batch.ends.size / kBatchTables;

  // The records may have more words than an Array.
  const Tensor& records = tensors[kRecordsField];
  call.require_device(records, name);
  call.require_dtype(records, name, DType::kInt32);
  batch.records = static_cast<const uint32_t*>(records.data_ptr());
  require_intact(records.is_contiguous() && reinterpret_cast<uintptr_t>(batch.records) % alignof(Header) == 0,
                 name);
  batch.totals[kBlocks] = Workspace::array_size(records.numel() / kBlockWords);

  batch.slot_cells = call.array<const int32_t>(tensors[kSlotCellsField], name);
  batch.holder_pieces = call.array<const int32_t>(tensors[kHolderPiecesField], name);
  batch.piece_scores = call.array<const double>(tensors[kPieceScoresField], name);
  batch.totals[kSlots] = larger<int32_t>(batch.slot_cells.size - kSizeBias, 0);
  batch.totals[kHolders] = larger<int32_t>(batch.holder_pieces.size - kSizeBias, 0);
  for (int table = 0; table <= kCells; ++table) {
    // These size the scratch memory. Only states and edges can be many in a small record.
    const int64_t total = size_in(tensors[kTotalsField + table], name);
    const int64_t most =
        table == kStates || table == kEdges ? kMostStates * batch.items : 32 * records.numel();
    require_intact(total <= smaller(most, kMostRows) && (total == 0 || batch.items > 0), name);
    batch.totals[table] = static_cast<int32_t>(total);
  }
  batch.longest = size_in(tensors[kLongestField], name);
  batch.most_words = size_in(tensors[kMostWordsField], name);
  batch.pdf_count = size_in(tensors[kPdfCountField], name);
  batch.has_phones = size_in(tensors[kHasPhonesField], name) != 0;
  require_intact(batch.longest <= batch.totals[kFrames] && batch.most_words <= batch.totals[kEdges], name);
  return batch;
}

TensorList batch_tensors(const Call& call, std::span<const Summary> items, bool words,
                         const std::function<Tensor(int64_t)>& allocate) {
  std::vector<int32_t> ends;
  std::array<int64_t, kBatchTables> totals{};
  for (int table = 0; table < kBatchTables; ++table) {
    const int64_t most = table <= kCells ? kMostRows : std::numeric_limits<int32_t>::max() - kSizeBias;
    const bool counted = words || table <= kCells || table == kBlocks;
    for (const Summary& item : items) {
      totals[table] += counted ? item.rows[table] : 0;
      require(totals[table] <= most, "the batch is too large: one of its tables would have more than ", most,
              " rows. Use fewer lattices in a batch");
      ends.push_back(static_cast<int32_t>(totals[table]));
    }
  }
  TensorList tensors{call.empty({kBatchTables, std::ssize(items)}, DType::kInt32),
                     allocate(totals[kBlocks] * kBlockWords), call.empty({0}, DType::kInt32),
                     call.empty({0}, DType::kInt32), call.empty({0}, DType::kFloat64)};
  backend::copy_bytes(tensors[kEndsField].data_ptr(), ends.data(), ends.size() * sizeof(int32_t),
                      call.queue());

  int32_t longest = 0;
  Facts most;
  bool has_phones = true;
  for (const auto& [facts, rows] : items) {
    longest = std::max(longest, rows[kFrames]);
    most.most_words = std::max(most.most_words, facts.most_words);
    most.pdf_count = std::max(most.pdf_count, facts.pdf_count);
    has_phones &= facts.has(Facts::kHasPhones) || rows[kFrames] == 0;
  }
  const auto add_size = [&](int64_t size) {
    tensors.push_back(call.empty({size + kSizeBias, 0}, DType::kInt32));
  };
  for (int table = 0; table <= kCells; ++table) add_size(totals[table]);
  for (const int32_t size : {longest, most.most_words, most.pdf_count, has_phones ? 1 : 0}) add_size(size);
  for (int table = kSlots; words && table <= kOptions; ++table) add_size(totals[table]);
  return tensors;
}

}  // namespace torchext::lattice
