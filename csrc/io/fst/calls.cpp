// The readers of graphs, as Python calls them.
#include "io/call.h"
#include "io/fst/graph.h"
#include "io/kaldi/topology.h"

namespace torchext::io {
namespace {

// compile-train-graphs leaves the transition probabilities out, and then every self-loop is free.
bool lacks_transition_scores(const Fst& fst, const Topology& topology) {
  bool has_loops = false;
  for (const FstArc& arc : fst.arcs) {
    if (arc.source != arc.target || !(topology.empty() || topology.is_self_loop(arc.label))) continue;
    if (arc.score != 0) return false;
    has_loops = true;
  }
  return has_loops;
}

// With a model it checks the topology, and adds any missing transition probabilities.
Fst read_with_model(Call& call, const Labels& labels, int64_t most_states, int64_t most_arcs) {
  Fst fst = read_fst(call.input(), labels, {call.flag("acceptor"), most_states, most_arcs});
  if (!labels.has_model()) return fst;

  const Topology topology(call);
  const auto passage = [&](size_t index) {
    const FstArc& arc = fst.arcs[index];
    return Passage{arc.source, arc.target, {&arc.label, 1}};
  };
  topology.check(fst.num_states, fst.arcs.size(), passage,
                 ", or pdf + 1 as in a chain model's den.fst, which is read without a model");
  if (!call.flag("adds_transitions").value_or(false) || !lacks_transition_scores(fst, topology)) return fst;
  const auto scores = call.array<double>("transition_scores");
  require(!scores.empty(), "the graph's self-loops all cost 0, so it needs the model's transition ",
          "probabilities, which this TransitionModel lacks: read the model from its .mdl file, or pass ",
          "transition_scale=0 and self_loop_scale=0");
  for (FstArc& arc : fst.arcs) arc.score += scores[arc.label];
  return fst;
}

const Offer kGraph("graph", [](Call& call) {
  const Labels labels(call, 1);
  Graph& graph = call.state<Graph>() = fold(read_with_model(call, labels, kMostStates, kMostEdges));
  call.give("num_states", graph.num_states);
  call.give("start", graph.start);
  call.give("sources", graph.arcs.sources);
  call.give("targets", graph.arcs.targets);
  call.give("scores", graph.arcs.scores);
  call.give("words", graph.arcs.words);
  call.give("word_ends", graph.arcs.word_ends);
  labels.give<int32_t>(call, graph.arcs.labels);
  if (labels.has_model()) call.give("transition_ids", graph.arcs.labels);
  call.give("final_states", graph.finals.sources);
  call.give("final_scores", graph.finals.scores);
  call.give("final_words", graph.finals.words);
  call.give("final_word_ends", graph.finals.word_ends);
});

// One field of the labelled arcs, then of the frameless ones.
template <class T, class Field>
void give_field(Call& call, const char* name, const Fst& fst, Field field) {
  call.give<T>(name, fst.arcs.size() + fst.frameless.size(), [&fst, field](T* out) {
    std::ranges::transform(fst.frameless, std::ranges::transform(fst.arcs, out, field).out, field);
  });
}

// Frameless arcs stay, with label 0, and with pdf and phone -1.
const Offer kUnfolded("fst", [](Call& call) {
  const Labels labels(call, 1);
  Fst& fst = call.state<Fst>() = read_with_model(call, labels, kMostUnfoldedStates, kMostUnfoldedArcs);
  call.give("num_states", fst.num_states);
  call.give("start", fst.start);
  give_field<int32_t>(call, "sources", fst, &FstArc::source);
  give_field<int32_t>(call, "targets", fst, &FstArc::target);
  give_field<int32_t>(call, "labels", fst, &FstArc::label);
  give_field<int32_t>(call, "words", fst, &FstArc::word);
  give_field<int32_t>(call, "pdfs", fst, [labels](const FstArc& arc) { return labels.pdf(arc.label); });
  if (labels.has_model()) {
    give_field<int32_t>(call, "phones", fst, [labels](const FstArc& arc) { return labels.phone(arc.label); });
  }
  const auto narrowed = [](const FstArc& arc) { return static_cast<float>(arc.score); };
  const auto is_narrow = [&](const FstArc& arc) { return narrowed(arc) == arc.score; };
  if (std::ranges::all_of(fst.arcs, is_narrow) && std::ranges::all_of(fst.frameless, is_narrow)) {
    give_field<float>(call, "scores", fst, narrowed);
  } else {
    give_field<double>(call, "scores", fst, &FstArc::score);
  }
  call.give<int32_t>("final_states", fst.finals.size(),
                     [&fst](int32_t* out) { std::ranges::transform(fst.finals, out, &FstArc::source); });
  call.give<double>("final_scores", fst.finals.size(), [&fst](double* out) {
    std::ranges::transform(fst.finals, out, &FstArc::score);
    fst = {};
  });
});

}  // namespace
}  // namespace torchext::io
