// Checks a lattice's graph and orders it for the two sweeps.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "core/errors.h"
#include "lattice/batch/tables.h"

namespace torchext::lattice {
namespace {

void check_arrays(const Topology& graph) {
  const size_t edges = graph.sources.size();
  require(in_range(graph.states, kMostStates + 1), "the lattice has ", graph.states, " states; the limit is ",
          kMostStates);
  require(edges <= kMostEdges, "the lattice has ", edges, " edges; the limit is ", kMostEdges);
  require(graph.targets.size() == edges && graph.words.size() == edges && graph.frame_ends.size() == edges,
          "the lattice's arrays do not all have one entry for each of its ", edges, " edges");
  for (size_t edge = 0; edge < edges; ++edge) {
    for (const int32_t state : {graph.sources[edge], graph.targets[edge]}) {
      require(in_range(state, graph.states), "edge ", edge, ": expected states below ", graph.states,
              ", got ", state);
    }
    require(graph.words[edge] >= 0, "edge ", edge, ": expected a word of 0 or more, got ", graph.words[edge]);
    require(graph.frame_ends[edge] >= graph.first_entry(edge), "edge ", edge, " has a negative length");
    require(graph.frame_ends[edge] <= kMostEdgeFrames, "the lattice's edges cover more than ",
            kMostEdgeFrames, " frames in all, which is the limit");
  }
}

// `waiting` is positive for the states that a topological sort could not reach. Each of them has such a
// predecessor, so walking backwards for long enough ends on a cycle.
int32_t state_on_cycle(const Topology& graph, Ints waiting) {
  std::vector<int32_t> before(graph.states, 0);
  int32_t state = 0;
  for (size_t edge = 0; edge < graph.sources.size(); ++edge) {
    if (waiting[graph.sources[edge]] > 0) {
      state = graph.targets[edge];
      before[state] = graph.sources[edge];
    }
  }
  for (int64_t step = 0; step < graph.states; ++step) state = before[state];
  return state;
}

// The edges, each after all those that enter its source.
std::vector<int32_t> sort_edges(const Topology& graph) {
  const Groups leaving(graph.sources, graph.states);
  std::vector<int32_t> waiting(graph.states, 0);
  for (const int32_t target : graph.targets) ++waiting[target];
  std::vector<int32_t> order;
  order.reserve(graph.sources.size());
  const auto release = [&](int32_t state) {
    for (const int32_t edge : leaving[state]) order.push_back(edge);
  };
  for (int32_t state = 0; state < graph.states; ++state) {
    if (waiting[state] == 0) release(state);
  }
  for (size_t next = 0; next < order.size(); ++next) {  // NOLINT(modernize-loop-convert): the list grows
    const int32_t target = graph.targets[order[next]];
    if (--waiting[target] == 0) release(target);
  }
  if (order.size() < graph.sources.size()) {
    fail("the lattice has a cycle through state ", state_on_cycle(graph, waiting));
  }
  return order;
}

struct Placement {
  std::vector<int32_t> frames;  // -1 where the start does not lead
  std::vector<int32_t> levels;  // the most edges on a path from the start; -1 off the complete paths
  int32_t most_words = 0;
};

Placement place_states(const Topology& graph) {
  const std::vector<int32_t> order = sort_edges(graph);
  Placement placed{std::vector<int32_t>(graph.states, -1), std::vector<int32_t>(graph.states, -1)};
  if (graph.states < 2) return placed;

  std::vector<uint8_t> finishes(graph.states, 0);
  finishes.back() = 1;
  for (const int32_t edge : std::views::reverse(order)) {
    finishes[graph.sources[edge]] |= finishes[graph.targets[edge]];
  }
  if (finishes.front() == 0) return placed;

  std::vector<int32_t> words(graph.states, 0);
  placed.frames.front() = placed.levels.front() = 0;
  for (const int32_t edge : order) {
    const int32_t source = graph.sources[edge];
    const int32_t target = graph.targets[edge];
    if (placed.frames[source] < 0) continue;
    const int32_t frame = placed.frames[source] + graph.duration(edge);
    if (placed.frames[target] < 0) placed.frames[target] = frame;
    if (finishes[target] == 0) continue;
    require(placed.frames[target] == frame,
            "the lattice has paths of unequal length: ", placed.frames[target], " and ", frame,
            " frames on reaching state ", target);
    placed.levels[target] = std::max(placed.levels[target], placed.levels[source] + 1);
    words[target] = std::max(words[target], words[source] + (graph.words[edge] != 0 ? 1 : 0));
  }
  placed.most_words = words.back();
  return placed;
}

enum Width : int8_t { kWide, kMedium, kNarrow, kWidthCount };

Width width_of(int32_t degree) {
  if (degree <= kArcsPerLane) return kNarrow;
  return degree <= kArcsPerLane * kMediumLanes ? kMedium : kWide;
}

RoundShape with_one_more(RoundShape shape, Width width) {
  shape.wide += width == kWide ? 1 : 0;
  shape.medium += width == kMedium ? 1 : 0;
  shape.narrow += width == kNarrow ? 1 : 0;
  return shape;
}

// Appends one sweep's nodes, arcs and rounds. A live edge leads from its tail to its head, and `levels`
// rise along it. Fills in each edge's node at the tail, and its arc.
void schedule_direction(Ints tails, Ints heads, Ints levels, Column node_column, Column arc_column,
                        Tables& tables) {
  const auto states = static_cast<int32_t>(levels.size());
  const auto is_live = [&](size_t edge) { return levels[tails[edge]] >= 0 && levels[heads[edge]] >= 0; };
  std::vector<int32_t> degrees(states, 0);
  for (size_t edge = 0; edge < heads.size(); ++edge) degrees[heads[edge]] += is_live(edge) ? 1 : 0;

  std::vector<int32_t> keys(states);
  int32_t key_count = 0;
  for (int32_t state = 0; state < states; ++state) {
    keys[state] = levels[state] < 0 ? -1 : (levels[state] * kWidthCount) + width_of(degrees[state]);
    key_count = std::max(key_count, keys[state] + 1);
  }

  std::vector<int32_t> nodes(states, -1);
  std::vector<int32_t> next_arc(states, -1);
  RoundShape shape;
  int32_t level = 0;
  const Groups sorted(keys, key_count);
  for (const int32_t state : sorted.members) {
    nodes[state] = static_cast<int32_t>(tables[kNodeArcEnd].size());
    next_arc[state] = tables.arcs;
    tables.arcs += degrees[state];
    tables[kNodeArcEnd].push_back(tables.arcs);
    if (levels[state] == 0) continue;  // where the sweep begins
    const Width width = width_of(degrees[state]);
    shape = with_one_more(shape, width);
    if (levels[state] != level || shape.lanes() > kRoundLanes) {
      level = levels[state];
      shape = with_one_more({}, width);
      tables[kRoundFirstNode].push_back(nodes[state]);
      tables[kRoundShape].emplace_back();
    }
    tables[kRoundShape].back() = shape.pack();
  }

  tables[node_column].assign(heads.size(), -1);
  tables[arc_column].assign(heads.size(), -1);
  for (size_t edge = 0; edge < heads.size(); ++edge) {
    if (!is_live(edge)) continue;
    tables[node_column][edge] = nodes[tails[edge]];
    tables[arc_column][edge] = next_arc[heads[edge]]++;
  }
}

}  // namespace

Groups::Groups(Ints keys, int64_t key_count) : ends(key_count, 0) {
  for (const int32_t key : keys) {
    if (key >= 0) ++ends[key];
  }
  members.resize(std::reduce(ends.begin(), ends.end()));
  // Each entry starts at its group's beginning, and filling the group moves it to the end.
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
  for (size_t index = 0; index < keys.size(); ++index) {
    if (keys[index] >= 0) members[ends[keys[index]]++] = static_cast<int32_t>(index);
  }
}

std::vector<int32_t> schedule_sweeps(const Topology& graph, Tables& tables) {
  check_arrays(graph);
  Placement placed = place_states(graph);
  const auto rows = [&](Column column) { return static_cast<int32_t>(tables[column].size()); };
  tables.frames = graph.states == 0 ? 0 : std::max(placed.frames.back(), 0);
  tables.most_words = placed.most_words;
  tables[kEdgeWord].assign(graph.words.begin(), graph.words.end());

  schedule_direction(graph.sources, graph.targets, placed.levels, kEdgeSourceNode, kEdgeForwardArc, tables);
  tables[kItemForwardRoundEnd] = {rows(kRoundShape)};
  const int32_t last_level = graph.states == 0 ? 0 : placed.levels.back();
  for (int32_t& level : placed.levels) level = level < 0 ? -1 : last_level - level;
  schedule_direction(graph.targets, graph.sources, placed.levels, kEdgeTargetNode, kEdgeBackwardArc, tables);

  tables[kItemFrameEnd] = {tables.frames};
  tables[kItemEdgeEnd] = {rows(kEdgeWord)};
  tables[kItemNodeEnd] = {rows(kNodeArcEnd)};
  tables[kItemRoundEnd] = {rows(kRoundShape)};
  return std::move(placed.frames);
}

}  // namespace torchext::lattice
