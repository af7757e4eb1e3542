// Checks and prepares the arguments that the alignment operators share.
#pragma once

#include <array>

#include "align/matrix.h"
#include "align/scoring.h"
#include "core/binding.h"

namespace torchext::align {

// What the public function calls the sequences and their lengths.
struct Names {
  std::array<const char*, 2> symbols;
  std::array<const char*, 2> lengths;
};
constexpr Names kPlainNames = {{"a", "b"}, {"a_lengths", "b_lengths"}};
constexpr Names kSpeechNames = {{"hypotheses", "references"}, {"hypothesis_lengths", "reference_lengths"}};

inline Indices lengths_of(const Call& call, const OptionalTensor& lengths, const char* name, int64_t count) {
  const Indices view = call.indices(lengths, name, 1, "[B]");
  if (lengths) Call::require_shape(*lengths, name, {count});
  return view;
}

inline Side side_of(const Call& call, const Tensor& symbols, const OptionalTensor& lengths,
                    const Names& names, int32_t id) {
  const char* name = names.symbols.at(id);
  call.require_device(symbols, name);
  Call::require_rank(symbols, name, 2, "[B, L]");
  const Strided view = strided(symbols);
  if (view.dtype != DType::kUInt8 && view.dtype != DType::kInt32 && view.dtype != DType::kInt64) {
    fail(name, ": expected dtype uint8, int32 or int64, got ", dtype_text(symbols));
  }
  require(view.sizes[1] <= kLongest, name, ": expected at most 2^28 symbols a sequence, got ", view.sizes[1]);
  return {
      .symbols = view, .lengths = lengths_of(call, lengths, names.lengths.at(id), view.sizes[0]), .id = id};
}

inline Pairs pairs_of(Call& call, const Side& a, const Side& b, bool all, const Names& names) {
  require(all || a.count() == b.count() || a.count() == 1 || b.count() == 1, names.symbols[1], ": expected ",
          a.count(), " items, as in ", names.symbols[0], ", or 1, got ", b.count());
  return {a, b, all, call.fault_log()};
}

inline std::string symbol_text(int64_t symbol, bool is_character) {
  std::string number = std::to_string(symbol);
  if (!is_character || symbol < ' ' || symbol > '~') return number;
  return std::string("'") + static_cast<char>(symbol) + "' (" + number + ")";
}

inline void raise_fault(const Call& call, const Names& names, std::array<int64_t, 2> widths,
                        bool characters = false) {
  const auto fault = call.fault();
  if (!fault) return;
  require(fault->kind != kHugeScores, "matrix: expected entries whose sums stay below 2^55, got ",
          fault->value);
  const int32_t side = (fault->kind - kBadLength) % 2;
  require(fault->kind >= kBadSymbol, names.lengths.at(side), ": expected lengths from 0 to ", widths.at(side),
          ", got ", fault->value, " for ", Item{fault->item});
  fail(names.symbols.at(side), ": the matrix has no symbol ", symbol_text(fault->value, characters),
       ", found in ", Item{fault->item}, " at position ", fault->position);
}

// Takes a matrix on the host or on the call's device, and replaces both sides' symbols by its indices.
inline void use_matrix(Call& call, const Tensor& matrix, const OptionalTensor& letters, Pairs& pairs,
                       Scoring& scoring) {
  Call::require_rank(matrix, "matrix", 2, "[C, C]");
  const int64_t size = matrix.size(0);
  Call::require_shape(matrix, "matrix", {size, size});
  Indices view{strided(matrix)};
  if (view.dtype != DType::kInt32 && view.dtype != DType::kInt64) {
    fail("matrix: expected an integer dtype, got ", dtype_text(matrix));
  }
  scoring.range = {};
  scoring.range_known = matrix.is_cpu();
  if (!matrix.is_cpu()) call.require_device(matrix, "matrix");
  for (int64_t row = 0; scoring.range_known && row < size; ++row) {
    for (int64_t column = 0; column < size; ++column) {
      const int64_t score = view(row, column);
      scoring.range = {smaller(scoring.range.lowest, score), larger(scoring.range.highest, score)};
    }
  }

  std::vector<int32_t> words;
  const bool travels = matrix.is_cpu() && backend::is_cuda();
  if (travels) {
    constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
    const bool wide = scoring.range.lowest < -kLargest || scoring.range.highest > kLargest;
    for (int64_t entry = 0; entry < size * size; ++entry) {
      const int64_t score = view(entry / size, entry % size);
      words.push_back(static_cast<int32_t>(score));
      if (wide) words.push_back(static_cast<int32_t>(score >> 32));
    }
    view = {{nullptr, wide ? DType::kInt64 : DType::kInt32, true, {size, size, 1}, {size, 1, 0}}};
  }
  const auto first_letter = std::ssize(words);
  if (letters) {
    require(letters->is_cpu() && dtype_of(*letters) == DType::kInt32 && letters->dim() == 1 &&
                letters->numel() > 0,
            "letters: expected an int32 vector on the CPU");
    const Indices indices{strided(*letters)};
    for (int64_t k = 0; k < indices.sizes[0]; ++k) words.push_back(static_cast<int32_t>(indices(k)));
  }
  int32_t* uploaded = send_words(call, words);
  if (travels) view.data = uploaded;
  scoring.matrix = view;

  Array<const int32_t> table;
  if (letters) table = {uploaded + first_letter, static_cast<int32_t>(std::ssize(words) - first_letter)};
  for (Side* side : {&pairs.rows, &pairs.columns}) {
    encode(call, *side, table, size, pairs.faults);
  }
}

inline Scoring uniform_scoring(int64_t match, int64_t mismatch, int64_t open, int64_t extend, bool local) {
  require(open >= 0, "gap_open: expected a cost of 0 or more, got ", open);
  require(extend >= 0, "gap_extend: expected a cost of 0 or more, got ", extend);
  return {match, mismatch, open, extend, local, {}, {smaller(match, mismatch), larger(match, mismatch)}};
}

inline void require_exact(const Scoring& scoring, const Pairs& pairs) {
  require(cell_span(scoring, pairs.height(), pairs.width()) < kWidestSpan,
          "expected scores and gap costs whose sums stay below 2^55, got scores from ", scoring.range.lowest,
          " to ", scoring.range.highest, " and gap costs ", scoring.open, " and ", scoring.extend,
          " for lengths ", pairs.height(), " and ", pairs.width());
}

}  // namespace torchext::align
