// A team is one thread.
#include <vector>

#include "graph/sweep/signal.h"
#include "graph/sweep/sweep.h"
#include "parallel/threads.h"

namespace torchext::graph {
namespace {

struct Thread {
  std::vector<double> frame;

  template <class Visit>
  void for_each(int32_t count, const Visit& visit) const {
    for (int32_t i = 0; i < count; ++i) visit(i);
  }

  template <class Test>
  bool any(int32_t count, const Test& test) const {
    for (int32_t i = 0; i < count; ++i) {
      if (test(i)) return true;
    }
    return false;
  }

  template <class Part>
  auto sum_all(const Part& part) const {
    return part(0, 1);
  }

  template <class RangeOf, class Part, class Store>
  void sum_lists(int32_t count, const RangeOf& range, const Part& part, const Store& store) const {
    for (int32_t i = 0; i < count; ++i) store(i, part(i, range(i), 0, 1));
  }

  // The previous row is in the cache already.
  double* buffer(int which, int64_t count) {
    return which == 0 && count <= std::ssize(frame) ? frame.data() : nullptr;
  }
  void sync() const {}

  template <class Semiring>
  bool shortcut(const Trellis& /*trellis*/, int32_t /*item*/, bool /*forward*/, int32_t /*length*/) const {
    return false;
  }
};

}  // namespace

void sweep(const SweepParams& params, Queue /*queue*/) {
  const Graphs& graphs = params.trellis.graphs;
  const int64_t width = params.trellis.frames.scores.sizes[2];
  const bool worth_copying = width * graphs.count() <= graphs.arc_count();
  // Sums in one thread can be long, and float64 costs the CPU little.
  dispatch_semiring(params.semiring, true, [&]<class Semiring>(Semiring) {
    parallel_tasks(int64_t{params.trellis.item_count()} * params.directions, [&](int64_t task) {
      Thread thread{std::vector<double>(worth_copying ? width : 0)};
      Sweep<Semiring, Thread>(params, thread, static_cast<int32_t>(task)).run();
    });
  });
}

void add_signal(const SignalParams& params, Queue /*queue*/) {
  constexpr int64_t kFramesPerTask = 16;
  const int64_t frames = params.signal.rows.sizes[1];
  const int64_t rows = params.trellis.item_count() * frames;
  const auto add = params.signal.rows.dtype == DType::kFloat64 ? add_frame_signal<double, Thread>
                                                               : add_frame_signal<float, Thread>;
  parallel_tasks(divide_up(rows, kFramesPerTask), [&](int64_t task) {
    Thread thread;
    for (int64_t row = task * kFramesPerTask; row < smaller((task + 1) * kFramesPerTask, rows); ++row) {
      add(params, thread, static_cast<int32_t>(row / frames), static_cast<int32_t>(row % frames));
    }
  });
}

}  // namespace torchext::graph
