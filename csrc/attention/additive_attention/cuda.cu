#include "attention/additive_attention/additive_attention.h"
#include "attention/pair_sums.cuh"

namespace torchext::attention {

template void pair_sums(const PairSums<Energy>&, Queue);

namespace {

constexpr int kThreads = 128;
constexpr int kRun = 16;  // positions that a thread holds at a time

template <class Real>
struct GradientPlan {
  unsigned tiles;
  unsigned spans;
  int span;
  Real* grad_queries;  // [spans, N, A]
  Real* grad_v;        // [groups, spans, A]
};

// One thread's column of the queries of up to 8 hypotheses, and its sums for their gradients.
template <class Real>
struct QueryColumn {
  Real queries[kMembers];
  Real sums[kMembers];
  Real gap;  // keeps neighbouring threads in different banks

  TORCHEXT_DEVICE void fetch(const Reals& query, const Members& members, int64_t column, bool factored) {
    with_elements<Real>(query, [&](const auto* data) {
      const auto* at = data + query.offset(0, column);
#pragma unroll
      for (int h = 0; h < kMembers; ++h) {
        const int64_t n = members[h];
        queries[h] = h < members.count() ? static_cast<Real>(at[n * query.strides[0]]) : 0;
        sums[h] = 0;
      }
    });
#pragma unroll 1
    for (int h = 0; h < members.count() && factored; ++h) queries[h] = Energy::factor(queries[h]);
  }

  // Adds the gradients of a run of positions. `grads` is [members, kRun].
  template <class Tanh>
  TORCHEXT_DEVICE void add(const Members& members, const Real* grads, const Real (&keys)[kRun],
                           Real (&of_keys)[kRun], Real& of_v, const Tanh& tanh_of) {
#pragma unroll 1
    for (int h = 0; h < members.count(); ++h) {
      const Real query = queries[h];
      Real of_query = 0;
#pragma unroll
      for (int r = 0; r < kRun; ++r) {
        Energy::add_gradients(grads[(h * kRun) + r], tanh_of(query, keys[r]), of_query, of_keys[r], of_v);
      }
      sums[h] += of_query;
    }
  }

