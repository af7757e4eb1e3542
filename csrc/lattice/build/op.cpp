#include "lattice/build/build.h"
#include "structures/lattice/tensors.h"

namespace torchext::lattice {
namespace {

// `counts` is on the host, and the lists on the device.
Lists lists_for(Call& call, std::vector<int32_t> counts, int64_t total, int64_t most, const char* noun) {
  require(total <= kMostRows, "the batch is too large: it has ", total, " ", noun, ", and the limit is ",
          kMostRows);
  int64_t end = 0;
  for (int64_t item = 0; int32_t& count : counts) {
    require(in_range(count, most + 1), "expected 0 to ", most, " ", noun, ", got ", count, " in ",
            Item{item++});
    count = static_cast<int32_t>(end += count);
  }
  require(end == total, "expected counts that add up to the ", total, " ", noun, ", got ", end);
  return {call.upload<int32_t>(counts), static_cast<int32_t>(total)};
}

// Returns a batch's tensors, and after them each item's frames and pdf count as [2, B].
TensorList build(const Tensor& state_counts, const Tensor& edge_counts, const Tensor& state_frames,
                 const Tensor& sources, const Tensor& targets, const Tensor& words,
                 const Tensor& graph_scores, const Tensor& acoustic_scores, const Tensor& pdfs,
                 const OptionalTensor& phones, const OptionalTensor& labels, bool needs_model) {
  Call call(sources, "sources");
  const auto ints = [&](const OptionalTensor& tensor, const char* name, int64_t count) {
    if (!tensor) return Ints{};
    Call::require_shape(*tensor, name, {count});
    return call.array<const int32_t>(*tensor, name);
  };
  const auto reals = [&](const Tensor& tensor, const char* name) {
    Call::require_shape(tensor, name, {sources.numel()});
    return call.reals(tensor, name, 1, "[E]");
  };
  const int64_t items = state_counts.numel();
  const int64_t states = state_frames.numel();
  const int64_t edges = sources.numel();
  const FrameLattices given{
      lists_for(call, call.read(ints(state_counts, "state_counts", items)), states, kMostStates, "states"),
      lists_for(call, call.read(ints(edge_counts, "edge_counts", items)), edges, kMostEdges, "edges"),
      ints(state_frames, "state_frames", states),
      ints(sources, "sources", edges),
      ints(targets, "targets", edges),
      ints(words, "words", edges),
      reals(graph_scores, "graph_scores"),
      reals(acoustic_scores, "acoustic_scores"),
      ints(pdfs, "pdfs", edges),
      ints(phones, "phones", edges),
      ints(labels, "labels", edges),
      (phones ? Facts::kHasPhones : 0) | (labels ? Facts::kHasLabels : 0) |
          (needs_model ? Facts::kNeedsModel : 0)};

  Tensor records;
  const std::vector<Summary> summaries = build_records(call, given, [&](int64_t count) {
    records = call.empty({count}, DType::kInt32);
    return static_cast<uint32_t*>(records.data_ptr());
  });
  TensorList tensors = batch_tensors(call, summaries, false, [&](int64_t /*count*/) { return records; });
  std::vector<int32_t> needs;
  needs.reserve(2 * summaries.size());
  for (const Summary& item : summaries) needs.push_back(item.rows[kFrames]);
  for (const Summary& item : summaries) needs.push_back(item.facts.pdf_count);
  tensors.push_back(call.empty({2, items}, DType::kInt32));
  backend::copy_bytes(tensors.back().data_ptr(), needs.data(), needs.size() * sizeof(int32_t), call.queue());
  return tensors;
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_build(Tensor state_counts, Tensor edge_counts, Tensor state_frames, Tensor sources, "
     "Tensor targets, Tensor words, Tensor graph_scores, Tensor acoustic_scores, Tensor pdfs, "
     "Tensor? phones, Tensor? labels, bool needs_model) -> Tensor[]",
     TORCH_BOX(torchext::lattice::build)})
