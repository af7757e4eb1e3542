// A thread stands for a block, and takes the lanes of each tile in turn.
#include <utility>

#include "graph/resident/steps.h"
#include "parallel/threads.h"

namespace torchext::graph::resident {
namespace {

template <int kItems>
struct Thread {
  using Values = Each<double, kItems>;
  static constexpr int kPortsInFlight = 1;

  explicit Thread(const Sweep& given) : sweep(given), memory(given.state_size()) {}

  int32_t owner(int32_t port) const { return smaller<int32_t>(sweep.owners[port], sweep.values() - 1); }

  template <class Visit>
  static void for_each(int32_t count, const Visit& visit) {
    for (int32_t i = 0; i < count; ++i) visit(i);
  }

  template <class Part, class Combine, class Finish>
  void for_tiles(Stage stage, int32_t limit, const Part& part, const Combine& combine, const Finish& finish) {
    for (int warp = 0; warp < kScheduleWarps; ++warp) {
      int32_t at = sweep.first_tiles[(stage * kScheduleWarps) + warp];
      for (int32_t before = -1; at > before && at < sweep.tiles;) {
        const Tile& tile = sweep.tile_list[at];
        const Range rows = rows_of(tile, limit);
        for (int lane = 0; lane < kTileLanes;) {
          const int32_t list = tile.lists[lane];
          const int end = lane + clamped(tile.lanes, 1, kTileLanes - lane);
          Values sum = part(rows, lane++, list);
          for (; lane < end; ++lane) sum = combine(sum, part(rows, lane, list));
          finish(list, sum);
        }
        before = std::exchange(at, tile.next);
      }
    }
  }

  template <class Use>
  void with_arcs(const Range& rows, const Use& use) const {
    use(sweep.arcs + rows.begin);
  }
  template <class Combine>
  static void publish(Values* slots, const Values& value, const Combine& /*combine*/) {
    *slots = value;
  }
  template <class Combine>
  static Values collect(const Values* slots, const Combine& /*combine*/) {
    return *slots;
  }
  static void sync() {}
  static bool is_steward() { return true; }
  static bool leads_warp() { return true; }
  static void prefetch_all(const void* /*first*/, int32_t /*count*/) {}

  const Sweep& sweep;
  std::vector<Values> memory;
  Values* values = memory.data();
};

template <int kItems>
void sum_task(const SumSweep& sweep, int64_t task, int half) {
  Thread<kItems> thread(sweep);
  const auto own = static_cast<int32_t>(task);
  half == 0 ? SumSteps<kItems, false, Thread<kItems>>(sweep, thread, own).run()
            : SumSteps<kItems, true, Thread<kItems>>(sweep, thread, own).run();
}

}  // namespace

int block_items_for(const Schedule& /*schedule*/, int64_t items) { return items > 1 ? 2 : 1; }

void sweep_half(const SumSweep& sweep, int half, Queue /*queue*/) {
  const auto sum = sweep.block_items == 1 ? sum_task<1> : sum_task<2>;
  parallel_tasks(2 * int64_t{sweep.groups()}, [&](int64_t task) { sum(sweep, task, half); });
}

void sweep_best(const BestSweep& sweep, Queue /*queue*/) {
  parallel_tasks(sweep.items, [&](int64_t item) {
    Thread<1> thread(sweep);
    best_steps(sweep, thread, static_cast<int32_t>(item));
  });
}

}  // namespace torchext::graph::resident
