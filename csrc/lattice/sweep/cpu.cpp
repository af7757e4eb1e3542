// A thread takes a whole sweep, and its nodes in order.
#include "lattice/sweep/sweep.h"
#include "parallel/threads.h"

namespace torchext::lattice {
namespace {

template <class Semiring>
void run_sweep(const SweepParams& p, const Sweep sweep) {
  if (sweep.nodes.size() == 0) return;
  const auto path = [&](int32_t index) {
    const Arc arc = p.arcs.arcs[index];
    return Semiring::extend(p.nodes[arc.node], p.arcs.weight(arc));
  };
  p.nodes.set(sweep.nodes.begin, {});
  Range arcs{0, sweep.arc_at(sweep.arc_ends[0])};
  for (int32_t node = sweep.nodes.begin + 1; node < sweep.nodes.end; ++node) {
    arcs = {arcs.end, sweep.arc_at(sweep.arc_ends[node - sweep.nodes.begin])};
    Weight weight = path(arcs.size() > 0 ? arcs.begin : -1);
    if (arcs.size() > 1) {
      for (int32_t arc = arcs.begin + 1; arc < arcs.end; ++arc) weight = Semiring::better(weight, path(arc));
      typename Semiring::Share sum{};
      for (int32_t arc = arcs.begin; arc < arcs.end; ++arc) sum = sum + Semiring::share(path(arc), weight);
      weight = Semiring::finish(weight, sum);
    }
    p.nodes.set(node, weight);
  }
}

}  // namespace

void sweep(const SweepParams& params, Queue /*queue*/) {
  dispatch_semiring(params.semiring, params.float64, [&]<class Semiring>(Semiring) {
    parallel_tasks(params.count(),
                   [&](int64_t task) { run_sweep<Semiring>(params, params[static_cast<int32_t>(task)]); });
  });
}

}  // namespace torchext::lattice
