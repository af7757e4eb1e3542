#include "align/soft/soft.h"
#include "align/soft/weight.h"
#include "math/semiring.h"
#include "parallel/wavefront.h"

namespace torchext::align {

class SoftStrip : public StripDefaults {
 public:
  using Params = SoftParams;
  struct Carry {
    Weight all;
    Weight down;
  };
  struct Partial {
    Weight sum = Weight::zero();
  };
  static constexpr int kRows = 2;

  TORCHEXT_HD int32_t begin(const Params& params, const SoftPair& pair, int32_t first_row) {
    pair_ = pair;
    first_row_ = first_row;
    open_ = Weight::from_log2(params.open);
    extend_ = Weight::from_log2(params.extend);
    corner_ = Weight::from_log2(params.edge(first_row));
    for (int row = 0; row < kRows; ++row) {
      all_[row] = Weight::from_log2(params.edge(first_row + row + 1));
      across_[row] = all_[row] * open_;
    }
    if (params.sweep == Sweep::kSuffixes) {
      total_ = params.totals[pair.item];
      factor_ = params.score_gradients(pair.item);
    }
    return pair.width;
  }
  static TORCHEXT_HD Carry top(const Params& params, int32_t column) {
    const double cell = params.edge(column + 1);
    return {Weight::from_log2(cell), Weight::from_log2(cell + params.open)};
  }

  TORCHEXT_HD Carry step(const Params& params, const Carry& above, int32_t column) {
    const bool reversed = params.sweep == Sweep::kSuffixes;
    const int32_t j = reversed ? pair_.width - 1 - column : column;
    Weight diagonal = corner_;
    Weight down = above.down;
    corner_ = above.all;
    TORCHEXT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (first_row_ + row >= pair_.height) continue;
      const int32_t i = reversed ? pair_.height - 1 - first_row_ - row : first_row_ + row;
      const int64_t cell = (((pair_.item * params.height()) + i) * params.width()) + j;
      const Weight before = params.local ? diagonal + Weight::one() : diagonal;
      const Weight pair = before * Weight::from_log2(params.scale * params.similarity(pair_.item, i, j));
      if (params.local) ends_ = (ends_ + pair).normalised();
      if (params.sweep == Sweep::kPrefixes) params.prefixes[cell] = pair.log2();
      if (reversed && total_ != -kInfinity) {
        const double share = before.mantissa * std::exp2(params.prefixes[cell] + before.exponent - total_);
        params.gradient.set(cell, factor_ * smaller(share, 1.0));  // rounding can exceed 1
      }
      const Weight not_down = pair + across_[row];
      diagonal = all_[row];
      all_[row] = (not_down + down).normalised();
      across_[row] = ((across_[row] * extend_) + ((pair + down) * open_)).normalised();
      down = ((down * extend_) + (not_down * open_)).normalised();
    }
    return {all_[kRows - 1], down};
  }

  TORCHEXT_HD Partial partial(const Params& params) const {
    Partial found{ends_};
    for (int row = 0; row < kRows; ++row) {
      const bool last = !params.local && first_row_ + row == pair_.height - 1;
      found.sum = {last ? all_[row].mantissa : found.sum.mantissa,
                   last ? all_[row].exponent : found.sum.exponent};
    }
    return found;
  }
  static TORCHEXT_HD Partial merge(const Partial& x, const Partial& y) {
    return {(x.sum + y.sum).normalised()};
  }

  static TORCHEXT_HD void finish(const Params& params, const SoftPair& pair, const Partial& paths) {
    double total = (params.local ? paths.sum + Weight::one() : paths.sum).log2();
    if (!params.local && pair.height == 0) total = params.edge(pair.width);
    if (total / params.scale < -kLargestTotal) total = -kInfinity;
    if (params.sweep == Sweep::kScore) params.scores.set(pair.item, pair.valid ? total / params.scale : kNaN);
    if (params.sweep == Sweep::kPrefixes) params.totals[pair.item] = total;
    if (params.sweep != Sweep::kSuffixes || pair.valid) return;
    const int64_t cells = int64_t{params.height()} * params.width();
    for (int64_t cell = 0; cell < cells; ++cell) params.gradient.set((pair.item * cells) + cell, kNaN);
  }

 private:
  SoftPair pair_;
  int32_t first_row_ = 0;
  double total_ = 0;
  double factor_ = 0;
  Weight open_ = {};
  Weight extend_ = {};
  Weight corner_ = {};
  Weight all_[kRows] = {};
  Weight across_[kRows] = {};
  Weight ends_ = Weight::zero();  // of the local paths that end in this strip
};

void soft_sweep(const SoftParams& params, Workspace& work) {
  constexpr double kCellCost = 40;
  run_strips<SoftStrip>(params, work, kCellCost);
}

}  // namespace torchext::align
