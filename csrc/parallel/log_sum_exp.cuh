// The GPU schedule of log_sum_exp.h, and its pieces for kernels that hold a row in their registers.
#pragma once

#include "math/exponentials.h"
#include "math/online_softmax.h"
#include "parallel/run.h"

namespace torchext {

// The largest value that is not NaN, or -inf.
template <class Real, int kCount>
TORCHEXT_DEVICE Real peak_of(const Real (&values)[kCount]) {
  auto peak = -static_cast<Real>(kInfinity);
#pragma unroll
  for (const Real value : values) peak = fmax(peak, value);
  return peak;
}

// The values' part of the sum of an OnlineSoftmax with this peak.
template <class Real, int kCount>
TORCHEXT_DEVICE Real sum_under(Real peak, const Real (&values)[kCount]) {
  const Real shift = shift_for(peak);
  Real sum = 0;
#pragma unroll
  for (const Real value : values) sum += exponential(value - shift);
  return sum;
}

// Of the values that a warp's lanes hold.
template <class Real, int kCount>
TORCHEXT_DEVICE OnlineSoftmax<Real> warp_softmax(const Real (&values)[kCount]) {
  const Real peak = across_lanes(peak_of(values), Largest{});
  return {peak, across_lanes(sum_under(peak, values), Add{})};
}

// As in torch.argmax, a NaN beats every number, and the first of equals wins.
template <class Real>
struct BestColumn {
  Real value = -static_cast<Real>(kInfinity);
  int32_t column = 0;

  TORCHEXT_HD friend BestColumn operator+(BestColumn a, BestColumn b) {
    const bool same = a.value == b.value || (std::isnan(a.value) && std::isnan(b.value));
    return (same ? a.column < b.column : a.value > b.value || std::isnan(a.value)) ? a : b;
  }
};

// A team reads a row, and each member keeps a running softmax of its own share.
template <class T, bool kArgmax, class Offset, class Finish>
__global__ void __launch_bounds__(kRunTeamsBlock)
    read_rows_kernel(const __grid_constant__ Reals scores, const __grid_constant__ Offset offset,
                     const __grid_constant__ Finish finish, int64_t count) {
  using Real = Wide<T>;
  constexpr int kLoads = 4;
  __shared__ Team::Storage storage;
  Team team(storage);
  const int64_t start = Team::index() < count ? offset(Team::index()) : -1;
  const int width = start < 0 ? 0 : static_cast<int>(scores.sizes[2]);
  const T* row = static_cast<const T*>(scores.data) + start;
  const int64_t stride = scores.strides[2];
  const int step = Team::threads() * kRun;

  OnlineSoftmax<Real> softmax;
  BestColumn<Real> best;
  for (int first = Team::member() * kRun; first < width; first += kLoads * step) {
    Run<T> runs[kLoads];
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      runs[n].load(row + ((first + (n * step)) * stride), stride, width - first - (n * step));
    }
    Real values[kLoads * kRun];
#pragma unroll
    for (int e = 0; e < kLoads * kRun; ++e) {
      const bool inside = e % kRun < width - first - (e / kRun * step);
      values[e] = inside ? runs[e / kRun][e % kRun] : -static_cast<Real>(kInfinity);
    }
    const Real top = peak_of(values);
    softmax.raise_peak(top);
    const Real part = sum_under(softmax.peak, values);
    softmax.sum += part;
    if constexpr (kArgmax) {
      const auto column = [&](int e) { return first + (e / kRun * step) + (e % kRun); };
      if (isnan(part) && !isnan(best.value)) {
#pragma unroll
        for (int e = (kLoads * kRun) - 1; e >= 0; --e) {
          if (isnan(values[e])) best = {values[e], column(e)};
        }
      } else if (top > best.value) {
        int found = 0;
#pragma unroll
        for (int e = (kLoads * kRun) - 1; e >= 0; --e) found = values[e] == top ? e : found;
        best = {top, column(found)};
      }
    }
  }
  if constexpr (kArgmax) {
    best = team.reduce<Meeting::kNearestFirst>(best, {}, Add{});
  } else {
    best.value = team.reduce(softmax.peak, best.value, Largest{});
  }
  softmax.raise_peak(best.value);
  softmax.sum = team.reduce(softmax.sum, Real{0}, Add{});
  if (Team::index() >= count || Team::member() != 0) return;
  if constexpr (kArgmax) {
    finish(Team::index(), softmax, int64_t{best.column});
  } else {
    finish(Team::index(), softmax);
  }
}

template <bool kArgmax, class Offset, class Finish>
void read_rows(const Reals& scores, const Offset& offset, const Finish& finish, int64_t count, Queue queue) {
  const Grid grid = teams_for_runs(count, scores.sizes[2]);
  dispatch_floating(scores.dtype, [&]<class T>() {
    launch(read_rows_kernel<T, kArgmax, Offset, Finish>, grid, queue, scores, offset, finish, count);
  });
}

}  // namespace torchext
