#include "graph/ctc_graphs/ctc_graphs.h"
#include "structures/graph/tensors.h"

namespace torchext::graph {
namespace {

TensorList ctc_graphs(const Tensor& targets, const Tensor& target_lengths, int64_t blank,
                      const TensorList& denominator) {
  Call call(targets, "targets");
  const Indices labels = call.indices(targets, "targets", 2, "[B, L]");
  const Indices counts = call.indices(target_lengths, "target_lengths", 1, "[B]");
  const int64_t items = labels.sizes[0];
  const int64_t most = labels.sizes[1];
  Call::require_shape(target_lengths, "target_lengths", {items});
  require(in_range(blank, kNoLabel), "blank: expected 0 to 2^31 - 2, got ", blank);
  constexpr int64_t kMostLabels = int64_t{1} << 24;
  require(most < kMostLabels / larger<int64_t>(items, 1),
          "targets: expected B * (L + 1) of at most 2^24, got shape ", shape_text(targets));

  const GivenGraphs scored =
      denominator.empty() ? GivenGraphs{} : view_graphs(call, denominator, "denominator");
  constexpr char kExpected[] =
      "denominator: expected a graph as ctc_denominator makes it, with the same blank";
  require(denominator.empty() || scored.summary.is_deterministic, kExpected);

  const int64_t states = items * ((2 * most) + 1);
  const NewTables made(call, {items, states, kCtcMoves * states, items * (most + 1), 2 * items}, {});
  write_ctc_graphs(call, {labels, counts, static_cast<int32_t>(blank)}, scored.tables, made.tables,
                   call.fault_log());

  if (const auto fault = call.fault()) {
    require(fault->kind != kBadDenominator, kExpected, ", got one that lacks a way to time ",
            Item{fault->item});
    require(fault->kind != kBadLabelCount, "target_lengths: expected 0 to ", most, ", got ", fault->value,
            " for ", Item{fault->item});
    fail("targets: expected a label from 0 to 2^31 - 2 that is not the blank, got ", fault->value,
         " at position ", fault->position, " of ", Item{fault->item});
  }
  return made.tensors;
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS(
    {"_graph_ctc_graphs(Tensor targets, Tensor target_lengths, int blank, Tensor[] denominator) -> Tensor[]",
     TORCH_BOX(torchext::graph::ctc_graphs)})
