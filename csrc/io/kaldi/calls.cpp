// The readers of Kaldi's tables and models, as Python calls them.
#include "io/call.h"
#include "io/kaldi/lattice.h"
#include "io/kaldi/matrix.h"
#include "io/kaldi/model.h"
#include "io/kaldi/topology.h"

namespace torchext::io {
namespace {

// Edge e has the ids from ends[e - 1] up to ends[e].
Topology::Passages passages(std::span<const int32_t> sources, std::span<const int32_t> targets,
                            std::span<const int32_t> ends, std::span<const int32_t> ids) {
  return [=](size_t edge) {
    const int32_t begin = edge == 0 ? 0 : ends[edge - 1];
    return Passage{sources[edge], targets[edge], ids.subspan(begin, ends[edge] - begin)};
  };
}

// The text is empty at the end of the file.
const Offer kKey("key", [](Call& call) {
  std::string key;
  call.give_text("text", read_key(call.input(), key) ? key : "");
});

const Offer kLoneObject("lone_object", [](Call& call) { refuse_archive(call.input()); });

const Offer kLattice("lattice", [](Call& call) {
  const Labels labels(call, 1);
  auto& lattice = call.state<Lattice>();
  read_lattice(call.input(), labels, lattice);
  Edges& edges = lattice.edges;
  Topology(call).check(lattice.num_states, edges.sources.size(),
                       passages(edges.sources, edges.targets, edges.frame_ends, edges.labels),
                       ", or pdf + 1, which is read without a model");
  call.give("num_states", lattice.num_states);
  call.give("num_finals", lattice.num_finals);
  call.give("sources", edges.sources);
  call.give("targets", edges.targets);
  call.give("words", edges.words);
  call.give("graph_scores", edges.graph_scores);
  call.give("acoustic_scores", edges.acoustic_scores);
  call.give("frame_ends", edges.frame_ends);
  labels.give<int32_t>(call, edges.labels);
  call.give("labels", edges.labels);
});

const Offer kAlignment("alignment", [](Call& call) {
  const Labels labels(call, 0);
  auto& ids = call.state<std::vector<int32_t>>();
  read_alignment(call.input(), labels, ids);
  Topology(call).check(
      2, 1, [&](size_t /*only*/) { return Passage{0, 1, ids}; }, ", or pdfs, which are read without a model");
  labels.give<int64_t>(call, ids);
});

const Offer kMatrix("matrix", [](Call& call) {
  auto& matrix = call.state<Matrix>();
  read_matrix(call.input(), matrix);
  call.give("rows", matrix.rows);
  call.give("columns", matrix.columns);
  if (matrix.wide) {
    call.give("values", matrix.doubles);
  } else {
    call.give("values", matrix.floats);
  }
});

const Offer kModel("model", [](Call& call) {
  Model& model = call.state<Model>() = read_model(call.input());
  call.give("pdfs", model.pdfs);
  call.give("phones", model.phones);
  call.give("states", model.states);
  call.give("hmm_states", model.hmm_states);
  call.give("next_states", model.next_states);
  call.give("log_probs", model.log_probs);
});

// Reads nothing. The edges are those of a structure that has been checked, and the amount is its states.
const Offer kMisstep("misstep", [](Call& call) {
  const auto ids = call.array<int32_t>("ids");
  const auto ends = call.array<int32_t>("ends");
  Labels(call, 1).check(ids);
  const auto edges = passages(call.array<int32_t>("sources"), call.array<int32_t>("targets"), ends, ids);
  call.give_text("text", Topology(call).misstep(call.amount(), ends.size(), edges));
});

}  // namespace
}  // namespace torchext::io
