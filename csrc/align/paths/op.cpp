#include "align/arguments.h"
#include "align/paths/paths.h"
#include "core/constants.h"

namespace torchext::align {
namespace {

Tensor error_counts(const Tensor& hypotheses, const Tensor& references,
                    const OptionalTensor& hypothesis_lengths, const OptionalTensor& reference_lengths) {
  Call call(hypotheses, kSpeechNames.symbols[0]);
  const Side first = side_of(call, hypotheses, hypothesis_lengths, kSpeechNames, 0);
  const Side second = side_of(call, references, reference_lengths, kSpeechNames, 1);
  const Pairs pairs = pairs_of(call, first, second, false, kSpeechNames);
  Tensor counts = call.empty({3, pairs.count()}, DType::kInt64);
  count_errors({pairs, static_cast<int64_t*>(counts.data_ptr())}, call);
  raise_fault(call, kSpeechNames, {pairs.height(), pairs.width()});
  return counts;
}

// Returns each box's Outcome, and from Task::kTrace its operations, after zeros.
std::tuple<Tensor, Tensor> paths(const Tensor& a, const Tensor& b, const OptionalTensor& a_lengths,
                                 const OptionalTensor& b_lengths, const OptionalTensor& matrix,
                                 const OptionalTensor& letters, int64_t match, int64_t mismatch, int64_t open,
                                 int64_t extend, const Tensor& boxes, int64_t most_rows, int64_t most_columns,
                                 int64_t task_number) {
  Call call(a, "a");
  require(in_range(task_number, 3), "task: expected 0, 1 or 2, got ", task_number);
  const auto task = static_cast<Task>(task_number);
  const Side first = side_of(call, a, a_lengths, kPlainNames, 0);
  const Side second = side_of(call, b, b_lengths, kPlainNames, 1);
  PathParams params{pairs_of(call, first, second, false, kPlainNames),
                    uniform_scoring(match, mismatch, open, extend, task == Task::kLocate),
                    call.indices(boxes, "boxes", 2, "[N, 8]"),
                    static_cast<int32_t>(clamped<int64_t>(most_rows, 0, first.width())),
                    static_cast<int32_t>(clamped<int64_t>(most_columns, 0, second.width()))};
  const int64_t count = params.count();
  Call::require_shape(boxes, "boxes", {count, kBoxFields});
  if (matrix) use_matrix(call, *matrix, letters, params.pairs, params.scoring);
  require(params.scoring.range_known, "matrix: expected a tensor on the CPU");
  require_exact(params.scoring, params.pairs);

  const bool traces = task == Task::kTrace;
  Tensor outcomes = call.empty({count, 3}, DType::kInt64);
  Tensor operations = call.empty({count, traces ? params.height() + params.width() : 0}, DType::kUInt8);
  const Tensor choices =
      call.empty({traces ? count : 0, divide_up(params.height(), PathParams::kStripRows), params.width()},
                 DType::kInt32);
  call.fill_bytes(operations, 0);
  params.results = static_cast<Outcome*>(outcomes.data_ptr());
  params.operations = static_cast<uint8_t*>(operations.data_ptr());
  params.choices = static_cast<uint32_t*>(choices.data_ptr());
  find_paths(task, params, call);
  raise_fault(call, kPlainNames, {first.width(), second.width()}, letters.has_value());
  return {outcomes, operations};
}

}  // namespace
}  // namespace torchext::align

TORCHEXT_CONSTANT(task_trace, static_cast<int>(torchext::align::Task::kTrace));
TORCHEXT_CONSTANT(task_split, static_cast<int>(torchext::align::Task::kSplit));
TORCHEXT_CONSTANT(task_locate, static_cast<int>(torchext::align::Task::kLocate));
TORCHEXT_CONSTANT(box_pair, torchext::align::kPair);
TORCHEXT_CONSTANT(box_any_move, torchext::align::kAnyMove);
TORCHEXT_CONSTANT(box_item_a, torchext::align::kItemA);
TORCHEXT_CONSTANT(box_item_b, torchext::align::kItemB);
TORCHEXT_CONSTANT(box_start_a, torchext::align::kStartA);
TORCHEXT_CONSTANT(box_end_a, torchext::align::kEndA);
TORCHEXT_CONSTANT(box_start_b, torchext::align::kStartB);
TORCHEXT_CONSTANT(box_end_b, torchext::align::kEndB);
TORCHEXT_CONSTANT(box_before, torchext::align::kBefore);
TORCHEXT_CONSTANT(box_last, torchext::align::kLast);

TORCHEXT_OPERATORS(
    {"_error_counts(Tensor hypotheses, Tensor references, Tensor? hypothesis_lengths, "
     "Tensor? reference_lengths) -> Tensor",
     TORCH_BOX(&torchext::align::error_counts)},
    {"_alignment_paths(Tensor a, Tensor b, Tensor? a_lengths, Tensor? b_lengths, Tensor? matrix, "
     "Tensor? letters, int match, int mismatch, int gap_open, int gap_extend, Tensor boxes, "
     "int most_rows, int most_columns, int task) -> (Tensor, Tensor)",
     TORCH_BOX(&torchext::align::paths)})
