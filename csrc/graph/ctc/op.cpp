#include "graph/arguments.h"
#include "graph/ctc/ctc.h"
#include "parallel/steps.h"

namespace torchext::graph {
namespace {

TensorList ctc(const Tensor& targets, const Tensor& target_lengths, int64_t blank) {
  Call call(targets, "targets");
  const Indices labels = call.indices(targets, "targets", 2, "[B, L]");
  const Indices counts = call.indices(target_lengths, "target_lengths", 1, "[B]");
  const int64_t items = labels.sizes[0];
  const int64_t most = labels.sizes[1];
  Call::require_shape(target_lengths, "target_lengths", {items});
  require(in_range(blank, std::numeric_limits<int32_t>::max()), "blank: expected 0 to 2^31 - 2, got ", blank);
  constexpr int64_t kMostLabels = int64_t{1} << 24;
  require(most < kMostLabels / larger<int64_t>(items, 1),
          "targets: expected B * (L + 1) of at most 2^24, got shape ", shape_text(targets));

  const int64_t states = items * ((2 * most) + 1);
  const int64_t entries[] = {
      items,     states,    states,    kCtcMoves * states, kCtcMoves * states, items * (most + 1),
      2 * items, 2 * items, kSizeBias, kSizeBias,          kSizeBias};
  TensorList tensors;
  for (int table = 0; table < kPdfCount; ++table) {
    const DType dtype = holds_scores(static_cast<Table>(table)) ? DType::kFloat64 : DType::kInt32;
    tensors.push_back(call.empty({kRows[table], entries[table]}, dtype));
  }
  while (tensors.size() < kTableCount) tensors.push_back(call.empty({kSizeBias, 0}, DType::kInt32));
  for (const Table unused : {kArcWords, kFinalWords, kPlan}) call.fill_bytes(tensors[unused], 0);
  for_each(WriteCtc{labels, counts, static_cast<int32_t>(blank), call.fault_log(),
                    view_tables<int32_t, double>(call, tensors, "graphs")},
           states, call.queue());

  if (const auto fault = call.fault()) {
    require(fault->kind != kBadLabelCount, "target_lengths: expected 0 to ", most, ", got ", fault->value,
            " for item ", fault->item);
    fail("targets: expected a label from 0 to 2^31 - 2 that is not the blank, got ", fault->value,
         " at position ", fault->position, " of item ", fault->item);
  }
  return tensors;
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS({"_graph_ctc(Tensor targets, Tensor target_lengths, int blank) -> Tensor[]",
                    TORCH_BOX(torchext::graph::ctc)})
