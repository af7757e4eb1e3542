// The operators behind Lattice and LatticeBatch, which run on the host only.
#include "lattice/batch/packed.h"

namespace torchext::lattice {
namespace {

std::tuple<Tensor, int64_t, int64_t> prepare(int64_t states, const Tensor& sources, const Tensor& targets,
                                             const Tensor& words, const Tensor& graph_scores,
                                             const Tensor& acoustic_scores, const Tensor& frame_ends,
                                             const Tensor& pdfs, const OptionalTensor& phones) {
  const Call call(sources, "sources");
  const Topology graph{states, ints(call, sources, "sources"), ints(call, targets, "targets"),
                       ints(call, words, "words"), ints(call, frame_ends, "frame_ends")};
  if (phones) Call::require_shape(*phones, "phones", {pdfs.numel()});
  Tables tables;
  const std::vector<int32_t> state_frames = schedule_sweeps(graph, tables);
  list_pieces(graph, state_frames, ints(call, pdfs, "pdfs"), phones ? ints(call, *phones, "phones") : Ints(),
              tables);
  return {pack(call, tables, phones ? Kind::kWithPhones : Kind::kPlain, graph_scores, acoustic_scores),
          tables.frames, tables.pdf_count};
}

std::tuple<Tensor, int64_t, int64_t> prepare_words(int64_t states, const Tensor& sources,
                                                   const Tensor& targets, const Tensor& words,
                                                   const Tensor& graph_scores, const Tensor& acoustic_scores,
                                                   const Tensor& unit_ends, const Tensor& unit_models,
                                                   const Tensor& unit_phones, const Tensor& unit_frames,
                                                   const Tensor& state_ends, const Tensor& matrix_starts,
                                                   const Tensor& senones) {
  const Call call(sources, "sources");
  const Units units{ints(call, unit_ends, "unit_ends"),     ints(call, unit_models, "unit_models"),
                    ints(call, unit_phones, "unit_phones"), ints(call, unit_frames, "unit_frames"),
                    ints(call, state_ends, "state_ends"),   ints(call, matrix_starts, "matrix_starts"),
                    ints(call, senones, "senones")};
  const std::vector<int32_t> frame_ends = units.frame_ends();
  const Topology graph{states, ints(call, sources, "sources"), ints(call, targets, "targets"),
                       ints(call, words, "words"), frame_ends};
  Tables tables;
  list_units(graph, schedule_sweeps(graph, tables), units, tables);
  return {pack(call, tables, Kind::kWords, graph_scores, acoustic_scores), tables.frames, tables.pdf_count};
}

// `host` is any CPU tensor; it picks the device when there are no items.
TensorList collate(const Tensor& host, const TensorList& packed, bool words) {
  return concatenate(Call(host, "the batch"), packed, words);
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_prepare(int states, Tensor sources, Tensor targets, Tensor words, Tensor graph_scores, "
     "Tensor acoustic_scores, Tensor frame_ends, Tensor pdfs, Tensor? phones) -> (Tensor, int, int)",
     TORCH_BOX(torchext::lattice::prepare)},
    {"_lattice_prepare_words(int states, Tensor sources, Tensor targets, Tensor words, Tensor graph_scores, "
     "Tensor acoustic_scores, Tensor unit_ends, Tensor unit_models, Tensor unit_phones, Tensor unit_frames, "
     "Tensor state_ends, Tensor matrix_starts, Tensor senones) -> (Tensor, int, int)",
     TORCH_BOX(torchext::lattice::prepare_words)},
    {"_lattice_collate(Tensor host, Tensor[] packed, bool words) -> Tensor[]",
     TORCH_BOX(torchext::lattice::collate)})
