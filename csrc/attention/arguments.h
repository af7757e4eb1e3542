// The checks of `lengths`, `mask` and `index` that all the attention operators share.
#pragma once

#include "attention/shared_states.h"
#include "parallel/rows_binding.h"

namespace torchext::attention {

// For a B or an S that no argument tells: any index or length that is not negative will do.
constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();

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

  // `states` is a checked view, [B, S, D].
  SharedStates share(Call& call, const char* name, int64_t hypotheses, const Reals& states) const {
    constexpr int64_t kMostHypotheses = int64_t{1} << 30;
    require(hypotheses <= kMostHypotheses, name, ": expected at most 2^30 rows, got ", hypotheses);
    Groups groups{check(call, name, hypotheses, states.sizes[0], states.sizes[1]), hypotheses};
    if (index) {
      const Array<int32_t> starts = call.scratch<int32_t>(states.sizes[0] + 2 + hypotheses);
      int32_t* order = starts.data + states.sizes[0] + 2;
      sort_hypotheses(groups.positions, static_cast<int32_t>(hypotheses), starts.data, order, call);
      groups.starts = starts.data;
      groups.order = order;
    }
    return {groups, states};
  }
};

// Raises for the first bad index or length that the call's kernels met.
inline void raise_fault(const Call& call, const Positions& positions) {
  const std::optional<Fault> fault = call.fault();
  if (!fault) return;
  if (fault->kind == kBadStep) fail("step: expected a position of 0 or more, got ", fault->value);
  const auto text = [](int64_t size, const char* name) {
    return size == kUnbounded ? name : std::to_string(size);
  };
  if (fault->kind == kBadLength) {
    fail("lengths[", fault->item, "]: expected a length in [0, ", text(positions.width, "S"), "], got ",
         fault->value);
  }
  fail("index[", fault->item, "]: expected a sentence in [0, ", text(positions.sentences, "B"), "), got ",
       fault->value);
}

}  // namespace torchext::attention
