// Checks a lattice's graph, and finds each state's frame and level.
#include <algorithm>
#include <ranges>

#include "core/errors.h"
#include "parallel/algorithms.h"
#include "structures/lattice/host/prepare.h"

namespace torchext::lattice {
namespace {

// `waiting` is positive for the states that a topological sort could not reach. Each of them has such a
// predecessor, so walking backwards for long enough ends on a cycle.
int32_t state_on_cycle(const Topology& graph, Span waiting) {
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
std::vector<int32_t> sort_edges(Workspace& work, const Topology& graph) {
  const Ints sources{graph.sources.data(), static_cast<int32_t>(graph.sources.size())};
  const Grouping leaving = group_by(work, indices_of(sources), graph.states);
  std::vector<int32_t> waiting(graph.states, 0);
  for (const int32_t target : graph.targets) ++waiting[target];
  std::vector<int32_t> order;
  order.reserve(graph.sources.size());
  const auto release = [&](int32_t state) {
    const Range own = leaving.lists[state];
    for (int32_t i = own.begin; i < own.end; ++i) order.push_back(leaving.members.data[i]);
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

}  // namespace

void Topology::check() const {
  const size_t edges = sources.size();
  require(in_range(states, kMostStates + 1), "the lattice has ", states, " states; the limit is ",
          kMostStates);
  require(edges <= kMostEdges, "the lattice has ", edges, " edges; the limit is ", kMostEdges);
  require(targets.size() == edges && words.size() == edges && frame_ends.size() == edges,
          "the lattice's arrays do not all have one entry for each of its ", edges, " edges");
  for (size_t edge = 0; edge < edges; ++edge) {
    for (const int32_t state : {sources[edge], targets[edge]}) {
      require(in_range(state, states), "edge ", edge, ": expected states below ", states, ", got ", state);
    }
    require(words[edge] >= 0, "edge ", edge, ": expected a word of 0 or more, got ", words[edge]);
    require(frame_ends[edge] >= first_entry(edge), "edge ", edge, " has a negative length");
    require(frame_ends[edge] <= kMostEdgeFrames, "the lattice's edges cover more than ", kMostEdgeFrames,
            " frames in all, which is the limit");
  }
}

int32_t place_states(Workspace& work, const Topology& graph, const Placement& placed) {
  const std::vector<int32_t> order = sort_edges(work, graph);
  std::ranges::fill(placed.frames, -1);
  std::ranges::fill(placed.levels, -1);
  if (graph.states < 2) return 0;

  std::vector<uint8_t> finishes(graph.states, 0);
  finishes.back() = 1;
  for (const int32_t edge : std::views::reverse(order)) {
    finishes[graph.sources[edge]] |= finishes[graph.targets[edge]];
  }
  if (finishes.front() == 0) return 0;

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
  return words.back();
}

}  // namespace torchext::lattice
