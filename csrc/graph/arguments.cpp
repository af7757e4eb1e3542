#include "graph/arguments.h"

namespace torchext::graph {

Frames view_frames(const Call& call, const Tensor& scores, const Tensor& lengths,
                   const OptionalTensor& log_prior, double acoustic_scale) {
  const Frames frames{call.reals(scores, "scores", 3, "[B, T, V]"),
                      call.indices(lengths, "lengths", 1, "[B]"),
                      call.reals(log_prior, "log_prior", 1, "[V]"),
                      acoustic_scale,
                      {},
                      {}};
  const auto& sizes = frames.scores.sizes;
  Call::require_shape(lengths, "lengths", {sizes[0]});
  if (log_prior) Call::require_shape(*log_prior, "log_prior", {sizes[2]});
  require_finite(acoustic_scale, "acoustic_scale");
  require(sizes[1] < (int64_t{1} << 30) / larger<int64_t>(sizes[0], 1),
          "scores: expected B * T below 2^30, got ", sizes[0], " * ", sizes[1]);
  return frames;
}

GivenGraphs graphs_for(const Call& call, const Frames& frames, const TensorList& graphs, const char* name) {
  const GivenGraphs given = view_graphs(call, graphs, name);
  const auto& sizes = frames.scores.sizes;
  const int32_t count = given.tables.count();
  require(count == 1 || count == sizes[0], name, ": expected one graph, or ", sizes[0],
          " like the items of scores, got ", count);
  const int64_t pdfs = given.summary.pdf_count;
  require(sizes[2] >= pdfs, "scores: expected at least ", NeededPdfs{pdfs},
          " pdfs, because a graph uses pdf ", pdfs - 1, ", got ", sizes[2]);
  return given;
}

void raise_fault(const Frames& frames, const std::optional<Fault>& fault) {
  if (!fault) return;
  const auto& sizes = frames.scores.sizes;
  const Item item{fault->item};
  require(fault->kind != kBadLength, "lengths: expected 0 to ", sizes[1], " frames, got ", fault->value,
          " for ", item);
  require(fault->kind != kBadPdf, "scores: expected more than ", fault->value, " pdfs, got ", sizes[2],
          ", because that pdf is in the graph of ", item);
  require(fault->kind != kBadScore, "scores: expected a finite best path, below 2^35, got nan for ", item);
  require(fault->kind != kExtraTarget, "targets: expected an alignment of ", fault->position,
          " frames, as lengths says, got a longer one for ", item);
  fail("targets: expected a pdf from 0 to ", sizes[2] - 1, ", got ", fault->value,
       fault->value == kPadding ? " (padding: the alignment is shorter than its length)" : "", " at frame ",
       fault->position, " of ", item);
}

}  // namespace torchext::graph
