// The checks of `lengths`, `mask` and `index` that all the attention operators share.
#pragma once

#include "attention/shared_states.h"
#include "parallel/algorithms.h"
#include "parallel/rows_binding.h"

namespace torchext::attention {

// For a B or an S that no argument tells: any index or length that is not negative will do.
constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

inline std::string size_text(int64_t size, const char* name) {
  return size == kUnbounded ? name : std::to_string(size);
}

[[noreturn]] inline void refuse_index(int64_t hypothesis, int64_t entry, int64_t sentences) {
  fail("index[", hypothesis, "]: expected a sentence in [0, ", size_text(sentences, "B"), "), got ", entry);
}

struct PositionArguments {
  const OptionalTensor& lengths;
  const OptionalTensor& mask;
  const OptionalTensor& index;

  // B, where no tensor of encoder states tells it.
  int64_t sentences_for(int64_t hypotheses) const {
    if (!index) return hypotheses;
    const OptionalTensor& given = lengths ? lengths : mask;
    return given && given->dim() > 0 ? given->size(0) : kUnbounded;
  }

  // `name` is the argument with a row for each hypothesis.
  Positions check(Call& call, const char* name, int64_t hypotheses, int64_t sentences, int64_t width) const {
    require(!lengths || !mask, "lengths and mask: expected at most one of them, got both");
    Positions positions{.lengths = call.indices(lengths, "lengths", 1, "[B]"),
                        .mask = {},
                        .index = call.indices(index, "index", 1, "[N]"),
                        .sentences = sentences,
                        .width = width,
                        .faults = call.fault_log()};
    if (index) {
      Call::require_shape(*index, "index", {hypotheses});
    } else {
      require(hypotheses == sentences, name, ": expected ", sentences,
              " rows, one for each sentence, because there is no index, got ", hypotheses);
    }
    if (lengths) Call::require_shape(*lengths, "lengths", {sentences});
    if (mask) {
      call.require_dtype(*mask, "mask", DType::kBool);
      Call::require_rank(*mask, "mask", 2, "[B, S]");
      Call::require_shape(*mask, "mask", {sentences, width});
      positions.mask = strided(*mask);
    }
    return positions;
  }

  // `states` is a checked view, [B, S, D]. The groups' lists are still to be placed.
  SharedStates share(Call& call, const char* name, int64_t hypotheses, const Reals& states) const {
    constexpr int64_t kMostHypotheses = int64_t{1} << 30;
    require(hypotheses <= kMostHypotheses, name, ": expected at most 2^30 rows, got ", hypotheses);
    return {{check(call, name, hypotheses, states.sizes[0], states.sizes[1]), hypotheses}, states};
  }
};

// Works the lists out, and places them.
inline void list_groups(Call& call, Groups& groups, Array<int32_t> lists) {
  const Indices& entries = groups.positions.index;
  if (!entries.given) return;
  const auto sentences = static_cast<int32_t>(groups.positions.sentences);
  group_by(call, entries, {lists.data, sentences}, {lists.data + sentences, lists.size - sentences});
  groups.place(lists.data);
  if (groups.positions.faults.first == nullptr) return;
  const int32_t placed = sentences == 0 ? 0 : call.read(groups.ends + sentences - 1);
  if (placed < groups.hypotheses) {
    const int32_t n = call.read(groups.members + placed);
    refuse_index(n,
                 entries.dtype == DType::kInt64 ? call.read(entries.at<int64_t>(n))
                                                : call.read(entries.at<int32_t>(n)),
                 sentences);
  }
}

// Raises for the first bad index or length that the call's kernels met.
inline void raise_fault(const Call& call, const Positions& positions) {
  const std::optional<Fault> fault = call.fault();
  if (!fault) return;
  if (fault->kind == kBadStep) fail("step: expected a position of 0 or more, got ", fault->value);
  if (fault->kind == kBadLength) {
    fail("lengths[", fault->item, "]: expected a length in [0, ", size_text(positions.width, "S"), "], got ",
         fault->value);
  }
  refuse_index(fault->item, fault->value, positions.sentences);
}

}  // namespace torchext::attention
