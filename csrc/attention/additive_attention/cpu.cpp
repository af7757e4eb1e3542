#include "attention/additive_attention/additive_attention.h"
#include "attention/shared_states_cpu.h"

namespace torchext::attention {

template void pair_sums(const PairSums<Energy>&, Queue);

namespace {

// One sentence's gradients in a range of columns. `grad_v` takes the sentence's share of v's.
template <class Real>
void sentence_gradients(const EnergyGradients& op, const CpuTask& task, double* grad_v) {
  const Extent extent = op.extent(task.group);
  const int64_t size = task.size;
  const std::vector<Real> queries = member_rows<Real>(op.groups, task, op.query, task.begin, size);
  std::vector<double> grad_queries(queries.size());
  Real v[kCpuColumns];
  Real key[kCpuColumns];
  widen(op.v, op.v.offset(task.begin), op.v.strides[0], size, v);
  std::fill_n(grad_v, size, 0.0);

  for (int64_t s = 0; s < op.length(); ++s) {
    Real of_key[kCpuColumns] = {};
    if (task.members > 0 && extent.holds(s)) {
      Real of_v[kCpuColumns] = {};
      widen(op.states, op.states.offset(task.group, s, task.begin), op.states.strides[2], size, key);
      for (int64_t h = 0; h < task.members; ++h) {
        const Real grad = *op.grad.at<Real>(op.groups.member(task.first_rank + h), s);
        for (int64_t a = 0; a < size; ++a) {
          Real of_query = 0;
          const Real activation = hyperbolic_tangent(queries[(h * size) + a] + key[a]);
          Energy::add_gradients(grad, activation, of_query, of_key[a], of_v[a]);
          grad_queries[(h * size) + a] += of_query * v[a];
        }
      }
      for (int64_t a = 0; a < size; ++a) {
        of_key[a] *= v[a];
        grad_v[a] += of_v[a];
      }
    }
    narrow(of_key, size, op.grad_keys, op.grad_keys.offset(task.group, s, task.begin));
  }
  for (int64_t h = 0; h < task.members; ++h) {
    narrow(&grad_queries[h * size], size, op.grad_query,
           op.grad_query.offset(op.groups.member(task.first_rank + h), task.begin));
  }
}

}  // namespace

void energy_gradients(const EnergyGradients& op, Workspace& work) {
  const int64_t sentences = op.states.sizes[0];
  auto* partials = work.allocate<double>(sentences * op.depth());
  dispatch_wide(op.states.dtype, [&]<class Real>() {
    for_each_cpu_task(op, op.groups.hypotheses, op.depth(), kCpuColumns, [&](const CpuTask& task) {
      if (task.group == sentences) return;
      sentence_gradients<Real>(op, task, partials + (task.group * op.depth()) + task.begin);
    });
  });
  add_partial_sums(partials, sentences, op.depth(), op.grad_v, work.queue());
}

}  // namespace torchext::attention
