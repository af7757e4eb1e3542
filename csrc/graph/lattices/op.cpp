#include "graph/arguments.h"
#include "graph/lattices/lattices.h"
#include "graph/sweeps.h"
#include "structures/lattice/draft.h"

namespace torchext::graph {
namespace {

constexpr int64_t kMostItemEdges = lattice::kMostEdges;
constexpr int64_t kMostBatchEdges = lattice::kMostRows;

int64_t checked_sum(const std::vector<int32_t>& counts, int64_t most_each = kMostItemEdges) {
  int64_t sum = 0;
  for (const int32_t count : counts) {
    sum += count;
    require(in_range(count, most_each + 1) && sum <= kMostBatchEdges,
            "beam: expected one that keeps at most ", kMostItemEdges, " edges of an item and ",
            kMostBatchEdges, " of a batch, got one that keeps more");
  }
  return sum;
}

// Returns the fields of Lattices. The phones or the labels are [0, 0] if the graphs have none.
TensorList prune(const Tensor& scores, const TensorList& graphs, const Tensor& lengths,
                 const OptionalTensor& log_prior, double acoustic_scale, double width) {
  Call call(scores, "scores");
  const Frames frames = view_frames(call, scores, lengths, log_prior, acoustic_scale);
  const GivenGraphs given = graphs_for(call, frames, graphs, "graphs");
  require(width >= 0, "beam: expected 0 or more, got ", width);
  const Trellis trellis = best_paths(call, frames, given, Wanted::kScoresBothWays);
  raise_fault(frames, call.fault());
  raise_fault(frames, first_bad_item(call, trellis));

  TensorList tensors;
  const auto add = [&]<class T>(Array<T>& field, int64_t size, bool exists = true) {
    tensors.push_back(exists ? call.empty({size}, dtype_of<T>()) : call.empty({0, 0}, dtype_of<T>()));
    field = call.array<T>(tensors.back(), "lattices");
  };
  Lattices out;
  add(out.state_counts, trellis.totals.size);
  add(out.edge_counts, trellis.totals.size);
  Beam beam;
  const int32_t nodes = mark_nodes(call, trellis, width, beam);
  checked_sum({nodes}, kMostBatchEdges);
  count_edges(call, nodes, beam, out.state_counts, out.edge_counts);
  const int64_t edges = checked_sum(call.read(out.edge_counts));

  add(out.state_frames, checked_sum(call.read(out.state_counts), kMostItemEdges + 1));
  for (Array<int32_t>* field : {&out.sources, &out.targets, &out.words}) add(*field, edges);
  add(out.graph_scores, edges);
  add(out.acoustic_scores, edges);
  add(out.pdfs, edges);
  add(out.phones, edges, given.summary.has_phones);
  add(out.labels, edges, given.summary.has_transition_ids);
  write_edges(call, beam, out);
  return tensors;
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS(
    {"_graph_prune(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, "
     "float acoustic_scale, float beam) -> Tensor[]",
     TORCH_BOX(torchext::graph::prune)})
