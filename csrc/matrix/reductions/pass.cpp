// Operators on runs of columns, each stated once for a single group. for_each_group supplies a Group with
//
//   Value                 the accumulation type
//   index, leads()        its number; true in the one thread that should store its result
//   max(f), sum(f)        of f(a, b) over the elements of the operands, where f(0, 0) is 0; max skips NaN
//   agrees(c)             c, or false if it is false for a group that must take the same branch
//   write(f)              out = f(a, b) for each element, as the last call
#include "matrix/reductions/squares.h"
#include "matrix/strips.h"

#ifdef __CUDACC__
#include "matrix/reductions/groups.cuh"
#else
#include "matrix/reductions/groups_cpu.h"
#endif

namespace torchext::matrix {
namespace {

template <class Real>
TORCHEXT_DEVICE Real given_for(const Groups& groups, int64_t index) {
  const Cell cell = groups.cells[index];
  return static_cast<Real>(groups.given(cell.i, cell.j, cell.k));
}

enum class NormKind : int8_t { kOne, kTwo, kInfinite, kOther };

// The p-norm, or with kGradient its gradient. That measures the group again, which costs no memory traffic
// and is exact even where the norm was rounded to half precision.
template <bool kGradient>
struct GroupNorm : Groups {
  static constexpr int kOperands = 1;
  static constexpr bool kWrites = kGradient;
  NormKind kind = NormKind::kTwo;
  double p = 2;

  template <class Real>
  TORCHEXT_DEVICE static Real sign(Real x) {
    return x > 0 ? Real{1} : (x < 0 ? Real{-1} : x);
  }
  // For ratios in [0, 1], whose errors count only beside 1.
  template <class Real>
  TORCHEXT_DEVICE static Real power(Real ratio, Real exponent) {
    return std::exp2(exponent * std::log2(ratio));
  }

  template <class Group>
  TORCHEXT_DEVICE void operator()(Group& group) const {
    using Real = typename Group::Value;
    const Real grad = kGradient ? given_for<Real>(*this, group.index) : 0;
    const auto magnitude = [](Real x, Real) { return std::fabs(x); };
    const auto finish = [&]([[maybe_unused]] Real norm, [[maybe_unused]] const auto& derivative) {
      if constexpr (kGradient) {
        group.write([&](Real x, Real) { return grad * derivative(x); });
      } else if (group.leads()) {
        result.set(group.index, norm);
      }
    };
    if (kind == NormKind::kOne) {
      finish(kGradient ? 0 : group.sum(magnitude), [](Real x) { return sign(x); });
      return;
    }
    if (kind == NormKind::kTwo) {
      // In this range no square has overflowed, and those that have vanished do not count.
      constexpr Real kLeast = std::numeric_limits<Real>::min() * 0x1p64;
      const Real sum = group.sum([](Real x, Real) { return x * x; });
      if (group.agrees(sum >= kLeast && sum <= std::numeric_limits<Real>::max())) {
        const Real root = std::sqrt(sum);
        const Real inverse = 1 / root;
        finish(root, [&](Real x) { return x * inverse; });
        return;
      }
    }
    const Real peak = group.max(magnitude);
    if (kind == NormKind::kTwo) {
      // A power of two brings the peak near 1, so that no square overflows or vanishes.
      constexpr int kMostExponent = std::numeric_limits<Real>::max_exponent - 2;
      int exponent = 0;
      std::frexp(peak, &exponent);
      exponent = clamped(exponent, -kMostExponent, kMostExponent);
      const Real scale = std::ldexp(Real{1}, -exponent);
      const Real root = std::sqrt(group.sum([&](Real x, Real) { return (x * scale) * (x * scale); }));
      const Real inverse = root == 0 ? 0 : 1 / root;
      finish(std::ldexp(root, exponent), [&](Real x) { return (x * scale) * inverse; });
    } else if (kind == NormKind::kInfinite) {
      const auto tied = [&](Real x, Real) {
        return std::isnan(x) ? x : Real(x != 0 && std::fabs(x) == peak);
      };
      const Real ties = group.sum(tied);
      const Real share = ties == 0 ? 0 : 1 / ties;
      finish(std::isnan(ties) ? ties : peak, [&](Real x) { return tied(x, x) * sign(x) * share; });
    } else {
      const Real unit = peak > 0 && std::isfinite(peak) ? peak : 1;
      const auto order = static_cast<Real>(p);
      const auto lower = static_cast<Real>(p - 1);
      const Real sum = group.sum([&](Real x, Real) { return power(std::fabs(x) / unit, order); });
      const Real root = power(sum, 1 / order);
      const Real factor = sum == 0 ? 0 : root / sum;
      finish(unit * root, [&](Real x) { return sign(x) * power(std::fabs(x) / unit, lower) * factor; });
    }
  }
};

// result = the sum of a * b. With kScales also out = a * given: together, both gradients of scale_groups.
template <bool kScales>
struct GroupDot : Groups {
  static constexpr int kOperands = 2;
  static constexpr bool kWrites = kScales;