  // Only this thread adds to these cells, so the order is fixed; an atomic just spares it the wait.
  TORCHEXT_DEVICE void flush(Real* cells, int64_t depth, const Members& members, Real v) const {
#pragma unroll 1
    for (int h = 0; h < members.count(); ++h) {
      const int64_t n = members[h];
      if (cells != nullptr) atomicAdd(cells + (n * depth), v * sums[h]);
    }
  }
};

// A thread owns one column of one span of a sentence, so both the sum over hypotheses and the sum over
// positions are its own, and no warp waits for another. tanh is the cost here, not memory.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 8)
    energy_gradients_kernel(const __grid_constant__ EnergyGradients op,
                            const __grid_constant__ GradientPlan<Wide<T>> plan) {
  using Real = Wide<T>;
  constexpr uint32_t kWholeRun = (1U << kRun) - 1;
  __shared__ QueryColumn<Real> query_columns[kThreads];
  __shared__ __align__(16) Real warp_grads[kThreads / kWarpSize][kMembers * kRun];
  QueryColumn<Real>& own = query_columns[threadIdx.x];
  Real* grads = warp_grads[threadIdx.x / kWarpSize];
  const auto lane = lane_index();
  BlockPlace place;
  const int64_t wanted_column = (place.next(plan.tiles) * kThreads) + threadIdx.x;
  const int64_t span = place.next(plan.spans);
  const int64_t group = place.last();
  if (wanted_column - lane >= op.depth()) return;
  // Lanes past the last column repeat it and store nothing: their warp needs them to fetch gradients.
  const bool exists = wanted_column < op.depth();
  const int64_t column = smaller(wanted_column, op.depth() - 1);
  const int64_t first_rank = op.groups.start(group);
  const auto count = static_cast<int>(op.groups.start(group + 1) - first_rank);
  const Extent extent = op.extent(group);
  const auto v = static_cast<Real>(op.v(column));
  Real* grad_queries =
      exists ? plan.grad_queries + (span * op.groups.hypotheses * op.depth()) + column : nullptr;
  bool forbidden = false;
  bool warranted = false;
  with_elements<Real>(op.query, [&](const auto* queries) {
#pragma unroll 1
    for (int h = 0; h < count; ++h) {
      const int64_t n = op.groups.member(first_rank + h);
      const auto query = static_cast<float>(queries[op.query.offset(n, column)]);
      forbidden |= Energy::forbids_factors(query);
      warranted |= Energy::warrants_factors(query);
      if (exists) grad_queries[n * op.depth()] = extent.filler<Real>();
    }
  });
  const bool factored = std::is_same_v<Real, float> && __any_sync(kAllLanes, forbidden ? 1 : 0) == 0 &&
                        __any_sync(kAllLanes, warranted ? 1 : 0) != 0;

  Real grad_v = 0;
  Members members(op.groups, first_rank, first_rank);
  int64_t position = span * plan.span;
  int left =
      group < op.states.sizes[0] ? static_cast<int>(smaller<int64_t>(plan.span, op.length() - position)) : 0;
#pragma unroll 1
  for (; left > 0; left -= kRun, position += kRun) {
    const uint32_t valid = valid_bits(extent, position, kRun);
    Real of_keys[kRun] = {};
    if (valid != 0 && count > 0) {
      Real keys[kRun];
      const T* key = op.states.at<T>(group, position, column);
      if (valid == kWholeRun) {
#pragma unroll
        for (int r = 0; r < kRun; ++r, key += op.states.strides[1]) keys[r] = static_cast<Real>(*key);
      } else {
        Lanes<T, kRun> some;
        some.gather(key, op.states.strides[1], valid);
#pragma unroll
        for (int r = 0; r < kRun; ++r) keys[r] = some[r];
      }
      if (kRun + (lane % kRun) < left)
        prefetch(op.states.at<T>(group, position + kRun + (lane % kRun), column));
      if (factored) {
#pragma unroll
        for (Real& value : keys) value = Energy::factor(value);
      }
      Real of_v = 0;
#pragma unroll 1
      for (int done = 0; done < count; done += kMembers) {
        if (count > kMembers || members.count() == 0) {
          own.flush(grad_queries, op.depth(), members, v);
          members = Members(op.groups, first_rank + done, first_rank + count);
          own.fetch(op.query, members, column, factored);
        }
        __syncwarp();
        const Real* grad = static_cast<const Real*>(op.grad.data) + position + (lane % kRun);
#pragma unroll
        for (int i = 0; i < kMembers * kRun; i += kWarpSize) {
          const int h = (i + lane) / kRun;
          const int64_t n = members[h];
          grads[i + lane] =
              h < members.count() && has_bit(valid, lane % kRun) ? __ldg(grad + (n * op.length())) : 0;
        }
        __syncwarp();
        if (factored) {
          own.add(members, grads, keys, of_keys, of_v,
                  [](Real q, Real k) -> Real { return Energy::tanh_of_factors(q, k); });
        } else {
          own.add(members, grads, keys, of_keys, of_v,
                  [](Real q, Real k) { return hyperbolic_tangent(q + k); });
        }
      }
      grad_v += of_v;
    }
    if (!exists) continue;
    T* out = op.grad_keys.at<T>(group, position, column);
    if (valid == kWholeRun) {
#pragma unroll
      for (int r = 0; r < kRun; ++r, out += op.depth()) *out = static_cast<T>(v * of_keys[r]);
    } else {
#pragma unroll
      for (int r = 0; r < kRun; ++r, out += op.depth()) {
        if (r >= left) break;
        *out = static_cast<T>(has_bit(valid, r) ? v * of_keys[r] : extent.filler<Real>());
      }
    }
  }
  own.flush(grad_queries, op.depth(), members, v);
  if (exists) plan.grad_v[(((group * plan.spans) + span) * op.depth()) + column] = grad_v;
}

// Spans are as long as they can be while they still fill the GPU, because each costs an [N, A] partial sum.
int span_for(const EnergyGradients& op) {
  constexpr int64_t kShortest = 32;
  constexpr int64_t kLongest = 1024;       // keeps each float32 sum short
  constexpr int64_t kWantedThreads = 768;  // on each multiprocessor
  const int64_t threads = larger<int64_t>(op.states.sizes[0] * op.depth(), 1);
  const int64_t spans = divide_up(current_device().multiprocessors * kWantedThreads, threads);
  return static_cast<int>(clamped(divide_up(op.length(), spans * kRun) * kRun, kShortest, kLongest));
}

}  // namespace

void energy_gradients(const EnergyGradients& op, Workspace& work) {
  const int span = span_for(op);
  const int64_t tiles = divide_up(op.depth(), kThreads);
  const int64_t spans = larger<int64_t>(divide_up(op.length(), span), 1);
  const int64_t parts = op.groups.count() * spans;
  const int64_t query_count = op.groups.hypotheses * op.depth();
  const Grid grid{all_blocks(parts * tiles), kThreads};
  dispatch_floating(op.states.dtype, [&]<class T>() {
    using Real = Wide<T>;
    const bool direct = spans == 1 && op.grad_query.dtype == dtype_of<Real>();
    const GradientPlan<Real> plan{
        static_cast<unsigned>(tiles), static_cast<unsigned>(spans), span,
        direct ? op.grad_query.at<Real>(0) : work.allocate<Real>(spans * query_count),
        work.allocate<Real>(parts * op.depth())};
    launch(energy_gradients_kernel<T>, grid, work.queue(), op, plan);
    if (!direct) add_partial_sums(plan.grad_queries, spans, query_count, op.grad_query, work.queue());
    add_partial_sums(plan.grad_v, parts, op.depth(), op.grad_v, work.queue());
  });
}

}  // namespace torchext::attention
