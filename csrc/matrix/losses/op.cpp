#include "math/loss_reduction.h"
#include "matrix/arguments.h"
#include "matrix/losses/cross_entropy.h"
#include "matrix/losses/sparse_likelihood.h"
#include "matrix/losses/totals.h"

namespace torchext::matrix {
namespace {

template <class Terms>
std::tuple<Tensor, Tensor> totals(Call& call, const Terms& terms, int64_t count, DType dtype, bool mean) {
  const int64_t chunks = divide_up(count, kChunk);
  const SumChunks<Terms> round{terms, count, call.scratch<double>(chunks), call.scratch<double>(chunks)};
  const Tensor first = call.empty({}, dtype);
  const Tensor second = call.empty({}, dtype);
  sum_groups(round, chunks, call.queue());
  sum_groups(SumTotals{round.scores, round.costs, {strided(first)}, {strided(second)}, mean}, 1,
             call.queue());
  return {first, second};
}

struct FrameArguments {
  Stack logits;
  RowValues targets;

  static FrameArguments check(const Call& call, const Tensor& logits, const Tensor& targets) {
    constexpr int64_t kMostClasses = int64_t{1} << 30;
    const Stack stack = floating(call, logits, "logits", 1, "[..., V]");
    require(stack.columns() <= kMostClasses, "logits: expected at most 2^30 classes, got ", stack.columns());
    call.require_index(targets, "targets");
    require_shape(targets, "targets", shape_of(logits, 1));
    return {stack, RowValues(targets)};
  }

