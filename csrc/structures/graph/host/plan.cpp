#include "structures/graph/host/plan.h"

#include <bit>

#include "parallel/algorithms.h"

namespace torchext::graph {
namespace {

constexpr int kTaskArcs = 32;

// Cuts each state's list into 1, 2, 4 ... tasks. `others` has each arc's other state.
//
// The threads of a warp wait for its longest task, so lists are ordered by size. That also keeps a state's
// tasks within one tile. Lists of one size are ordered by their first arc, so that neighbours read the same
// states.
std::vector<Task> tasks_of(Workspace& work, Array<const int32_t> ends, Array<const int32_t> others) {
  const Lists lists{ends, others.size};
  const auto keys = work.scratch<uint64_t>(ends.size);
  for (int32_t state = 0; state < ends.size; ++state) {
    const Range own = lists[state];
    keys.data[state] =
        (uint64_t(others.size - own.size()) << 32) | others[smaller(own.begin, others.size - 1)];
  }
  const Array<int32_t> order = stable_sort(work, Array<const uint64_t>(keys), 64).values;
  std::vector<Task> tasks;
  for (const int32_t state : std::span(order.data, order.size)) {
    const Range own = lists[state];
    const auto wanted = static_cast<uint32_t>(smaller<int64_t>(divide_up(own.size(), kTaskArcs), kTileTasks));
    const auto count = static_cast<int32_t>(std::bit_ceil(wanted));
    const auto cut = [&](int64_t part) {
      return own.begin + static_cast<int32_t>(own.size() * part / count);
    };
    tasks.push_back({{own.begin, cut(1)}, state, count});
    for (int part = 1; part < count; ++part) tasks.push_back({{cut(part), cut(part + 1)}});
  }
  return tasks;
}

// Where all the arcs into a state have one pdf, their posteriors sum to the state's. Terms are in the order
// of their targets.
void append_terms(Workspace& work, const Tables<int32_t, double>& graph, std::vector<int32_t>& plan) {
  const Array<int32_t> targets = graph.segment_target;
  const Grouping entering = group_by(work, indices_of(targets), graph.initial.size);
  const Lists segments{graph.segment_end, targets.size};
  const auto lists = work.scratch<int32_t>(targets.size);
  for (int32_t state = 0; state < graph.initial.size; ++state) {
    const Range own = entering.lists[state];
    const auto segment = [&](int32_t i) { return segments.find(entering.members[i]); };
    const bool mixed = segment(own.begin) != segment(own.end - 1);
    for (int32_t i = own.begin; i < own.end; ++i)
      lists.data[i] = mixed || i == own.begin ? (2 * segment(i)) + (mixed ? 1 : 0) : -1;
  }
  const Grouping terms = group_by(work, indices_of(lists), 2 * int64_t{graph.segment_end.size});
  plan.insert(plan.end(), terms.lists.ends.data, terms.lists.ends.data + terms.lists.ends.size);
  for (int32_t i = 0; i < targets.size; ++i) plan.push_back(entering.members[terms.members[i]]);
}

}  // namespace

std::vector<int32_t> plan_of(Workspace& work, const Tables<int32_t, double>& graph) {
  std::vector<Task> directions[] = {tasks_of(work, graph.leaving_end, graph.leaving_target),
                                    tasks_of(work, graph.entering_end, graph.entering_source)};
  const int64_t tiles = divide_up(larger(std::ssize(directions[0]), std::ssize(directions[1])), kTileTasks);
  std::vector<int32_t> plan;
  for (std::vector<Task>& tasks : directions) {
    tasks.resize(tiles * kTileTasks);
    for (const Task& task : tasks)
      plan.insert(plan.end(), {task.arcs.begin, task.arcs.end, task.state, task.count});
  }
  append_terms(work, graph, plan);
  return plan;
}

}  // namespace torchext::graph
