// From graphs' logical arrays, joined field by field, to their tables.
#include <algorithm>
#include <numbers>

#include "parallel/algorithms.h"
#include "structures/graph/host/plan.h"
#include "structures/graph/host/schedule.h"
#include "structures/graph/tensors.h"

namespace torchext::graph {
namespace {

using Counts = std::vector<int64_t>;
using Ids = Array<const int32_t>;

constexpr int64_t kMostStates = int64_t{1} << 26;
constexpr int64_t kMostArcs = int64_t{1} << 27;

// One kind of entry, such as the arcs, of all the graphs.
class Entries {
 public:
  Entries(Call& call, const Counts& counts, const Lists& states, const Tensor& scores, const char* name)
      : call_(call), states_(states), scores_(call.array<const double>(scores, name)) {
    require(std::ssize(counts) == states.ends.size, name, ": expected a count for each graph");
    for (int32_t graph = 0; graph < states.ends.size; ++graph) {
      require(in_range(counts[graph], scores_.size - std::ssize(owners_) + 1), name,
              ": expected more entries");
      owners_.insert(owners_.end(), counts[graph], graph);
    }
    require(size() == scores_.size, name, ": expected ", size(), " entries, got ", scores_.size);
  }

  int32_t size() const { return static_cast<int32_t>(owners_.size()); }
  int32_t owner(int32_t entry) const { return owners_[entry]; }
  double score(int32_t entry) const { return scores_[entry]; }

  // Empty for a field that is left out.
  Ids ids(const OptionalTensor& field, const char* name) const {
    if (!field) return {};
    const Ids values = call_.array<const int32_t>(*field, name);
    require(values.size == size(), name, ": expected ", size(), " entries, got ", values.size);
    return values;
  }

  // The states, numbered over the whole batch.
  Indices in_batch(Ids own, const char* name) const {
    const auto numbers = call_.scratch<int32_t>(size());
    for (int32_t i = 0; i < size(); ++i) {
      const Range states = states_[owner(i)];
      require(in_range(own[i], states.size()), name, ": expected states below the graph's number of states");
      numbers.data[i] = states.begin + own[i];
    }
    return indices_of(numbers);
  }

  // Each entry's words, from ends that count within a graph.
  Lists words(Ids own_ends, Ids words, const char* name) const {
    const auto ends = call_.scratch<int32_t>(size());
    int64_t end = 0;
    for (int32_t i = 0; i < size(); ++i) {
      const int64_t count = int64_t{own_ends[i]} - (i > 0 && owner(i - 1) == owner(i) ? own_ends[i - 1] : 0);
      require(in_range(count, words.size - end + 1), name, ": expected rising ends within the words");
      ends.data[i] = static_cast<int32_t>(end += count);
    }
    return {ends, words.size};
  }

