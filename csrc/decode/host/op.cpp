// Sorts a DecodingGraph's arcs, on the host, and finds any cycle of frameless arcs.
#include "core/binding.h"
#include "core/constants.h"
#include "decode/graph.h"

namespace torchext::decode {
namespace {

// A state on a cycle of frameless arcs, or -1. The walk is depth first.
int32_t find_cycle(const Graph& graph, const int32_t* order) {
  enum Mark : uint8_t { kNew, kOnRoute, kLeft };
  struct Visit {
    int32_t state;
    int32_t next_arc;
  };
  std::vector<Mark> marks(graph.states, kNew);
  std::vector<Visit> route;
  const auto enter = [&](int32_t state) {
    marks[state] = kOnRoute;
    route.push_back({state, graph.leaving(state, true).begin});
  };
  for (int32_t first = 0; first < graph.states; ++first) {
    if (marks[first] == kNew) enter(first);
    while (!route.empty()) {
      Visit& last = route.back();
      if (last.next_arc == graph.leaving(last.state, true).end) {
        marks[last.state] = kLeft;
        route.pop_back();
        continue;
      }
      const int32_t target = graph.targets[order[last.next_arc++]];
      if (marks[target] == kOnRoute) return target;
      if (marks[target] == kNew) enter(target);
    }
  }
  return -1;
}

// Returns the graph's offsets, the old position of each sorted arc, and a state on a cycle or -1.
std::tuple<Tensor, Tensor, int64_t> sort_arcs(const Tensor& sources, const Tensor& targets,
                                              const Tensor& pdfs, int64_t states) {
  const Call call(sources, "sources");
  const auto from = call.array<const int32_t>(sources, "sources");
  const auto to = call.array<const int32_t>(targets, "targets");
  const auto pdf = call.array<const int32_t>(pdfs, "pdfs");
  require(in_range(states, kMostStates + 1), "expected at most 2^29 states, got ", states);
  require(from.size <= kMostArcs, "expected at most 2^30 arcs, got ", from.size);
  require(to.size == from.size && pdf.size == from.size, "expected as many targets and pdfs as sources");

  const Tensor offsets = call.empty({(2 * states) + 1}, DType::kInt32);
  const Tensor order = call.empty({from.size}, DType::kInt32);
  call.fill_bytes(offsets, 0);
  int32_t* bounds = call.array<int32_t>(offsets, "offsets").data;
  int32_t* old = call.array<int32_t>(order, "order").data;
  const auto list_of = [&](int32_t arc) { return (2 * from[arc]) + (pdf[arc] < 0 ? 1 : 0); };
  for (int32_t arc = 0; arc < from.size; ++arc) {
    require(in_range(from[arc], states) && in_range(to[arc], states), "expected states below ", states,
            ", got an arc from ", from[arc], " to ", to[arc]);
    ++bounds[list_of(arc)];
  }
  // Each list's end, which filling it from the back turns into its beginning.
  for (int64_t list = 0; list < 2 * states; ++list) bounds[list + 1] += bounds[list];
  for (int32_t arc = from.size - 1; arc >= 0; --arc) old[--bounds[list_of(arc)]] = arc;

  Graph graph;
  graph.states = static_cast<int32_t>(states);
  graph.arcs = from.size;
  graph.offsets = bounds;
  graph.targets = to.data;
  return {offsets, order, find_cycle(graph, old)};
}

}  // namespace
}  // namespace torchext::decode

TORCHEXT_CONSTANT(decode_most_states, torchext::decode::kMostStates);

TORCHEXT_OPERATORS(
    {"_decode_sort_arcs(Tensor sources, Tensor targets, Tensor pdfs, int states) -> (Tensor, Tensor, int)",
     TORCH_BOX(torchext::decode::sort_arcs)})
