#include "math/semiring.h"
#include "matrix/losses/cell_table.h"
#include "matrix/strips.h"
#include "matrix/zeros.h"
#include "parallel/log_sum_exp.h"

namespace torchext::matrix {
namespace {

// A row's softmax is exp((x - shift) - log_sum). Their sum would lose the small one where logits are large.
template <class Real>
struct alignas(2 * sizeof(Real)) Normaliser {
  Real shift;
  Real log_sum;
};

// Sums the Weights term(n) for n < count, in two rounds.
template <class Term>
void sum_terms(const Term& term, int64_t count, const Totals& totals, Workspace& work) {
  static constexpr int64_t kChunk = 512;  // one term for each thread of a block
  const Array<Weight> sums = work.scratch<Weight>(divide_up(count, kChunk));
  sum_groups(
      TORCHEXT_LAMBDA(int32_t chunk) {
        return static_cast<int32_t>(smaller(count - (chunk * kChunk), int64_t{kChunk}));
      },
      TORCHEXT_LAMBDA(int32_t chunk, int32_t i) { return term((chunk * kChunk) + i); },
      TORCHEXT_LAMBDA(int32_t chunk, const Weight& sum) { sums.set(chunk, sum); }, sums.size, work.queue());
  sum_groups(
      TORCHEXT_LAMBDA(int32_t) { return sums.size; },
      TORCHEXT_LAMBDA(int32_t, int32_t chunk) { return sums[chunk]; },
      TORCHEXT_LAMBDA(int32_t, const Weight& sum) {
        totals.first.set(0, totals.mean && sum.cost != 0 ? sum.score / sum.cost : sum.score);
        totals.second.set(0, sum.cost);
      },
      1, work.queue());
}

TORCHEXT_DEVICE double incoming(const Reals& grad) { return grad.given ? grad(0) : 0; }

}  // namespace

void cross_entropy(const Frames& frames, const Reals& losses, int64_t* argmax, FaultLog faults, Queue queue) {
  const auto offset = TORCHEXT_LAMBDA(int64_t row) {
    const Cell cell = frames.rows[row];
    const bool counts = in_range(frames.targets(cell.i, cell.j), frames.logits.sizes[2]);
    return counts ? frames.logits.offset(cell.i, cell.j) : -1;
  };
  const auto finish = TORCHEXT_LAMBDA<class Real>(int64_t row, OnlineSoftmax<Real> softmax, int64_t best) {
    const Cell cell = frames.rows[row];
    const int64_t target = frames.targets(cell.i, cell.j);
    auto& normaliser = static_cast<Normaliser<Real>*>(frames.normalisers)[row];
    if (in_range(target, frames.logits.sizes[2])) {
      const auto chosen = static_cast<Real>(frames.logits(cell.i, cell.j, target));
      const Normaliser<Real> own{shift_for(softmax.peak), std::log(softmax.sum)};
      normaliser = own;
      losses.set(row, (own.shift - chosen) + own.log_sum);
      argmax[row] = best;
      return;
    }
    const bool bad = target != kPadding;
    if (bad) faults.report(1, row, 0, target);
    normaliser = {nan_if<Real>(bad), 0};
    losses.set(row, nan_if<double>(bad));
    argmax[row] = bad ? kInvalidInteger : kPadding;
  };
  log_sum_exp_rows<true>(frames.logits, offset, finish, frames.rows.count, queue);
}

void sum_frames(const Frames& frames, const Reals& losses, const Totals& totals, Workspace& work) {
  const auto term = TORCHEXT_LAMBDA(int64_t row) {
    const Cell cell = frames.rows[row];
    return Weight{losses(row), frames.targets(cell.i, cell.j) == kPadding ? 0.0 : 1.0};
  };
  sum_terms(term, frames.rows.count, totals, work);
}

void cross_entropy_gradient(const Frames& frames, const Reals& grad, const Reals& divisor, const Reals& out,
                            Queue queue) {
  const auto write = TORCHEXT_LAMBDA<class T>(Cell cell) {
    using Real = Wide<T>;
    const Strip<T> strip(cell.k, out.sizes[2]);
    const auto values = strip.load(frames.logits, cell.i, cell.j);
    const auto normaliser =
        static_cast<const Normaliser<Real>*>(frames.normalisers)[(cell.i * out.sizes[1]) + cell.j];
    const Real of_loss = *grad.at<Real>(cell.i, cell.j);
    const Real count = divisor.given ? *divisor.at<Real>(0) : 1;
    const int64_t target = frames.targets(cell.i, cell.j);
    const Real factor = of_loss / count;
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
  };
  for_each_strip(write, out, queue);
}

void sparse_likelihood(const Entries& entries, const Totals& totals, Workspace& work) {
  const auto term = TORCHEXT_LAMBDA(int64_t index) {
    const auto [cell, p, weight] = entries.read(index);
    return Weight{weight == 0 && p == 0 ? 0 : weight * std::log(p), weight};  // 0 * log 0 is 0
  };
  sum_terms(term, entries.rows.sizes[0], totals, work);
}

// Three passes over the entries, the first two of which hide behind the zeroing of the dense gradient.
void sparse_likelihood_gradients(const Entries& entries, const SparseGradients& grads, Workspace& work) {
  const int64_t count = entries.rows.sizes[0];
  const CellTable table = grads.probs.given ? CellTable::empty(work, count) : CellTable{};
  const auto [first_half, second_half] =
      Zeros{static_cast<char*>(grads.probs.data), grads.probs_bytes}.halves();

  const auto meet = TORCHEXT_LAMBDA(int64_t index) {
    const Entries::Entry entry = entries.read(index);
    if (table.slots != nullptr) {
      const int64_t leader = entry.cell < 0 ? -1 : table.leader(entries, index, entry.cell);
      table.records[index] = {entry, leader};
      if (leader >= 0 && leader != index) table.followers[leader].announce(entry.weight);
    }
    const double grad = incoming(grads.of_sum);
    const double own = grad == 0 && entry.cell >= 0 ? 0 : grad * std::log(entry.probability);
    grads.weights.set(index, own + incoming(grads.of_total));
  };
  for_each_with_zeros(meet, count, first_half, work.queue());
  if (!grads.probs.given) return;

  const auto follow = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t leader = table.records[index].leader;
    if (leader < 0 || leader == index) return;
    table.followers[leader].add(table.records[index].entry.weight, table.records[leader].entry.weight);
  };
  for_each_with_zeros(follow, count, second_half, work.queue());

  const auto write = TORCHEXT_LAMBDA(int64_t index) {
    const auto [entry, leader] = table.records[index];
    const Followers followers = table.followers[index];
    const double grad = incoming(grads.of_sum);
    const double sum = followers.sum(entry.weight);
    if (leader == index && grad != 0 && sum != 0) grads.probs.set(entry.cell, grad * sum / entry.probability);
  };
  for_each(write, count, work.queue());
}

}  // namespace torchext::matrix
