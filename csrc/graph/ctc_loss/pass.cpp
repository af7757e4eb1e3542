#include "graph/ctc_loss/ctc_loss.h"
#include "parallel/log_sum_exp.h"

namespace torchext::graph::ctc {
namespace {

void normalise(const Sums& sums, Queue queue) {
  const int32_t frames = sums.frames();
  const auto offset = TORCHEXT_LAMBDA(int64_t row) {
    const int32_t item = static_cast<int32_t>(row) / frames;
    const int32_t t = static_cast<int32_t>(row) % frames;
    return t < sums.items[item].frames ? sums.scores.offset(item, t) : -1;
  };
  const auto finish = TORCHEXT_LAMBDA<class Real>(int64_t row, OnlineSoftmax<Real> softmax) {
    Real* own = static_cast<Real*>(sums.normalisers) + (2 * row);
    own[0] = shift_for(softmax.peak);
    own[1] = std::log(softmax.sum);
  };
  log_sum_exp_rows(sums.scores, offset, finish, int64_t{sums.items.size} * frames, queue);
}

}  // namespace

void write_losses(Workspace& work, const Sums& sums, const Losses& out) {
  if (sums.normalisers != nullptr) normalise(sums, work.queue());
  sweep(work, sums);

  const int32_t count = sums.items.size;
  const Array<double> losses = work.scratch<double>(count);
  const Array<double> ones = work.scratch<double>(count);
  sum_groups(
      TORCHEXT_LAMBDA(int32_t item) { return sums.normalisers == nullptr ? 0 : sums.items[item].frames; },
      TORCHEXT_LAMBDA(int32_t item, int32_t t) {
        const bool float64 = sums.scores.dtype == DType::kFloat64;
        return float64 ? sums.normaliser<double>(item, t)[1] : sums.normaliser<float>(item, t)[1];
      },
      TORCHEXT_LAMBDA(int32_t item, double log_sums) {
        const Number total = sums.total(item);
        const Outcome outcome(std::isnan(total.mantissa) ? total.mantissa : total.log(), log_sums);
        const double scale =
            out.reduction == Reduction::kMean ? 1.0 / larger(sums.items[item].labels, 1) : 1.0;
        losses.set(item,
                   outcome.no_path && out.zero_infinity ? 0 : scale * outcome.loss(log_sums - total.log()));
        ones.set(item, 1);
        out.weights.set(item, scale * outcome.weight());
      },
      count, work.queue());
  sum_groups(ReduceLosses{losses, ones, out.reduction, false, out.result, out.weights.data + count}, 1,
             work.queue());
}

}  // namespace torchext::graph::ctc