  template <class Group>
  TORCHEXT_DEVICE void operator()(Group& group) const {
    using Real = typename Group::Value;
    const Real scale = kScales ? given_for<Real>(*this, group.index) : 0;
    const Real sum = group.sum([](Real x, Real y) { return x * y; });
    if (group.leads()) result.set(group.index, sum);
    if constexpr (kScales) group.write([&](Real x, Real) { return x * scale; });
  }
};

}  // namespace

void group_norms(const Groups& groups, double p, Queue queue) {
  constexpr double kAsGoodAsInfinite = 1e30;
  NormKind kind = p > kAsGoodAsInfinite ? NormKind::kInfinite : NormKind::kOther;
  if (p == 1) kind = NormKind::kOne;
  if (p == 2) kind = NormKind::kTwo;
  if (groups.out.given) return for_each_group(GroupNorm<true>{groups, kind, p}, queue);
  for_each_group(GroupNorm<false>{groups, kind, p}, queue);
}

void group_dots(const Groups& groups, Queue queue) {
  if (groups.out.given) return for_each_group(GroupDot<true>{groups}, queue);
  for_each_group(GroupDot<false>{groups}, queue);
}

void scale_groups(const Reals& in, const Reals& scales, const Reals& out, int64_t group_size, Queue queue) {
  const Divisor size(group_size);
  const auto scale = TORCHEXT_LAMBDA<class T, bool kWhole>(Cell cell) {
    const Strip<T, kWhole> strip(cell.k, out.sizes[2]);
    const auto values = strip.load(in, cell.i, cell.j);
    Wide<T> factors[kStrip];
    TORCHEXT_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t group = size.quotient(strip.starts[half]);
      const T* at = scales.at<T>(cell.i, cell.j, group);
      // How far the run is from its group's end, and from the row's. More than a run makes no difference.
      const auto near = [](int64_t distance) {
        return static_cast<int>(clamped<int64_t>(distance, 0, kRun));
      };
      int next = near(((group + 1) * size.value()) - strip.starts[half]);
      const int left = near(strip.width - strip.starts[half]);
      TORCHEXT_UNROLL
      for (int e = 0; e < kRun; ++e) {
        if (e == next) {
          at += scales.strides[2];
          next += near(size.value());
        }
        factors[(half * kRun) + e] = e < left ? Wide<T>(*at) : 0;
      }
    }
    strip.store(out, cell.i, cell.j, 0, [&](int e) { return values[e] * factors[e]; });
  };
  for_each_cell(scale, strips_of(out), {in, out}, queue);
}

void diag_matmul_by_squares(const Reals& a, const Reals& b, const Reals& out, Workspace& work) {
  sum_squares({a, b, out}, work);
}

// Each run of 64 steps covers a tile of 32 by 32.
void scale_squares(const Reals& in, const Reals& factors, const Reals& out, bool by_row, Queue queue) {
  static constexpr int64_t kSide = 8;
  const auto scale = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const int64_t row = ((cell.j * kSide) + (cell.k / kSide % kSide)) * kRun;
    const int64_t column = ((cell.k / (kSide * kSide) * kSide) + (cell.k % kSide)) * kRun;
    if (row >= out.sizes[1] || column >= out.sizes[2]) return;
    const Square<T> square(in, cell.i, row, column);
    const int64_t first = by_row ? row : column;
    Run<T> scales;
    scales.load(factors.at<T>(cell.i, first), factors.strides[1], factors.sizes[1] - first);
    TORCHEXT_UNROLL
    for (int r = 0; r < kRun; ++r) {
      if (row + r >= out.sizes[1]) continue;
      Wide<T> values[kRun];
      TORCHEXT_UNROLL
      for (int c = 0; c < kRun; ++c) values[c] = square(r, c) * (by_row ? scales[r] : scales[c]);
      Run<T>::store(out.at<T>(cell.i, row + r, column), 1, out.sizes[2] - column, values);
    }
  };
  const Cells cells(out.sizes[0], divide_up(out.sizes[1], kSide * kRun),
                    divide_up(out.sizes[2], kSide * kRun) * kSide * kSide);
  for_each_cell(scale, cells, out.dtype, queue);
}

}  // namespace torchext::matrix
