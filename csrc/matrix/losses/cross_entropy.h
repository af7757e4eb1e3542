// loss[row] = log(sum of exp(logits[row])) - logits[row, target[row]], and the row's argmax.
#pragma once

#include "math/exponentials.h"
#include "math/online_softmax.h"
#include "math/semiring.h"
#include "matrix/cells.h"

namespace torchext::matrix {

// A row's softmax is exp((x - shift) - log_sum). Their sum would lose the small one where logits are large.
template <class Real>
struct alignas(2 * sizeof(Real)) Normaliser {
  Real shift;
  Real log_sum;
};

struct Frames {
  Reals logits;
  Indices targets;  // [.., .., 1]
  Cells rows;
  void* normalisers = nullptr;

  TORCHEXT_HD int64_t width() const { return logits.sizes[2]; }
};

struct CrossEntropy : Frames {
  Reals losses;  // flat
  int64_t* argmax = nullptr;
  FaultLog faults;

  // For a row whose target is padding or bad.
  template <class Real>
  TORCHEXT_STEP void skip(int64_t row, int64_t target) const {
    const bool bad = target != kPadding;
    if (bad) faults.report(1, row, 0, target);
    static_cast<Normaliser<Real>*>(normalisers)[row] = {nan_if<Real>(bad), 0};
    losses.set(row, nan_if<double>(bad));
    argmax[row] = bad ? std::numeric_limits<int64_t>::min() : kPadding;
  }

  template <class Real>
  TORCHEXT_STEP void finish(int64_t row, OnlineSoftmax<Real> softmax, int64_t best, Real chosen) const {
    const Normaliser<Real> normaliser{shift_for(softmax.peak), std::log(softmax.sum)};
    static_cast<Normaliser<Real>*>(normalisers)[row] = normaliser;
    losses.set(row, (normaliser.shift - chosen) + normaliser.log_sum);
    argmax[row] = best;
  }
};

void cross_entropy(const CrossEntropy& op, Queue queue);

// A row's loss, and 1 if it counts.
struct FrameTerms {
  Reals losses;
  Indices targets;
  Cells rows;

  TORCHEXT_HD Weight operator()(int64_t row) const {
    const Cell cell = rows[row];
    return {losses(row), targets(cell.i, cell.j) == kPadding ? 0.0 : 1.0};
  }
};

struct CrossEntropyGradient : Frames {
  Reals grad;     // [.., .., 1], in the accumulation type
  Reals divisor;  // a scalar of that type, given for a mean
  Reals out;

  Cells cells() const { return strips_of(out); }

  template <class T>
  TORCHEXT_STEP void operator()(Cell cell) const {
    using Real = Wide<T>;
    const Strip<T> strip(cell.k, width());
    const auto values = strip.load(logits, cell.i, cell.j);
    const auto normaliser =
        static_cast<const Normaliser<Real>*>(normalisers)[(cell.i * out.sizes[1]) + cell.j];
    const Real incoming = *grad.at<Real>(cell.i, cell.j);
    const Real frames = divisor.given ? *divisor.at<Real>(0) : 1;
    const int64_t target = targets(cell.i, cell.j);
    const Real factor = incoming / frames;
    const bool padding = target == kPadding;
    // Where the target is in each run, if it is.
    const auto place = [&](int half) {
      return static_cast<int>(smaller<uint64_t>(static_cast<uint64_t>(target) - strip.starts[half], kRun));
    };
    const int places[2] = {place(0), place(1)};
    strip.store(out, cell.i, cell.j, 0, [&](int e) {
      const Real probability = exponential((values[e] - normaliser.shift) - normaliser.log_sum);
      const Real chosen = choose(places[e / kRun] == e % kRun, Real{1}, Real{0});
      return choose(padding, Real{0}, factor * (probability - chosen));
    });
  }
};

}  // namespace torchext::matrix
