#include "parallel/pass.h"

#include "decode/results/results.h"

namespace torchext::decode {
namespace {

TORCHEXT_HD uint64_t key_of(int32_t row, int32_t state, int32_t arc, int exit_bits) {
  const uint64_t exit = static_cast<uint32_t>(state) + static_cast<uint32_t>(arc);
  return (static_cast<uint64_t>(row) << exit_bits) | (exit & ((uint64_t{1} << exit_bits) - 1));
}

// The first of some sorted keys that reaches `key`, or else the last.
TORCHEXT_HD int32_t first_reaching(Array<const uint64_t> keys, Range among, uint64_t key) {
  int32_t low = among.begin;
  for (int32_t count = among.size(); count > 1;) {
    const int32_t half = count / 2;
    if (keys[low + half - 1] < key) low += half;
    count -= half;
  }
  return low;
}

}  // namespace

std::vector<int64_t> read_lengths(Workspace& work, const Indices& lengths) {
  const Array<int64_t> copy = work.scratch<int64_t>(lengths.sizes[0]);
  for_each(TORCHEXT_LAMBDA(int32_t item) { copy.set(item, lengths(item)); }, copy.size, work.queue());
  return work.read(copy);
}

void pad_pdfs(int64_t* pdfs, int64_t count, Queue queue) {
  for_each(TORCHEXT_LAMBDA(int64_t index) { pdfs[index] = kPadding; }, count, queue);
}

void write_paths(const Graph& graph, Array<const Outcome> outcomes, const Paths& paths, Queue queue) {
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const Outcome outcome = outcomes[item];
        const bool done = outcome.status == Status::kDone;
        const double failed = outcome.status == Status::kNoPath ? -kInfinity : kNaN;
        paths.scores.set(item, done ? outcome.score : failed);
        paths.reached_final[item] = done && outcome.reached_final;
        paths.word_lengths[item] = outcome.count;
      },
      outcomes.size, queue);
  for_each(
      TORCHEXT_LAMBDA(int64_t index) {
        const Outcome& outcome = outcomes.data[index / paths.most_words];
        const int64_t from_end = outcome.count - 1 - (index % paths.most_words);
        paths.words[index] = from_end < 0 ? 0 : graph.words[outcome.outputs[from_end].arc];
        paths.word_frames[index] = from_end < 0 ? 0 : outcome.outputs[from_end].frame;
      },
      outcomes.size * paths.most_words, queue);
}

SortedEdges sort_edges(Workspace& work, const Graph& graph, Array<const Outcome> outcomes, Lists item_edges,
                       Lists item_rows) {
  const int32_t count = item_edges.total;
  const int exit_bits = bits_for(int64_t{graph.states} + graph.arcs);
  const Array<uint64_t> keys = work.scratch<uint64_t>(count);
  const Array<int32_t> states = work.scratch<int32_t>(count);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const int32_t item = item_edges.find(edge);
        const Output output = outcomes.data[item].outputs[edge - item_edges[item].begin];
        keys.set(edge, key_of(item_rows[item].begin + output.frame, output.state, output.arc, exit_bits));
        states.set(edge, output.state);
      },
      count, work.queue());
  const Sorted<uint64_t> sorted = stable_sort(work, keys, exit_bits + bits_for(item_rows.total), states);
  work.release(keys.data);

  // Each item's last state, which has no edges, is counted with the first edge of the next.
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const bool same_row = sorted.keys[edge] >> exit_bits == sorted.keys[edge - 1] >> exit_bits;
        const bool same = edge > 0 && same_row && sorted.values[edge] == sorted.values[edge - 1];
        const bool follows_item = edge > 0 && !same_row && edge == item_edges[item_edges.find(edge)].begin;
        states.set(edge, (same ? 0 : 1) + (follows_item ? 1 : 0));
      },
      count, work.queue());
  scan(work, states);
  return {item_edges, item_rows, exit_bits, sorted.keys, sorted.values, states};
}

void write_lattices(const Graph& graph, const Acoustics& acoustics, Array<const Outcome> outcomes,
                    const SortedEdges& edges, const Lattices& lattices, Queue queue) {
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const Range own = edges.item_edges[item];
        const int32_t last = edges.states_so_far[own.end - 1];
        lattices.edge_counts.set(item, own.size());
        lattices.state_counts.set(item, own.size() == 0 ? 0 : last - edges.states_so_far[own.begin] + 2);
        if (own.size() > 0) lattices.state_frames.set(last, edges.item_rows[item].size() - 1);
      },
      outcomes.size, queue);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const int32_t item = edges.item_edges.find(edge);
        const Range own = edges.item_edges[item];
        const int32_t first_state = edges.states_so_far[own.begin];
        const auto row = static_cast<int32_t>(edges.keys[edge] >> edges.exit_bits);
        const int32_t frame = row - edges.item_rows[item].begin;
        const int32_t state = edges.graph_states[edge];
        const auto arc = static_cast<int32_t>(edges.keys[edge] - key_of(row, state, 0, edges.exit_bits));
        const Range frameless = graph.leaving(state, true);
        const bool ends = arc == frameless.end || !in_range(arc, graph.arcs);
        const bool takes_frame = !ends && arc < frameless.begin && frame < acoustics.scores.sizes[1];
        const int32_t pdf =
            takes_frame ? clamped<int64_t>(graph.pdfs[arc], 0, acoustics.scores.sizes[2] - 1) : -1;

        int32_t target = edges.states_so_far[own.end - 1] + 1;
        if (!ends) {
          const int32_t next = graph.targets[arc];
          const uint64_t key =
              key_of(row + (takes_frame ? 1 : 0), next, graph.leaving(next, false).begin, edges.exit_bits);
          target = edges.states_so_far[first_reaching(edges.keys, own, key)];
        }
        const double final_score = outcomes.data[item].reached_final ? graph.final_score(state) : 0;
        if (edges.states_so_far[edge] != edges.states_so_far[edge - 1]) {
          lattices.state_frames.set(edges.states_so_far[edge] - 1, frame);
        }
        lattices.sources.set(edge, edges.states_so_far[edge] - first_state);
        lattices.targets.set(edge, target - first_state);
        lattices.words.set(edge, ends ? 0 : graph.words[arc]);
        lattices.graph_scores.set(edge, ends ? final_score : graph.scores[arc]);
        lattices.acoustic_scores.set(edge, takes_frame ? acoustics(item, frame, pdf) : 0);
        lattices.pdfs.set(edge, pdf);
        lattices.phones.set(edge, takes_frame ? graph.phones[arc] : 0);
        lattices.labels.set(edge, takes_frame ? graph.labels[arc] : 0);
      },
      edges.keys.size, queue);
}

}  // namespace torchext::decode
