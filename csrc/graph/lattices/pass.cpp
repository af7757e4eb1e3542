#include "parallel/pass.h"

#include <bit>

#include "graph/lattices/lattices.h"

namespace torchext::graph {
namespace {

constexpr int kWordBits = 32;

TORCHEXT_DEVICE int32_t count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

// Each item has room for one word more than its states fill, so that its place needs no scan.
int64_t words_of_a_frame(const Trellis& trellis) { return (trellis.width / kWordBits) + trellis.totals.size; }

// An edge that leaves a node, with the words of its arc or final entry.
struct Edge {
  int32_t arc;     // -1 for a final entry
  int32_t target;  // a node, or -1 for the end
  double graph_score;
  Array<const int32_t> words;
};

class ItemBeam {
 public:
  TORCHEXT_DEVICE ItemBeam(const Beam& beam, int32_t item)
      : beam_(beam), item_(item), states_(beam.trellis.graphs.states(item)) {
    const Graphs& graphs = beam.trellis.graphs;
    const int64_t column = graphs.count() == 1 ? int64_t{item} * graphs.state_count() : states_.begin;
    first_word_ = static_cast<int32_t>(((column / kWordBits) + item) * rows());
  }

  TORCHEXT_DEVICE int32_t words() const { return (states_.size() + kWordBits - 1) / kWordBits; }
  TORCHEXT_DEVICE int32_t first_word(int32_t t) const { return first_word_ + (t * words()); }
  TORCHEXT_DEVICE int32_t nodes_before(int32_t t) const { return beam_.node_ends[first_word(t) - 1]; }
  TORCHEXT_DEVICE Range nodes() const { return {nodes_before(0), nodes_before(rows())}; }
  TORCHEXT_DEVICE double initial(int32_t state) const {
    return beam_.trellis.graphs.initial[states_.begin + state];
  }

  TORCHEXT_DEVICE uint32_t marks_of(int32_t t, int32_t word) const {
    const double floor = beam_.floors[item_];
    const int32_t first = word * kWordBits;
    const int count = smaller(states_.size() - first, kWordBits);
    const double* so_far = score_at(true, t, first);
    const double* onward = score_at(false, t, first);
    uint32_t marks = 0;
    for (int bit = 0; bit < count; ++bit) {
      const int place = bit << beam_.trellis.shift;
      marks |= so_far[place] + onward[place] >= floor ? 1U << bit : 0U;
    }
    return marks;
  }

  template <class Visit>
  TORCHEXT_DEVICE void for_each_edge(const Node& node, const Visit& visit) const {
    if (!in_range(node.state, states_.size())) return;
    const Graphs& graphs = beam_.trellis.graphs;
    const Frames& frames = beam_.trellis.frames;
    const double floor = beam_.floors[item_];
    const double so_far = *score_at(true, node.t, node.state);
    if (node.t >= frames.length(item_)) {
      const Range finals = graphs.finals(states_.begin + node.state);
      for (int32_t entry = finals.begin; entry < finals.end; ++entry) {
        const double score = graphs.final_score[entry];
        if (so_far + score >= floor) visit(Edge{-1, -1, score, graphs.words_of_final(entry)});
      }
      return;
    }
    const Range arcs = graphs.leaving(states_.begin + node.state);
    for (int32_t arc = arcs.begin; arc < arcs.end; ++arc) {
      // Most arcs of a narrow beam lead to no node, and need no score.
      const int32_t state = graphs.leaving_target[arc];
      const int32_t target = node_of(node.t + 1, state);
      if (target < 0) continue;
      const double score = graphs.leaving_score[arc];
      const double emission = frames.score(item_, node.t, graphs.leaving_pdf[arc]);
      if (so_far + score + emission + *score_at(false, node.t + 1, state) >= floor)
        visit(Edge{arc, target, score, graphs.words_of_arc(arc)});
    }
  }

 private:
  TORCHEXT_DEVICE int32_t rows() const {
    return static_cast<int32_t>(beam_.trellis.frames.scores.sizes[1] + 1);
  }

  TORCHEXT_DEVICE const double* score_at(bool forward, int32_t t, int32_t state) const {
    const Trellis& trellis = beam_.trellis;
    return trellis.scores + trellis.place(item_, forward, t) + (int64_t{state} << trellis.shift);
  }

