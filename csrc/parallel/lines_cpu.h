// Vector loops for the CPU. They run on dense lines of float or double; other dtypes and strides are
// converted on the way in and out, so that no loop is compiled for each dtype.
#pragma once

#include <vector>

#include "core/views.h"
#include "math/exponentials.h"
#include "parallel/threads.h"

namespace torchext {

// The `count` elements of a view that start at `offset` and lie `stride` apart.
template <class Real>
void widen(const Strided& view, int64_t offset, int64_t stride, int64_t count, Real* to);
// The `count` neighbouring elements of a view that start at `offset`.
template <class Real>
void narrow(const Real* from, int64_t count, const Strided& view, int64_t offset);

template <class Real>
class Line {
 public:
  Real* room(int64_t count) {
    if (static_cast<int64_t>(buffer_.size()) < count) buffer_.resize(count);
    return buffer_.data();
  }
  // The tensor's own memory where that will do, and otherwise a copy that lasts until the next call.
  const Real* read(const Strided& view, int64_t offset, int64_t stride, int64_t count) {
    if (view.dtype == dtype_of<Real>() && stride == 1) return static_cast<const Real*>(view.data) + offset;
    widen(view, offset, stride, count, room(count));
    return buffer_.data();
  }

 private:
  std::vector<Real> buffer_;
};

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2,fma"), flatten)) void run_with_avx2(const Body& body) {
  body();
}
#endif

// Runs body(), compiled for AVX2 where the processor has it.
template <class Body>
void vectorised(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    run_with_avx2(body);
    return;
  }
#endif
  body();
}

// Calls body(begin, end), vectorised, on pieces of `count` tasks that touch `cost` elements each.
template <class Body>
void parallel_lines(int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kGrain = 16384;  // fewer elements take less time than waking a thread
  parallel_for(count, divide_up(kGrain, larger<int64_t>(cost, 1)),
               [&](int64_t begin, int64_t end) { vectorised([&] { body(begin, end); }); });
}

// Calls body.operator()<Real>() with the accumulation type of a floating dtype.
template <class Body>
void dispatch_wide(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) {
    body.template operator()<double>();
  } else {
    body.template operator()<float>();
  }
}

// Combines term(i) over [begin, end) in several lanes, which the compiler may not do by itself.
template <class Real, class Combine, class Term>
Real reduce_line(int64_t begin, int64_t end, Real identity, const Combine& combine, const Term& term) {
  constexpr int kLanes = 16;
  Real lanes[kLanes];
  for (Real& lane : lanes) lane = identity;
  for (; begin + kLanes <= end; begin += kLanes) {
#pragma GCC unroll 2
    for (int k = 0; k < kLanes; ++k) lanes[k] = combine(lanes[k], term(begin + k));
  }
  for (int k = 0; k < end - begin; ++k) lanes[k] = combine(lanes[k], term(begin + k));
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int k = 0; k < half; ++k) lanes[k] = combine(lanes[k], lanes[k + half]);
  }
  return lanes[0];
}

// The sum of term(i) over i < count. Its error does not grow with the count.
template <class Real, class Term>
Real sum_line(int64_t count, const Term& term) {
  constexpr int64_t kRun = 1024;
  double sum = 0;
  for (int64_t begin = 0; begin < count; begin += kRun) {
    sum += reduce_line(begin, smaller(begin + kRun, count), Real{0}, std::plus<>{}, term);
  }
  return static_cast<Real>(sum);
}

// The largest term(i) that is not NaN, or -inf.
template <class Real, class Term>
Real max_line(int64_t count, const Term& term) {
  const auto keep_larger = [](Real a, Real b) { return choose(a < b, b, a); };
  return reduce_line(0, count, -static_cast<Real>(kInfinity), keep_larger, term);
}

}  // namespace torchext