  Frames frames(const Tensor& normalisers) const {
    return {logits.view, targets.indices(), Cells(logits.count(), logits.rows(), 1), normalisers.data_ptr()};
  }
};

// The loss, the argmax, the rows' normalisers and what the loss was divided by.
std::tuple<Tensor, Tensor, Tensor, Tensor> frame_loss(const Tensor& logits, const Tensor& targets,
                                                      int64_t reduction) {
  Call call(logits, "logits");
  const auto arguments = FrameArguments::check(call, logits, targets);
  const DType wide = widened(dtype_of(logits));
  const Stack losses = fresh(call, shape_of(targets), wide);
  const Tensor argmax = call.empty(shape_of(targets), DType::kInt64);
  const Tensor normalisers = call.empty({targets.numel(), 2}, wide);
  const CrossEntropy op{arguments.frames(normalisers), flattened(losses.view),
                        static_cast<int64_t*>(argmax.data_ptr()), call.fault_log()};
  cross_entropy(op, call.queue());
  if (const auto fault = call.fault()) {
    fail("targets: expected 0 to ", op.width() - 1, " or -100, got ", fault->value, " in row ", fault->item);
  }
  if (reduction == static_cast<int64_t>(Reduction::kNone)) {
    return {losses.tensor, argmax, normalisers, call.empty({0}, wide)};
  }
  const auto [loss, frames] = totals(call, FrameTerms{op.losses, op.targets, op.rows}, op.rows.count, wide,
                                     reduction == static_cast<int64_t>(Reduction::kMean));
  return {loss, argmax, normalisers, frames};
}

Tensor frame_loss_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets,
                           const Tensor& normalisers, const OptionalTensor& frames) {
  const Call call(logits, "logits");
  const auto arguments = FrameArguments::check(call, logits, targets);
  const DType wide = widened(dtype_of(logits));
  const Stack saved = matching(call, normalisers, "normalisers", wide, {targets.numel(), 2});
  require(normalisers.is_contiguous() &&
              reinterpret_cast<uintptr_t>(saved.view.data) % (2 * normalisers.element_size()) == 0,
          "normalisers: expected those of the forward pass, got a view");
  call.require_dtype(grad, "grad", wide);
  if (grad.dim() > 0) require_shape(grad, "grad", shape_of(targets));
  const RowValues incoming(grad);
  const Reals divisor = frames ? matching(call, *frames, "frames", wide, {}).view : Reals{};
  const Stack out = fresh(call, shape_of(logits), dtype_of(logits));
  for_each_cell(
      CrossEntropyGradient{arguments.frames(normalisers),
                           grad.dim() > 0 ? incoming.reals() : Reals{strided(grad)}, divisor, out.view},
      call.queue());
  return out.tensor;
}

Entries check_entries(const Call& call, const Tensor& probs, const Tensor& rows, const Tensor& columns,
                      const Tensor& weights) {
  const Entries entries{call.reals(probs, "probs", 2, "[rows, columns]"),
                        call.indices(rows, "rows", 1, "[N]"),
                        call.indices(columns, "columns", 1, "[N]"),
                        call.reals(weights, "weights", 1, "[N]"),
                        {}};
  Call::require_shape(columns, "columns", {rows.size(0)});
  Call::require_shape(weights, "weights", {rows.size(0)});
  require(rows.size(0) <= (int64_t{1} << 29), "rows: expected at most 2^29 entries, got ", rows.size(0));
  return entries;
}

std::tuple<Tensor, Tensor> sparse_likelihood(const Tensor& probs, const Tensor& rows, const Tensor& columns,
                                             const Tensor& weights) {
  Call call(probs, "probs");
  Entries entries = check_entries(call, probs, rows, columns, weights);
  entries.faults = call.fault_log();
  auto results = totals(call, entries, rows.size(0), widened(entries.probs.dtype), false);
  if (const auto fault = call.fault()) {
    const bool row = fault->kind == kBadRow;
    fail(row ? "rows" : "columns", ": expected 0 to ", probs.size(row ? 0 : 1) - 1, ", got ", fault->value,
         " at position ", fault->item);
  }
  return results;
}

// Without `dense`, the gradient of probs is left out.
std::tuple<Tensor, Tensor> sparse_likelihood_backward(const OptionalTensor& grad_sum,
                                                      const OptionalTensor& grad_total, const Tensor& probs,
                                                      const Tensor& rows, const Tensor& columns,
                                                      const Tensor& weights, bool dense) {
  Call call(probs, "probs");
  const Entries entries = check_entries(call, probs, rows, columns, weights);
  const int64_t count = rows.size(0);
  const Tensor grad_probs = dense ? empty_like(call, probs) : call.empty({0}, entries.probs.dtype);
  const Tensor grad_weights = empty_like(call, weights);
  MeetEntries meet{entries,
                   {},
                   call.reals(grad_sum, "grad_sum", 0, "[]"),
                   call.reals(grad_total, "grad_total", 0, "[]"),
                   {strided(grad_weights)}};
  if (!dense) {
    for_each_with_zeros(meet, count, {}, call.queue());
    return {grad_probs, grad_weights};
  }
  const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count * 3)));
  const auto bytes = static_cast<int64_t>((count * sizeof(Followers)) + (sizeof(uint32_t) << bits));
  auto* followers = static_cast<Followers*>(static_cast<void*>(call.allocate<char>(bytes)));
  backend::fill_bytes(followers, 0, bytes, call.queue());
  meet.table = {call.scratch<Record>(count).data, followers, reinterpret_cast<uint32_t*>(followers + count),
                bits};
  const auto [first, second] = zeros_for(grad_probs, 1).halves();
  for_each_with_zeros(meet, count, first, call.queue());
  for_each_with_zeros(AddFollowers{meet.table}, count, second, call.queue());
  for_each(WriteCells{meet.table, meet.grad_sum, flattened({strided(grad_probs)})}, count, call.queue());
  return {grad_probs, grad_weights};
}

}  // namespace
}  // namespace torchext::matrix

TORCHEXT_OPERATORS(
    {"_frame_cross_entropy_forward(Tensor logits, Tensor targets, int reduction) -> "
     "(Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::matrix::frame_loss)},
    {"_frame_cross_entropy_backward(Tensor grad, Tensor logits, Tensor targets, "
     "Tensor normalisers, Tensor? frames) -> Tensor",
     TORCH_BOX(torchext::matrix::frame_loss_backward)},
    {"_sparse_log_likelihood_forward(Tensor probs, Tensor rows, Tensor columns, Tensor weights) "
     "-> (Tensor, Tensor)",
     TORCH_BOX(torchext::matrix::sparse_likelihood)},
    {"_sparse_log_likelihood_backward(Tensor? grad_sum, Tensor? grad_total, Tensor probs, "
     "Tensor rows, Tensor columns, Tensor weights, bool dense) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::matrix::sparse_likelihood_backward)})
