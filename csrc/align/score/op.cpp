#include "align/arguments.h"
#include "align/edit/edit.h"
#include "align/score/score.h"

namespace torchext::align {
namespace {

enum Mode : int8_t { kEdit, kGlobal, kLocal, kWordErrors };

// Rows are spread over lanes, so the longer side should have them; but one query against many shares its
// profile only if it has the rows.
bool rows_suit_b(const Pairs& pairs, bool has_matrix) {
  constexpr int64_t kMany = 1024;
  const Side& a = pairs.rows;
  const Side& b = pairs.columns;
  if (has_matrix && pairs.count() >= kMany && (a.count() == 1 || b.count() == 1)) return b.count() == 1;
  return a.width() == b.width() ? b.count() > 1 : b.width() > a.width();
}

Tensor scores(const Tensor& a, const Tensor& b, const OptionalTensor& a_lengths,
              const OptionalTensor& b_lengths, const OptionalTensor& matrix, const OptionalTensor& letters,
              int64_t match, int64_t mismatch, int64_t open, int64_t extend, int64_t mode, bool all_pairs) {
  const Names& names = mode == kWordErrors ? kSpeechNames : kPlainNames;
  Call call(a, names.symbols[0]);
  const Side first = side_of(call, a, a_lengths, names, 0);
  const Side second = side_of(call, b, b_lengths, names, 1);
  Pairs pairs = pairs_of(call, first, second, all_pairs, names);
  const int64_t sign = mode == kGlobal || mode == kLocal ? 1 : -1;
  const auto score = [&](int64_t value) {
    return sign * larger(value, -std::numeric_limits<int64_t>::max());
  };
  Scoring scoring = uniform_scoring(score(match), score(mismatch), open, extend, mode == kLocal);
  Tensor result = all_pairs ? call.empty({first.count(), second.count()}, DType::kInt64)
                            : call.empty({pairs.count()}, DType::kInt64);
  if (matrix) use_matrix(call, *matrix, letters, pairs, scoring);
  require_exact(scoring, pairs);
  if (rows_suit_b(pairs, matrix.has_value())) {
    std::swap(pairs.rows, pairs.columns);
    std::swap(scoring.matrix.strides[0], scoring.matrix.strides[1]);
  }

  const PairParams params{pairs, static_cast<int64_t*>(result.data_ptr())};
  if (!matrix && !scoring.local && match == 0 && scoring.mismatch == -open && open == extend) {
    edit_distances({params, -sign * open}, call);
  } else {
    int32_t* chosen = scoring.range_known ? nullptr : call.scratch<int32_t>(1).data;
    alignment_scores({params, scoring, sign, chosen}, call);
  }
  raise_fault(call, names, {first.width(), second.width()}, letters.has_value());
  return result;
}

// Every argument costs a small call 0.3 microseconds, so the commonest case has its own operator.
Tensor unit_distances(const Tensor& a, const Tensor& b, const OptionalTensor& a_lengths,
                      const OptionalTensor& b_lengths) {
  return scores(a, b, a_lengths, b_lengths, {}, {}, 0, 1, 1, 1, kEdit, false);
}

}  // namespace
}  // namespace torchext::align

TORCHEXT_OPERATORS(
    {"_alignment_scores(Tensor a, Tensor b, Tensor? a_lengths, Tensor? b_lengths, Tensor? matrix, "
     "Tensor? letters, int match, int mismatch, int gap_open, int gap_extend, int mode, "
     "bool all_pairs) -> Tensor",
     TORCH_BOX(&torchext::align::scores)},
    {"_unit_distances(Tensor a, Tensor b, Tensor? a_lengths, Tensor? b_lengths) -> Tensor",
     TORCH_BOX(&torchext::align::unit_distances)})
