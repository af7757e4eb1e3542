// The semirings of sums over paths.
//
// A sum of alternatives takes two passes, each of which may be split among threads in any way:
//   peak  = better(a, b) over the alternatives
//   total = finish(peak, sum of share(alternative, peak))
// Scores and costs are float64, because they grow with the length of a path. exp and log only see
// differences from the peak, so they can run in Real.
#pragma once

#include "math/online_softmax.h"

namespace torchext {

struct alignas(16) Weight {
  double score = 0;
  double cost = 0;

  TORCHEXT_HD friend Weight operator+(const Weight& a, const Weight& b) {
    return {a.score + b.score, a.cost + b.cost};
  }
};

// The log of the summed probabilities. Costs are ignored.
template <class Real>
struct LogSemiring {
  using Share = double;  // a float32 sum of thousands would lose the small ones

  TORCHEXT_HD static Weight extend(const Weight& path, const Weight& arc) { return {path.score + arc.score}; }
  // A NaN may be lost here, but not in share().
  TORCHEXT_HD static Weight better(const Weight& a, const Weight& b) { return {larger(a.score, b.score)}; }
  TORCHEXT_HD static Share share(const Weight& path, const Weight& peak) {
    return std::exp(static_cast<Real>(path.score - shift_for(peak.score)));
  }
  TORCHEXT_HD static Share rescaled(Share sum, double by) { return sum * std::exp(static_cast<Real>(by)); }
  TORCHEXT_HD static Weight finish(const Weight& peak, Share sum) {
    return {shift_for(peak.score) + std::log(static_cast<Real>(sum))};
  }
};

// The same score, and as the cost the paths' mean cost, weighted by probability.
template <class Real>
struct ExpectationSemiring {
  using Log = LogSemiring<Real>;
  using Share = Weight;  // a probability, and that times the cost

  TORCHEXT_HD static Weight extend(const Weight& path, const Weight& arc) { return path + arc; }
  TORCHEXT_HD static Weight better(const Weight& a, const Weight& b) { return Log::better(a, b); }
  TORCHEXT_HD static Share share(const Weight& path, const Weight& peak) {
    const double probability = Log::share(path, peak);
    return {probability, probability * path.cost};
  }
  TORCHEXT_HD static Share rescaled(const Share& sum, double by) {
    const double factor = Log::rescaled(1, by);
    return {sum.score * factor, sum.cost * factor};
  }
  TORCHEXT_HD static Weight finish(const Weight& peak, const Share& sum) {
    // The sum is 0 or at least 1. One Newton step makes a float32 reciprocal as good as a float64 division.
    const auto mass = static_cast<Real>(sum.score);
    const double guess = Real{1} / larger(mass, Real{1});
    return {Log::finish(peak, sum.score).score, sum.cost * guess * (2 - (sum.score * guess))};
  }
};

// The best score, and as the cost that of the path's last arc, which names it. The lower cost wins a tie,
// and NaN beats everything.
struct TropicalSemiring {
  using Share = int32_t;  // unused

  TORCHEXT_HD static Weight extend(const Weight& path, const Weight& arc) {
    return {path.score + arc.score, arc.cost};
  }
  TORCHEXT_HD static Weight better(const Weight& a, const Weight& b) {
    const bool first = std::isnan(a.score) || a.score > b.score || (a.score == b.score && a.cost < b.cost);
    return first ? a : b;
  }
  TORCHEXT_HD static Share share(const Weight& /*path*/, const Weight& /*peak*/) { return 0; }
  TORCHEXT_HD static Share rescaled(Share sum, double /*by*/) { return sum; }
  TORCHEXT_HD static Weight finish(const Weight& peak, Share /*sum*/) { return peak; }
};

enum class SemiringKind : int8_t { kLog, kExpectation, kTropical };

// Calls body with the semiring. `float64` is the precision of exp and log.
template <class Body>
void dispatch_semiring(SemiringKind kind, bool float64, const Body& body) {
  if (kind == SemiringKind::kTropical) {
    body(TropicalSemiring{});
  } else if (kind == SemiringKind::kLog) {
    float64 ? body(LogSemiring<double>{}) : body(LogSemiring<float>{});
  } else {
    float64 ? body(ExpectationSemiring<double>{}) : body(ExpectationSemiring<float>{});
  }
}

// A sum in one pass, for alternatives that are costly to compute twice.
template <class Semiring>
struct RunningSum {
  Weight peak{-kInfinity};
  typename Semiring::Share sum{};

  template <int kCount>
  TORCHEXT_HD void add(const Weight (&paths)[kCount]) {
    Weight top = peak;
    for (int i = 0; i < kCount; ++i) top = Semiring::better(top, paths[i]);
    raise_peak(top);
    for (int i = 0; i < kCount; ++i) sum = sum + Semiring::share(paths[i], peak);
  }

  TORCHEXT_HD friend RunningSum operator+(RunningSum a, RunningSum b) {
    const Weight top = Semiring::better(a.peak, b.peak);
    a.raise_peak(top);
    b.raise_peak(top);
    return {top, a.sum + b.sum};
  }

  TORCHEXT_HD Weight result() const { return Semiring::finish(peak, sum); }

 private:
  TORCHEXT_HD void raise_peak(const Weight& top) {
    if (top.score > peak.score && peak.score > -kInfinity)
      sum = Semiring::rescaled(sum, peak.score - top.score);
    peak = top;
  }
};

// a + b, except that what is impossible stays so, even beside NaN.
TORCHEXT_HD double extended(double a, double b) {
  return a == -kInfinity || b == -kInfinity ? -kInfinity : a + b;
}

// scale * score, except that an impossible score stays impossible at scale 0.
TORCHEXT_HD double scaled(double scale, double score) { return score == -kInfinity ? score : scale * score; }

// Beyond this size, as when every path crosses a mask of -1e20, float64 no longer tells a total's paths
// apart.
constexpr double kLargestTotal = 0x1p35;

// A total that is too low means no path, and one that is too high counts as NaN.
TORCHEXT_HD double resolved(double total) {
  if (total < -kLargestTotal) return -kInfinity;
  return total <= kLargestTotal ? total : kNaN;
}

}  // namespace torchext
