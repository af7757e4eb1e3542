// One sweep finds each state's link and level. The rest takes all states at once.
#include "lattice/skeleton/crew.h"
#include "lattice/skeleton/skeleton.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

// Until they are sorted, nodes go by names: two for each arc, and then one for each item's start.
struct Reach {
  Link link;
  int32_t level = 0;  // of the link's node, within the item
};

// Of a balanced tree with so many leaves.
TORCHEXT_HD int32_t height_of(int64_t leaves) {
  int32_t height = 0;
  while ((int64_t{1} << height) < leaves) ++height;
  return height;
}

// An item's states, in the order of its forward sweep. A state's arcs are merged in pairs, pairs of pairs and
// so on, and each merge is named after the first arc of its second half.
class Inlets {
 public:
  TORCHEXT_HD Inlets(const Lattice& lattice, Array<const Arc> arcs, Array<Reach> reaches)
      : sweep(lattice, kForward),
        reaches(lattice.part(reaches, kStates)),
        arcs_(arcs),
        words_(lattice[kWord]),
        first_edge_(lattice.rows(kEdges).begin) {}

  TORCHEXT_HD Reach reach(int32_t state) const {
    const Range arcs = arcs_of(state);
    if (arcs.size() <= 1) return arcs.size() == 1 ? after(arcs.begin) : Reach{};
    int32_t level = 0;
    for (int32_t arc = arcs.begin; arc < arcs.end; ++arc) level = larger(level, after(arc).level);
    return {joined(arcs), level + height_of(arcs.size())};
  }

  // visit(name, level, node) for the nodes that the state's arcs make.
  template <class Visit>
  TORCHEXT_DEVICE void each_node(int32_t state, Array<int32_t> edge_before, const Visit& visit) const {
    const Range arcs = arcs_of(state);
    const int32_t leaf_level = reaches[state].level - height_of(arcs.size());
    for (int32_t arc = arcs.begin; arc < arcs.end; ++arc) {
      edge_before.set(arcs_[arc].tag, source(arc).link.edge);
      if (const Reach own = along(arc); own.link.word != 0) visit(name(arc), own.level + 1, {own.link, {}});
      const int32_t half = (arc - arcs.begin) & (arcs.begin - arc);
      if (half == 0) continue;
      visit(name(arc) + 1, leaf_level + height_of(half) + 1,
            {joined({arc - half, arc}), joined({arc, arc + smaller(half, arcs.end - arc)})});
    }
  }

  Sweep sweep;
  Array<Reach> reaches;

 private:
  TORCHEXT_HD Range arcs_of(int32_t state) const {
    if (state < 1 || state >= sweep.nodes.size()) return {};
    return {sweep.arc_at(sweep.arc_ends[state - 1]), sweep.arc_at(sweep.arc_ends[state])};
  }
  TORCHEXT_HD int32_t name(int32_t arc) const { return 2 * (arc - sweep.arcs.begin + first_edge_); }
  TORCHEXT_HD Reach source(int32_t arc) const {
    return reaches[static_cast<int32_t>(static_cast<uint32_t>(arcs_[arc].node) - sweep.nodes.begin)];
  }
  TORCHEXT_HD Reach along(int32_t arc) const {
    const auto [link, level] = source(arc);
    const Arc own = arcs_[arc];
    const int32_t word = words_[static_cast<int32_t>(static_cast<uint32_t>(own.tag) - first_edge_)];
    return {{link.score + own.score, link.node, own.tag, link.edges + 1, word}, level};
  }
  TORCHEXT_HD Reach after(int32_t arc) const {
    const Reach own = along(arc);
    return own.link.word == 0 ? own : Reach{{.node = name(arc)}, own.level + 1};
  }
  TORCHEXT_HD Link joined(const Range& arcs) const {
    if (arcs.size() == 1) return after(arcs.begin).link;
    return {.node = name(arcs.begin + (1 << (height_of(arcs.size()) - 1))) + 1};
  }

  Array<const Arc> arcs_;
  Column words_;
  int32_t first_edge_;
};

// From names to numbers. A link that does not come from one of `earlier` comes from nowhere.
TORCHEXT_HD Link numbered(Link link, Array<const int32_t> numbers, const Range& earlier, int32_t most_edges) {
  link.node = numbers.get(link.node, -1);
  link.edges = clamped(link.edges, 0, most_edges);
  return link.node >= earlier.begin && link.node < earlier.end ? link : Link{};
}

