// The operators that check one lattice and make its record, on the host.
#include <algorithm>

#include "structures/lattice/host/prepare.h"
#include "structures/lattice/shifts.h"
#include "structures/lattice/tensors.h"

namespace torchext::lattice {
namespace {

Span ints(const Call& call, const OptionalTensor& tensor, const char* name) {
  const Ints array = tensor ? call.array<const int32_t>(*tensor, name) : Ints{};
  return {array.data, static_cast<size_t>(array.size)};
}

Topology view_topology(const Call& call, int64_t states, const Tensor& sources, const Tensor& targets,
                       const Tensor& words, Span frame_ends) {
  const Topology graph{states, ints(call, sources, "sources"), ints(call, targets, "targets"),
                       ints(call, words, "words"), frame_ends};
  graph.check();
  return graph;
}

FrameLists view_lists(const Call& call, const Topology& graph, const Tensor& pdfs,
                      const OptionalTensor& phones, const OptionalTensor& labels) {
  const int64_t entries = graph.sources.empty() ? 0 : graph.frame_ends.back();
  for (const auto& [list, name] :
       {std::pair<OptionalTensor, const char*>(pdfs, "pdfs"), {phones, "phones"}, {labels, "labels"}}) {
    require(!list || list->numel() == entries, "the lattice's edges cover ", entries, " frames, but it has ",
            list ? list->numel() : 0, " ", name);
  }
  return {ints(call, pdfs, "pdfs"), ints(call, phones, "phones"), ints(call, labels, "labels")};
}

void require_ids(Span values, const char* noun) {
  // One pass without a branch finds that all is well: either term is negative for a wrong id.
  const uint32_t signs = with_fast_shifts([&] {
    uint32_t any = 0;
    for (const auto value : values) any |= static_cast<uint32_t>(value) | (static_cast<uint32_t>(value) + 1);
    return any;
  });
  for (size_t i = 0; i < values.size() && static_cast<int32_t>(signs) < 0; ++i) {
    require(in_range(values[i], std::numeric_limits<int32_t>::max()), "expected a ", noun,
            " from 0 to 2^31 - 2, got ", values[i]);
  }
}

Tensor place(Call& call, const Topology& graph, int64_t& most_words) {
  const Tensor places = call.empty({2, graph.states}, DType::kInt32);
  const std::span values(static_cast<int32_t*>(places.data_ptr()), places.numel());
  most_words = place_states(call, graph, {values.first(graph.states), values.last(graph.states)});
  return places;
}

// Returns each state's frame and level as [2, states], the lattice's frames, and the most words on a path.
std::tuple<Tensor, int64_t, int64_t> check(int64_t states, const Tensor& sources, const Tensor& targets,
                                           const Tensor& words, const Tensor& frame_ends, const Tensor& pdfs,
                                           const OptionalTensor& phones, const OptionalTensor& labels) {
  Call call(sources, "sources");
  const Topology graph =
      view_topology(call, states, sources, targets, words, ints(call, frame_ends, "frame_ends"));
  const FrameLists lists = view_lists(call, graph, pdfs, phones, labels);
  require_ids(lists.pdfs, "pdf");
  require_ids(lists.phones, "phone");
  int64_t most_words = 0;
  const Tensor places = place(call, graph, most_words);
  const Ints frames{call.array<const int32_t>(places, "places").data, static_cast<int32_t>(states)};
  return {places, larger(frames[frames.size - 1], 0), most_words};
}

void add_scores(Call& call, HostDraft& draft, Name name, const Tensor& scores) {
  Call::require_shape(scores, "the edges' scores", {draft.rows(kEdges)});
  set_scores(call, draft, name, call.reals(scores, "the edges' scores", 1, "[E]"));
}

// What both kinds of lattice have.
void draft_graph(Call& call, HostDraft& draft, const Topology& graph, const Tensor& places,
                 const Tensor& graph_scores, const Tensor& acoustic_scores) {
  Call::require_shape(places, "places", {2, graph.states});
  const Span values = ints(call, places, "places");
  draft.put(kStateFrame, kStates, values.first(graph.states));
  draft.put(kSource, kEdges, graph.sources);
  draft.put(kTarget, kEdges, graph.targets);
  draft.put(kWord, kEdges, graph.words);
  add_scores(call, draft, kGraphScore, graph_scores);
  add_scores(call, draft, kStoredScore, acoustic_scores);

  const int32_t states = draft.rows(kStates);
  const Ints levels{values.data() + states, states};
  const int32_t level_count = clamped(levels.get(states - 1, -1), -1, states - 1) + 1;
  const int32_t entries = graph.sources.empty() ? 0 : graph.frame_ends.back();
  draft.set_rows(kFrames, clamped(draft[kStateFrame][states - 1], 0, entries));
  plan_sweeps(call, draft, levels, {{&level_count, 1}, level_count});
}

// The fields of Record in torchext/structures/_record.py.
using Prepared = std::tuple<Tensor, int64_t, int64_t, int64_t, int64_t>;

Prepared record_of(Call& call, HostDraft& draft) {
  Tensor record;
  pack(call, draft, [&](int64_t words) {
    record = call.empty({words * int64_t{sizeof(uint32_t)}}, DType::kUInt8);
    return static_cast<uint32_t*>(record.data_ptr());
  });
  const Facts facts = static_cast<const Header*>(record.data_ptr())->facts;
  return {record, draft.rows(kStates), draft.rows(kEdges), draft.rows(kFrames), facts.pdf_count};
}

bool labels_are_pdfs(const FrameLists& lists) {
  const auto differences = [&](size_t count) {
    uint32_t any = 0;
    for (size_t i = 0; i < count; ++i) any |= (static_cast<uint32_t>(lists.pdfs[i]) + 1) ^ lists.labels[i];
    return any;
  };
  // Transition-ids give themselves away at once.
  return differences(std::min<size_t>(lists.labels.size(), 64)) == 0 && differences(lists.labels.size()) == 0;
}

// `places` and `most_words` are what check() gave.
Prepared prepare(int64_t states, const Tensor& sources, const Tensor& targets, const Tensor& words,
                 const Tensor& graph_scores, const Tensor& acoustic_scores, const Tensor& frame_ends,
                 const Tensor& pdfs, const OptionalTensor& phones, const OptionalTensor& labels,
                 int64_t finals, bool needs_model, const Tensor& places, int64_t most_words) {
  Call call(sources, "sources");
  const Topology graph =
      view_topology(call, states, sources, targets, words, ints(call, frame_ends, "frame_ends"));
  FrameLists lists = view_lists(call, graph, pdfs, phones, labels);
  HostDraft draft(call);
  draft_graph(call, draft, graph, places, graph_scores, acoustic_scores);
  const bool implied = labels && labels_are_pdfs(lists);
  if (implied) lists.labels = {};
  draft.own_facts = {.flags = (phones ? Facts::kHasPhones : 0) | (labels ? Facts::kHasLabels : 0) |
                              (implied ? Facts::kLabelsArePdfs : 0) | (needs_model ? Facts::kNeedsModel : 0),
                     .finals = static_cast<int32_t>(finals),
                     .most_words = static_cast<int32_t>(most_words)};
  list_pieces(draft, graph, lists);
  return record_of(call, draft);
}

// `names` is [3, n]: the model, the phone and whether it is silence, for each name that units use.
Prepared prepare_words(int64_t states, const Tensor& sources, const Tensor& targets, const Tensor& words,
                       const Tensor& graph_scores, const Tensor& acoustic_scores, const Tensor& unit_ends,
                       const Tensor& unit_names, const Tensor& unit_frames, const Tensor& names,
                       const Tensor& state_ends, const Tensor& matrix_starts, const Tensor& senones) {
  Call call(sources, "sources");
  const Span named = ints(call, names, "names");
  const size_t count = named.size() / 3;
  const Units units{ints(call, unit_ends, "unit_ends"),
                    ints(call, unit_names, "unit_names"),
                    ints(call, unit_frames, "unit_frames"),
                    named.first(count),
                    named.subspan(count, count),
                    named.last(count),
                    ints(call, state_ends, "state_ends"),
                    ints(call, matrix_starts, "matrix_starts"),
                    ints(call, senones, "senones")};
  const std::vector<int32_t> frame_ends = units.frame_ends();
  const Topology graph = view_topology(call, states, sources, targets, words, frame_ends);
  int64_t most_words = 0;
  const Tensor places = place(call, graph, most_words);
  HostDraft draft(call);
  draft_graph(call, draft, graph, places, graph_scores, acoustic_scores);
  draft.own_facts = {.flags = Facts::kHasPhones | Facts::kHasUnits,
                     .most_words = static_cast<int32_t>(most_words)};
  list_units(draft, graph, units);
  return record_of(call, draft);
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_check(int num_states, Tensor sources, Tensor targets, Tensor words, Tensor frame_ends, "
     "Tensor pdfs, Tensor? phones, Tensor? labels) -> (Tensor, int, int)",
     TORCH_BOX(torchext::lattice::check)},
    {"_lattice_prepare(int num_states, Tensor sources, Tensor targets, Tensor words, Tensor graph_scores, "
     "Tensor acoustic_scores, Tensor frame_ends, Tensor pdfs, Tensor? phones, Tensor? labels, "
     "int num_finals, bool needs_model, Tensor places, int most_words) -> (Tensor, int, int, int, int)",
     TORCH_BOX(torchext::lattice::prepare)},
    {"_lattice_prepare_words(int num_states, Tensor sources, Tensor targets, Tensor words, "
     "Tensor graph_scores, Tensor acoustic_scores, Tensor unit_ends, "
     "Tensor unit_names, Tensor unit_frames, Tensor names, Tensor state_ends, Tensor matrix_starts, "
     "Tensor senones) -> (Tensor, int, int, int, int)",
     TORCH_BOX(torchext::lattice::prepare_words)})
