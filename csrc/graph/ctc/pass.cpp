#include "parallel/pass.h"

#include "graph/ctc/problem.h"

namespace torchext::graph::ctc {

Problem checked(Workspace& work, const Given& given, FaultLog faults) {
  const int64_t count = given.scores.sizes[0];
  const int64_t most = given.targets.sizes[given.padded ? 1 : 0];
  const int64_t usual = given.padded ? most : smaller(most, 3 * most / larger<int64_t>(2 * count, 1));
  const Array<Utterance> items = work.scratch<Utterance>(count);
  const Array<int32_t> labels = work.scratch<int32_t>(given.padded ? count * most : most);

  const auto own_labels = TORCHEXT_LAMBDA(int32_t item) {
    const int64_t length = given.target_lengths(item);
    return in_range(length, most + 1) ? static_cast<int32_t>(length) : -1;
  };
  const Array<int32_t> ends = work.scratch<int32_t>(given.padded ? 0 : count);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) { ends.set(item, larger(own_labels(item), 0)); }, ends.size,
      work.queue());
  scan(work, ends);

  // If joined transcripts do not fill the targets, none of them can be trusted.
  const auto sum_is_bad = TORCHEXT_LAMBDA() { return !given.padded && ends[ends.size - 1] != most; };
  const auto first = TORCHEXT_LAMBDA(int32_t item) {
    return given.padded ? static_cast<int32_t>(item * most) : ends[item - 1];
  };
  sum_groups(
      TORCHEXT_LAMBDA(int32_t item) { return sum_is_bad() ? 0 : larger(own_labels(item), 0); },
      TORCHEXT_LAMBDA(int32_t item, int32_t u) {
        const int64_t label = given.padded ? given.targets(item, u) : given.targets(first(item) + u);
        const bool bad = !in_range(label, given.scores.sizes[2]) || label == given.blank;
        if (bad) faults.report(kBadLabel, item, u, label);
        labels.set(first(item) + u, static_cast<int32_t>(label));
        return bad ? 1 : 0;
      },
      TORCHEXT_LAMBDA(int32_t item, int bad_labels) {
        const auto bad = [&](bool condition, FaultKind kind, int64_t value) {
          if (condition) faults.report(kind, item, 0, value);
          return condition;
        };
        const int64_t frames = given.input_lengths(item);
        const bool is_bad = bad(!in_range(frames, given.scores.sizes[1] + 1), kBadLength, frames) ||
                            bad(own_labels(item) < 0, kBadLabelCount, given.target_lengths(item)) ||
                            bad(sum_is_bad(), kBadLabelSum, ends[ends.size - 1]) || bad_labels > 0;
        items.set(item, is_bad ? Utterance{.is_bad = true}
                               : Utterance{static_cast<int32_t>(frames), own_labels(item), first(item)});
      },
      count, work.queue());
  return {given.scores, given.blank, items, labels, static_cast<int32_t>(most), static_cast<int32_t>(usual)};
}

}  // namespace torchext::graph::ctc
