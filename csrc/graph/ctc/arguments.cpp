#include "graph/ctc/arguments.h"

namespace torchext::graph::ctc {

Problem problem_of(Call& call, const Reals& scores, const char* layout, const Tensor& targets,
                   const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank) {
  constexpr int64_t kMostFrames = int64_t{1} << 24;
  constexpr int64_t kMostEntries = int64_t{1} << 30;
  const auto [items, frames, classes] = scores.sizes;
  const bool padded = targets.dim() != 1;
  const Given given{scores,
                    call.indices(targets, "targets", padded ? 2 : 1, "[B, U]"),
                    padded,
                    call.indices(input_lengths, "input_lengths", 1, "[B]"),
                    call.indices(target_lengths, "target_lengths", 1, "[B]"),
                    static_cast<int32_t>(blank)};
  const int64_t most = given.targets.sizes[padded ? 1 : 0];
  require(items == frames || input_lengths.numel() != frames, "input_lengths: expected shape [", items,
          "], got [", frames, "]. Are B and T swapped? log_probs must be ", layout);
  if (padded) Call::require_shape(targets, "targets", {items, most});
  Call::require_shape(input_lengths, "input_lengths", {items});
  Call::require_shape(target_lengths, "target_lengths", {items});
  require(
      frames <= kMostFrames && items < kMostEntries / larger<int64_t>(frames, 1) && classes <= kMostEntries,
      "log_probs: expected T up to 2^24, B * T below 2^30 and V up to 2^30, got T = ", frames,
      ", B = ", items, " and V = ", classes);
  require(larger(most, targets.numel()) <= kMostEntries, "targets: expected at most 2^30 entries, got shape ",
          shape_text(targets));
  require(in_range(blank, classes), "blank: expected a class from 0 to ", classes - 1, ", got ", blank);

  const Problem problem = checked(call, given, call.fault_log());
  const auto fault = call.fault();
  if (!fault) return problem;
  const Item item{fault->item};
  require(fault->kind != kBadLength, "input_lengths: expected 0 to ", frames, " frames, got ", fault->value,
          " for ", item);
  require(fault->kind != kBadLabelCount, "target_lengths: expected 0 to ", most, ", got ", fault->value,
          " for ", item);
  require(fault->kind != kBadLabelSum, "target_lengths: expected counts that sum to the ", most,
          " entries of targets, got a sum of ", fault->value);
  fail("targets: expected a label from 0 to ", classes - 1, " that is not the blank, got ", fault->value,
       " at position ", fault->position, " of ", item);
}

}  // namespace torchext::graph::ctc