// What a skeleton keeps comes from `work`.
Skeleton build(Workspace& work, const Batch& batch, Array<const Arc> arcs, Array<const double> best_scores,
               bool may_wait) {
  Workspace passing = work.nested();
  const int32_t items = batch.items;
  const int32_t edges = batch.totals[kEdges];
  const int32_t names = Workspace::array_size((2 * int64_t{edges}) + items);
  const Array<Reach> reaches = passing.filled<Reach>(batch.totals[kStates], 0);
  const Array<int32_t> level_counts = work.filled<int32_t>(items, 0);
  const Array<Link> ends = work.filled<Link>(items, 0xff);
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const Inlets inlets(Lattice(batch, item), arcs, reaches);
        const Sweep& sweep = inlets.sweep;
        const int32_t states = sweep.nodes.size();
        if (states == 0 || !std::isfinite(best_scores[item])) return;
        share_among_members({0, 1}, [&](int32_t) { inlets.reaches.set(0, {{.node = (2 * edges) + item}}); });
        for (int32_t round = 0; round < sweep.round_shapes.size; ++round) {
          const int32_t first = clamped(sweep.round_first_nodes[round], 1, states);
          const int32_t count = RoundShape::unpack(sweep.round_shapes[round]).nodes();
          share_among_members({first, smaller(first + count, states)},
                              [&](int32_t state) { inlets.reaches.set(state, inlets.reach(state)); });
        }
        if (crew_member() != 0) return;
        ends.set(item, inlets.reaches[states - 1].link);
        level_counts.set(item, clamped(inlets.reaches[states - 1].level + 1, 0, names));
      },
      items, work.queue());
  scan(work, level_counts);
  const Lists item_levels{
      level_counts, may_wait && items > 0 ? smaller(work.read(level_counts.data + items - 1), names) : names};

  const Array<int32_t> levels = passing.filled<int32_t>(names, 0xff);
  const Array<int32_t> edge_before = work.filled<int32_t>(edges, 0xff);
  for_tiles(
      batch, kStates, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Inlets inlets(lattice, arcs, reaches);
        const Range own = item_levels[lattice.item()];
        if (own.size() == 0) return;
        tile.each([&](int32_t state) {
          if (state == 0) levels.set((2 * edges) + lattice.item(), own.begin);
          inlets.each_node(state, edge_before, [&](int32_t name, int32_t level, const Node&) {
            if (in_range(level, own.size())) levels.set(name, own.begin + level);
          });
        });
      });
  const Array<int32_t> level_ends = work.scratch<int32_t>(item_levels.total);
  const Array<int32_t> sorted = passing.scratch<int32_t>(names);
  group_by(passing, indices_of(levels), level_ends, sorted);
  const int32_t count =
      may_wait && level_ends.size > 0 ? work.read(level_ends.data + level_ends.size - 1) : level_ends.size;
  const Lists level_nodes{level_ends, count};
  const Array<int32_t> numbers = passing.scratch<int32_t>(names);
  for_each(
      TORCHEXT_LAMBDA(int32_t node) { numbers.set(sorted[node], levels[sorted[node]] < 0 ? -1 : node); },
      names, work.queue());

  const Array<Node> nodes = work.filled<Node>(count, 0xff);
  for_tiles(
      batch, kStates, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Inlets inlets(lattice, arcs, reaches);
        if (item_levels[lattice.item()].size() == 0) return;
        tile.each([&](int32_t state) {
          inlets.each_node(state, {}, [&](int32_t name, int32_t, const Node& node) {
            nodes.set(numbers.get(name, -1), node);
          });
        });
      });
  const Array<int32_t> item_ends = work.scratch<int32_t>(items);
  const Lists item_nodes{item_ends, count};
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const Range levels_of_item = item_levels[item];
        const Range own{level_ends[levels_of_item.begin - 1], level_ends[levels_of_item.end - 1]};
        item_ends.set(item, own.end);
        ends.set(item, numbered(ends[item], numbers, own, edges));
      },
      items, work.queue());
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        const int32_t level = levels[sorted[index]];
        if (level < 0) return;
        const Range earlier{item_nodes[item_nodes.find(index)].begin, level_nodes[level].begin};
        const Link first = numbered(nodes[index].first, numbers, earlier, edges);
        const Link second = numbered(nodes[index].second, numbers, earlier, edges);
        nodes.set(index, {first, first.node < 0 ? Link{} : second});
      },
      count, work.queue());
  return {item_levels, item_nodes, level_nodes, nodes, ends, best_scores, edge_before};
}

}  // namespace

Skeleton scored_skeleton(Workspace& work, const Batch& batch, const Scoring& scoring) {
  Workspace passing = work.nested();
  const SweepParams swept = sweep_batch(passing, batch, scoring, {}, SemiringKind::kTropical);
  const Array<const Weight> weights = swept.nodes;
  const Array<double> best_scores = work.scratch<double>(batch.items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        best_scores.set(item, total_of(Lattice(batch, item), kBackward, weights).score);
      },
      batch.items, work.queue());
  return build(work, batch, swept.arcs.arcs, best_scores, true);
}

Skeleton bare_skeleton(Workspace& work, const Batch& batch) {
  Workspace passing = work.nested();
  const Array<Arc> arcs = passing.scratch<Arc>(2 * int64_t{batch.totals[kEdges]});
  for_tiles(
      batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const ArcWriter forward(lattice, kForward, arcs);
        const int32_t first_edge = lattice.rows(kEdges).begin;
        tile.each([&](int32_t edge) { forward.write(forward.place(edge), 0, first_edge + edge); });
      });
  return build(work, batch, arcs, {}, !kOnGpu);
}

}  // namespace torchext::lattice
