#include "attention/shared_states_cpu.h"
#include "attention/weighted_sum/weighted_sum.h"

namespace torchext::attention {

void weighted_sum(const WeightedSum& op, Workspace& /*work*/) {
  constexpr int64_t kRun = 256;  // positions summed in Real before the sum moves to float64
  dispatch_wide(op.states.dtype, [&]<class Real>() {
    for_each_cpu_task(op, kCpuMembers, op.depth(), kCpuColumns, [&](const CpuTask& task) {
      const Extent extent = op.extent(task.group);
      const int64_t size = task.size;
      Line<Real> line;
      std::vector<double> totals(task.members * size);
      for (int64_t first = 0; first < extent.length && task.members > 0; first += kRun) {
        const int64_t count = smaller(kRun, extent.length - first);
        const std::vector<Real> weights = member_rows<Real>(op.groups, task, op.weights, first, count);
        std::vector<Real> sums(totals.size());
        for (int64_t s = 0; s < count; ++s) {
          if (!extent.holds(first + s)) continue;
          const Real* value = line.read(op.states, op.states.offset(task.group, first + s, task.begin),
                                        op.states.strides[2], size);
          for (int64_t h = 0; h < task.members; ++h) {
            const Real weight = weights[(h * count) + s];
            for (int64_t d = 0; d < size; ++d) sums[(h * size) + d] += weight * value[d];
          }
        }
        std::ranges::transform(totals, sums, totals.begin(), std::plus<>{});
      }
      for (int64_t h = 0; h < task.members; ++h) {
        narrow(&totals[h * size], size, op.out,
               op.out.offset(op.groups.member(task.first_rank + h), task.begin));
      }
    });
  });
}

namespace {

void value_gradient(const ValueGradient& op) {
  dispatch_wide(op.states.dtype, [&]<class Real>() {
    for_each_cpu_task(op, op.groups.hypotheses, op.depth(), kCpuColumns, [&](const CpuTask& task) {
      if (task.group == op.states.sizes[0]) return;
      const Extent extent = op.extent(task.group);
      const int64_t size = task.size;
      const std::vector<Real> grads = member_rows<Real>(op.groups, task, op.grad, task.begin, size);
      Real sums[kCpuColumns];
      for (int64_t s = 0; s < op.length(); ++s) {
        std::fill_n(sums, size, Real{0});
        const int64_t members = extent.holds(s) ? task.members : 0;
        for (int64_t h = 0; h < members; ++h) {
          const auto weight = static_cast<Real>(op.weights(op.groups.member(task.first_rank + h), s));
          for (int64_t d = 0; d < size; ++d) sums[d] += weight * grads[(h * size) + d];
        }
        narrow(sums, size, op.out, op.out.offset(task.group, s, task.begin));
      }
    });
  });
}

}  // namespace

void weighted_sum_gradients(const PairSums<Product>& weights, const ValueGradient& values, Workspace& work) {
  if (weights.out.elements() > 0) pair_sums(weights, work.queue());
  if (values.out.elements() > 0) value_gradient(values);
}

}  // namespace torchext::attention