  TORCHEXT_DEVICE int32_t node_of(int32_t t, int32_t state) const {
    if (!in_range(state, states_.size())) return -1;
    const int32_t word = first_word(t) + (state / kWordBits);
    const uint32_t from_it_on = beam_.marks[word] >> (state % kWordBits);
    return (from_it_on & 1) != 0 ? beam_.node_ends[word] - count_bits(from_it_on) : -1;
  }

  const Beam& beam_;
  int32_t item_;
  Range states_;
  int32_t first_word_ = 0;
};

// visit(beam, its ItemBeam, item, t, word) for each word of marks that can have a bit. Neighbours have the
// same word of different items, which in a shared graph's trellis lie side by side.
template <class Visit>
void for_each_word(const Beam& beam, const Visit& visit, Queue queue) {
  const int32_t items = beam.floors.size;
  const int64_t usual = words_of_a_frame(beam.trellis) / larger(items, 1);
  const auto step = TORCHEXT_LAMBDA(int64_t index) {
    const auto item = static_cast<int32_t>(index % items);
    const auto t = static_cast<int32_t>(index / items / usual);
    if (t > beam.trellis.frames.length(item) || beam.floors[item] == kInfinity) return;
    const ItemBeam own(beam, item);
    for (int64_t word = index / items % usual; word < own.words(); word += usual)
      visit(beam, own, item, t, static_cast<int32_t>(word));
  };
  for_each(step, (beam.trellis.frames.scores.sizes[1] + 1) * usual * items, queue);
}

// What a running total gains over some entries. One that has stopped at its limit gives that.
TORCHEXT_DEVICE int32_t gain(const Array<int32_t>& totals, const Range& entries) {
  const int32_t end = totals[entries.end - 1];
  return end == std::numeric_limits<int32_t>::max() ? end : end - totals[entries.begin - 1];
}

}  // namespace

std::optional<Fault> first_bad_item(Workspace& work, const Trellis& trellis) {
  const Array<Fault> faults = work.scratch<Fault>(trellis.totals.size);
  const auto check = TORCHEXT_LAMBDA(int32_t item) {
    const int32_t kind = trellis.frames.length(item) < 0 ? kBadLength : kBadScore;
    faults.set(item,
               {std::isnan(trellis.totals[item].score) ? kind : 0, item, 0, trellis.frames.lengths(item)});
  };
  for_each(check, faults.size, work.queue());
  for (const Fault& fault : work.read(faults)) {
    if (fault.kind != 0) return fault;
  }
  return {};
}

int32_t mark_nodes(Workspace& work, const Trellis& trellis, double width, Beam& beam) {
  const int64_t words = words_of_a_frame(trellis) * (trellis.frames.scores.sizes[1] + 1);
  const Array<double> floors = work.scratch<double>(trellis.totals.size);
  beam = {trellis, floors, work.filled<uint32_t>(words, 0), work.filled<int32_t>(words, 0)};

  const Array<const Weight> totals = trellis.totals;
  const auto write_floor = TORCHEXT_LAMBDA(int32_t item) {
    // The two sweeps round differently, so the best path itself can seem this far below its score. The floor
    // is never -inf, so that nothing impossible reaches it.
    const double best = totals[item].score;
    const double floor = best - width - (1e-8 + (1e-12 * std::abs(best)));
    floors.set(item,
               best > -kInfinity ? larger(floor, std::numeric_limits<double>::lowest()) : double{kInfinity});
  };
  for_each(write_floor, floors.size, work.queue());

  const auto mark = TORCHEXT_LAMBDA(const Beam& all, const ItemBeam& own, int32_t, int32_t t, int32_t word) {
    const uint32_t marks = own.marks_of(t, word);
    if (marks == 0) return;
    all.marks.set(own.first_word(t) + word, marks);
    all.node_ends.set(own.first_word(t) + word, count_bits(marks));
  };
  for_each_word(beam, mark, work.queue());
  scan(work, beam.node_ends);
  return words == 0 ? 0 : work.read(beam.node_ends.data + words - 1);
}

void count_edges(Workspace& work, int32_t nodes, Beam& beam, Array<int32_t> state_counts,
                 Array<int32_t> edge_counts) {
  beam.nodes = work.filled<Node>(nodes, 0);
  beam.tallies = {work.scratch<int32_t>(nodes), work.scratch<int32_t>(nodes)};
  const auto list =
      TORCHEXT_LAMBDA(const Beam& all, const ItemBeam& own, int32_t item, int32_t t, int32_t word) {
    int32_t node = all.node_ends[own.first_word(t) + word - 1];
    for (uint32_t left = all.marks[own.first_word(t) + word]; left != 0; left &= left - 1)
      all.nodes.set(node++, {item, t, (word * kWordBits) + count_bits(~left & (left - 1))});
  };
  for_each_word(beam, list, work.queue());

  const auto tally = TORCHEXT_LAMBDA(int32_t node) {
    int32_t edges = 0;
    int32_t links = 0;
    ItemBeam(beam, beam.nodes[node].item).for_each_edge(beam.nodes[node], [&](const Edge& edge) {
      ++edges;
      links = SaturatingAdd{}(links, larger(edge.words.size - 1, 0));
    });
    beam.tallies.edges.set(node, edges);
    beam.tallies.links.set(node, links);
  };
  for_each(tally, nodes, work.queue());
  scan(work, beam.tallies.edges);
  scan(work, beam.tallies.links);

  const auto count = TORCHEXT_LAMBDA(int32_t item) {
    const ItemBeam own(beam, item);
    const Range its = own.nodes();
    const SaturatingAdd add;
    const int32_t links = gain(beam.tallies.links, its);
    state_counts.set(item, its.size() == 0 ? 0 : add(its.size() + 2, links));
    edge_counts.set(item, add(add(own.nodes_before(1) - its.begin, gain(beam.tallies.edges, its)), links));
  };
  for_each(count, state_counts.size, work.queue());
}

void write_edges(Workspace& work, const Beam& beam, const Lattices& out) {
  const auto ends_of = [&](Array<int32_t> counts) {
    const Array<int32_t> ends = work.scratch<int32_t>(counts.size);
    backend::copy_bytes(ends.data, counts.data, counts.size * sizeof(int32_t), work.queue());
    scan(work, ends);
    return ends;
  };
  const Array<int32_t> state_ends = ends_of(out.state_counts);
  const Array<int32_t> edge_ends = ends_of(out.edge_counts);

  const auto write = TORCHEXT_LAMBDA(int32_t index) {
    const Graphs& graphs = beam.trellis.graphs;
    const Frames& frames = beam.trellis.frames;
    const Node node = beam.nodes[index];
    const ItemBeam own(beam, node.item);
    const Range nodes = own.nodes();
    const int32_t first_state = state_ends[node.item - 1];
    const int32_t first_edge = edge_ends[node.item - 1];
    const int32_t end = out.state_counts[node.item] - 1;
    const auto number = [&](int32_t other) { return other < 0 ? end : other - nodes.begin + 1; };
    const auto put = [&](int32_t at, int32_t source, int32_t target, int32_t word, double score,
                         int32_t arc) {
      const int32_t pdf = graphs.leaving_pdf.get(arc, -1);
      const bool takes_frame = in_range(pdf, frames.scores.sizes[2]);
      out.sources.set(at, source);
      out.targets.set(at, target);
      out.words.set(at, word);
      out.graph_scores.set(at, score);
      out.acoustic_scores.set(at,
                              takes_frame ? frames.scores(node.item, node.t, pdf) - frames.prior(pdf) : 0.0);
      out.pdfs.set(at, pdf);
      out.phones.set(at, graphs.leaving_phone[arc]);
      out.labels.set(at, graphs.leaving_transition_id[arc]);
    };

    out.state_frames.set(first_state + number(index), node.t);
    if (index == nodes.begin) {
      out.state_frames.set(first_state, 0);
      out.state_frames.set(first_state + end, frames.length(node.item));
    }
    // A node of frame 0 is reached by its initial score alone, which is therefore within the beam.
    if (node.t == 0) put(first_edge + index - nodes.begin, 0, number(index), 0, own.initial(node.state), -1);

    int32_t at =
        first_edge + own.nodes_before(1) - nodes.begin + gain(beam.tallies.edges, {nodes.begin, index});
    int32_t link = nodes.size() + 1 + gain(beam.tallies.links, {nodes.begin, index});
    own.for_each_edge(node, [&](const Edge& edge) {
      const auto after = [&](int32_t word) {
        return word + 1 < edge.words.size ? link : number(edge.target);
      };
      put(at++, number(index), after(0), edge.words[0], edge.graph_score, edge.arc);
      for (int32_t word = 1; word < edge.words.size; ++word) {
        const int32_t source = link++;
        out.state_frames.set(first_state + source, edge.arc < 0 ? node.t : node.t + 1);
        put(edge_ends[node.item] - (end - source), source, after(word), edge.words[word], 0, -1);
      }
    });
  };
  for_each(write, beam.nodes.size, work.queue());
}

}  // namespace torchext::graph
