// The substitutions, insertions and deletions of the edit path that the tie rule picks, without the path.
//
// A cell is (errors, preference, substitutions) in one integer, so a minimum applies the rule and brings the
// count along. Insertions less deletions is the difference of the lengths, which gives the other two.
#pragma once

#include "align/pairs.h"
#include "parallel/wavefront.h"

namespace torchext::align {

class CountStrip : public StripDefaults {
 public:
  using Params = PairParams;
  using Carry = int64_t;
  using Partial = int64_t;
  static constexpr int kRows = 4;

  TORCHEXT_HD int32_t begin(const Params& /*params*/, const Pair& pair, int32_t first_row) {
    last_row_ = pair.height - 1 - first_row;
    corner_ = first_row * kError;
    for (int row = 0; row < kRows; ++row) {
      tokens_[row] = pair.rows[first_row + smaller(row, last_row_)];
      cells_[row] = (first_row + row + 1) * kError;
    }
    columns_.begin(pair.columns, pair.width);
    return pair.width;
  }
  static TORCHEXT_HD Carry top(const Params& /*params*/, int32_t column) { return (column + 1) * kError; }

  TORCHEXT_HD Carry step(const Params& /*params*/, Carry above, int32_t column) {
    const int64_t token = columns_.take(column);
    int64_t diagonal = corner_;
    corner_ = above;
    for (int row = 0; row < kRows; ++row) {
      const int64_t pair = diagonal + (2 * kPreference) + (tokens_[row] == token ? 0 : kError + 1);
      diagonal = cells_[row];
      const int64_t other = smaller(pair, diagonal + kError + kPreference);
      cells_[row] = above = smaller(other, above + kError) & ~(3 * kPreference);
    }
    return above;
  }

  TORCHEXT_HD Partial partial(const Params& /*params*/) const {
    Partial found = 0;
    for (int row = 0; row < kRows; ++row) found = row == last_row_ ? cells_[row] : found;
    return found;
  }
  static TORCHEXT_HD Partial merge(Partial x, Partial y) { return x + y; }
  static TORCHEXT_HD void finish(const Params& params, const Pair& pair, Partial last) {
    const int64_t substitutions = last % kPreference;
    const int64_t gaps = (pair.height == 0 ? pair.width : last / kError) - substitutions;
    const int64_t insertions = (gaps + pair.height - pair.width) / 2;
    const int64_t counts[] = {substitutions, insertions, gaps - insertions};
    for (int k = 0; k < 3; ++k) {
      params.results[(k * params.count()) + pair.output] = pair.valid ? counts[k] : kInvalidInteger;
    }
  }

 private:
  static constexpr int64_t kPreference = int64_t{1} << 30;
  static constexpr int64_t kError = 4 * kPreference;

  Reader<int64_t> columns_;
  int64_t tokens_[kRows] = {};
  int64_t cells_[kRows] = {};
  int64_t corner_ = 0;
  int32_t last_row_ = 0;
};

}  // namespace torchext::align