 private:
  Call& call_;
  Lists states_;
  Array<const double> scores_;
  std::vector<int32_t> owners_;
};

int64_t longest(const Lists& lists) {
  int32_t most = 0;
  for (int32_t i = 0; i < lists.ends.size; ++i) most = larger(most, lists[i].size());
  return most;
}

// Writes the lists in a new order.
void reorder(const Lists& lists, Ids words, Ids order, Array<int32_t> new_ends, Array<int32_t> new_words) {
  int32_t end = 0;
  for (int32_t i = 0; i < order.size; ++i) {
    const Range own = lists[order[i]];
    for (int32_t word = own.begin; word < own.end; ++word) new_words.set(end++, words[word]);
    new_ends.set(i, end);
  }
}

double log_add(double a, double b) {
  if (a == b) return a + std::numbers::ln2;
  return a > b ? a + std::log1p(std::exp(b - a)) : b + std::log1p(std::exp(a - b));
}

Lists state_lists(Call& call, const Counts& counts, int64_t arcs) {
  const auto ends = call.scratch<int32_t>(std::ssize(counts));
  int64_t states = 0;
  for (int32_t graph = 0; graph < ends.size; ++graph) {
    require(in_range(counts[graph], int64_t{1} << 32), "num_states: expected a count, got ", counts[graph]);
    ends.data[graph] = static_cast<int32_t>(states += counts[graph]);
  }
  require(states <= kMostStates && arcs <= kMostArcs, "expected at most ", kMostStates, " states and ",
          kMostArcs, " arcs in a graph or a batch, got ", states, " and ", arcs);
  return {ends, static_cast<int32_t>(states)};
}

// The tensors are the fields of GraphArrays. A single graph of `least_planned_arcs` or more gets a plan,
// and a schedule too if that needs at most `most_scheduled_arcs`.
TensorList tables(const Tensor& sources, const Tensor& targets, const Tensor& pdfs, const Tensor& scores,
                  const OptionalTensor& phones, const Tensor& words, const Tensor& word_ends,
                  const Tensor& initial_states, const Tensor& initial_scores, const Tensor& final_states,
                  const Tensor& final_scores, const Tensor& final_words, const Tensor& final_word_ends,
                  const OptionalTensor& transition_ids, const Counts& state_counts, const Counts& arc_counts,
                  const Counts& initial_counts, const Counts& final_counts, int64_t least_planned_arcs,
                  int64_t most_scheduled_arcs) {
  Call call(sources, "sources");
  const Lists states = state_lists(call, state_counts, sources.numel());
  const Entries arcs(call, arc_counts, states, scores, "scores");
  const Entries starts(call, initial_counts, states, initial_scores, "initial_scores");
  const Entries finals(call, final_counts, states, final_scores, "final_scores");
  const Ids source = arcs.ids(sources, "sources");
  const Ids target = arcs.ids(targets, "targets");
  const Ids pdf = arcs.ids(pdfs, "pdfs");
  const Ids phone = arcs.ids(phones, "phones");
  const Ids transition_id = arcs.ids(transition_ids, "transition_ids");
  const Ids arc_word = call.array<const int32_t>(words, "words");
  const Ids final_word = call.array<const int32_t>(final_words, "final_words");
  const Lists arc_lists = arcs.words(arcs.ids(word_ends, "word_ends"), arc_word, "word_ends");
  const Lists final_lists =
      finals.words(finals.ids(final_word_ends, "final_word_ends"), final_word, "final_word_ends");

  const auto keys = call.scratch<uint64_t>(arcs.size());
  const Indices start = starts.in_batch(starts.ids(initial_states, "initial_states"), "initial_states");
  bool is_deterministic = states.ends.size == 1 && starts.size() == 1 && start(0) == 0;
  int64_t pdf_count = 0;
  for (int32_t arc = 0; arc < arcs.size(); ++arc) {
    require(pdf[arc] >= 0, "pdfs: expected 0 or more, got ", pdf[arc]);
    pdf_count = larger(pdf_count, int64_t{pdf[arc]} + 1);
    is_deterministic &= std::pair(source.get(arc - 1, -1), pdf[arc - 1]) < std::pair(source[arc], pdf[arc]);
    keys.data[arc] = (uint64_t(arcs.owner(arc)) << 32) | pdf[arc];
  }
  const Sorted<uint64_t> by_pdf = stable_sort(call, Array<const uint64_t>(keys), 64);
  const auto ends_segment = [&](int32_t i) { return by_pdf.keys[i] != by_pdf.keys.get(i + 1, ~uint64_t{0}); };
  int64_t segments = 0;
  for (int32_t i = 0; i < arcs.size(); ++i) segments += ends_segment(i) ? 1 : 0;

  NewTables made(
      call,
      {states.ends.size, states.total, arcs.size(), segments, finals.size(), arc_word.size, final_word.size},
      {pdf_count, longest(arc_lists), longest(final_lists), phones.has_value(), transition_ids.has_value(),
       is_deterministic});
  const Tables<int32_t, double>& out = made.tables;
  const auto by_state = [&](const Entries& entries, Ids own, const char* name, Array<int32_t> ends) {
    const auto order = call.scratch<int32_t>(entries.size());
    group_by(call, entries.in_batch(own, name), ends, order);
    return order;
  };
  const Ids entering = by_state(arcs, target, "targets", out.entering_end);
  const Ids leaving = by_state(arcs, source, "sources", out.leaving_end);
  const Ids ending =
      by_state(finals, finals.ids(final_states, "final_states"), "final_states", out.final_end);

  std::copy_n(states.ends.data, states.ends.size, out.graph_state_end.data);
  std::fill_n(out.graph_segment_end.data, states.ends.size, 0);
  for (int32_t i = 0, segment = 0; i < arcs.size(); ++i) {
    out.entering_source.set(i, source[entering[i]]);
    out.entering_pdf.set(i, pdf[entering[i]]);
    out.entering_score.set(i, arcs.score(entering[i]));
    out.leaving_target.set(i, target[leaving[i]]);
    out.leaving_pdf.set(i, pdf[leaving[i]]);
    out.leaving_score.set(i, arcs.score(leaving[i]));
    out.leaving_phone.set(i, phone[leaving[i]]);
    out.leaving_transition_id.set(i, transition_id[leaving[i]]);
    const int32_t arc = by_pdf.values[i];
    out.segment_source.set(i, source[arc]);
    out.segment_target.set(i, target[arc]);
    out.segment_score.set(i, arcs.score(arc));
    if (!ends_segment(i)) continue;
    out.segment_pdf.set(segment, pdf[arc]);
    out.segment_end.set(segment++, i + 1);
    ++out.graph_segment_end.data[arcs.owner(arc)];
  }
  scan(call, out.graph_segment_end);
  reorder(arc_lists, arc_word, leaving, out.leaving_word_end, out.arc_words);
  reorder(final_lists, final_word, ending, out.final_word_end, out.final_words);

  for (int32_t state = 0, entry = 0; state < states.total; ++state) {
    double sum = -kInfinity;
    double best = -kInfinity;
    for (; entry < out.final_end[state]; ++entry) {
      const double score = finals.score(ending[entry]);
      out.final_score.set(entry, score);
      sum = log_add(sum, score);
      best = std::isnan(score) ? score : larger(best, score);
    }
    out.initial.set(state, -kInfinity);
    out.final_sum.set(state, sum);
    out.final_best.set(state, best);
  }
  for (int32_t i = 0; i < starts.size(); ++i) out.initial.data[start(i)] = starts.score(i);

  if (states.ends.size == 1 && arcs.size() >= larger<int64_t>(least_planned_arcs, 1)) {
    auto [sizes, table] = schedule_of(out, most_scheduled_arcs);
    const std::vector<int32_t> plan = plan_of(call, out);
    table.insert(table.end(), plan.begin(), plan.end());
    made.set_plan(call, table, sizes);
  }
  return made.tensors;
}

}  // namespace
}  // namespace torchext::graph

TORCHEXT_OPERATORS(
    {"_graph_tables(Tensor sources, Tensor targets, Tensor pdfs, Tensor scores, Tensor? phones, Tensor "
     "words, "
     "Tensor word_ends, Tensor initial_states, Tensor initial_scores, Tensor final_states, "
     "Tensor final_scores, Tensor final_words, Tensor final_word_ends, Tensor? transition_ids, "
     "int[] state_counts, int[] arc_counts, int[] initial_counts, int[] final_counts, "
     "int least_planned_arcs, int most_scheduled_arcs) -> Tensor[]",
     TORCH_BOX(torchext::graph::tables)})
