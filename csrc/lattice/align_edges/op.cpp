#include "lattice/align_edges/align_edges.h"
#include "lattice/passes.h"
#include "parallel/steps.h"

namespace torchext::lattice {
namespace {

// Returns the three tensors that make a lattice batch of a word batch: slots, holders and piece scores.
std::tuple<Tensor, Tensor, Tensor> align_edges(const Tensor& scores, const TensorList& words,
                                               const OptionalTensor& log_prior) {
  Call call(scores, "scores");
  require(words.size() == kWordTensors && words[kSlots].dim() == 2 && words[kHolders].dim() == 2,
          "words: expected the list that WordLatticeBatch.tensors() returns");
  const auto option_column = [&](Column column) {
    return column_of(call, words[kOptionTable], column, "words");
  };
  TensorList aligned(words.begin(), words.begin() + kLatticeTensors);
  for (const Table table : {kSlots, kHolders}) {
    // These are only counted, and there is an option for each of their rows.
    require_intact(words[table].size(1) <= option_column(kOptionCell).size, "words");
    aligned[table] = call.empty({1, words[table].size(1)}, DType::kInt32);
  }
  const Batch batch = view_batch(call, aligned, "words");
  const Scoring scoring = view_scoring(call, batch, scores, log_prior, {}, 1, 1, 0);
  const Tensor piece_scores = call.empty({batch.piece_cells.count()}, DType::kFloat64);

  const auto unit_column = [&](Column column) { return column_of(call, words[kUnitTable], column, "words"); };
  const auto values = call.scratch<double>(option_column(kOptionCell).size);
  for_each(ReadOptions{option_column(kOptionCell), gather_cells(call, batch, scoring, {}), values},
           values.size, call.queue());
  const auto picks = call.scratch<Pick>(batch.piece_cells.entries.size);
  backend::fill_bytes(picks.data, 0xff, picks.size * sizeof(Pick), call.queue());
  call.fill_bytes(aligned[kHolders], 0xff);
  const AlignUnits step{.slots = batch.piece_cells.lists,
                        .options = {unit_column(kUnitOptionEnd), values.size},
                        .unit_matrix = unit_column(kUnitMatrix),
                        .unit_states = unit_column(kUnitStates),
                        .transitions = call.array<const double>(words[kTransitions], "words"),
                        .values = values,
                        .picks = picks,
                        .piece_scores = call.array<double>(piece_scores, "words")};
  for_each(step, batch.piece_cells.count(), call.queue());
  for_each(LinkPicks{picks, option_column(kOptionCell), option_column(kOptionHolder),
                     call.array<int32_t>(aligned[kSlots], "words"),
                     call.array<int32_t>(aligned[kHolders], "words")},
           picks.size, call.queue());
  return {aligned[kSlots], aligned[kHolders], piece_scores};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_align_edges(Tensor scores, Tensor[] words, Tensor? log_prior) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::lattice::align_edges)})
