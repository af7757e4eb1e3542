#include "lattice/align_edges/align_edges.h"
#include "lattice/arguments.h"

namespace torchext::lattice {
namespace {

// Returns the three tensors that make a lattice batch of a word batch.
std::tuple<Tensor, Tensor, Tensor> align_edges(const Tensor& scores, const TensorList& words,
                                               const OptionalTensor& log_prior) {
  Call call(scores, "scores");
  require(words.size() == kWordFields, "words: expected the list that WordLatticeBatch.tensors() returns");
  Batch batch = view_batch(call, std::span(words).first(kLatticeFields), "words");
  for (const Table table : {kSlots, kHolders, kOptions}) {
    const int64_t total = size_in(words[kWordTotalsField + (table - kSlots)], "words");
    // Each slot has a rank in its record, and an HMM at most 2^10 states.
    require_intact(total <= batch.totals[kBlocks] * kBlockWords * 32 * (table == kHolders ? 1024 : 1),
                   "words");
    batch.totals[table] = Workspace::array_size(total + kSizeBias) - kSizeBias;
  }
  const Scoring scoring = view_scoring(call, batch, scores, log_prior, {}, 1, 1, 0);
  const Tensor slot_cells = call.empty({batch.totals[kSlots] + kSizeBias}, DType::kInt32);
  const Tensor holder_pieces = call.empty({batch.totals[kHolders] + kSizeBias}, DType::kInt32);
  const Tensor piece_scores = call.empty({batch.totals[kPieces]}, DType::kFloat64);
  align_units(call, batch, scoring, call.array<const double>(words[kTransitionsField], "words"),
              {call.array<int32_t>(slot_cells, "words"), call.array<int32_t>(holder_pieces, "words"),
               call.array<double>(piece_scores, "words")});
  return {slot_cells, holder_pieces, piece_scores};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_align_edges(Tensor scores, Tensor[] words, Tensor? log_prior) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::align_edges)})
