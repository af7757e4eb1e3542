#include "math/loss_reduction.h"
#include "matrix/arguments.h"
#include "matrix/losses/losses.h"

namespace torchext::matrix {
namespace {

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
  const Frames rows = arguments.frames(normalisers);
  cross_entropy(rows, flattened(losses.view), static_cast<int64_t*>(argmax.data_ptr()), call.fault_log(),
                call.queue());
  if (const auto fault = call.fault()) {
    fail("targets: expected 0 to ", rows.logits.sizes[2] - 1, " or -100, got ", fault->value, " in row ",
         fault->item);
  }
  if (reduction == static_cast<int64_t>(Reduction::kNone)) {
    return {losses.tensor, argmax, normalisers, call.empty({0}, wide)};
  }
  const Tensor loss = call.empty({}, wide);
  const Tensor frames = call.empty({}, wide);
  const bool mean = reduction == static_cast<int64_t>(Reduction::kMean);
  sum_frames(rows, flattened(losses.view), {{strided(loss)}, {strided(frames)}, mean}, call);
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
  cross_entropy_gradient(arguments.frames(normalisers),
                         grad.dim() > 0 ? incoming.reals() : Reals{strided(grad)}, divisor, out.view,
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

std::tuple<Tensor, Tensor> sparse_likelihood_forward(const Tensor& probs, const Tensor& rows,
                                                     const Tensor& columns, const Tensor& weights) {
  Call call(probs, "probs");
  Entries entries = check_entries(call, probs, rows, columns, weights);
  entries.faults = call.fault_log();
  const Tensor sum = call.empty({}, widened(entries.probs.dtype));
  const Tensor total = empty_like(call, sum);
  sparse_likelihood(entries, {{strided(sum)}, {strided(total)}}, call);
  if (const auto fault = call.fault()) {
    const bool row = fault->kind == kBadRow;
    fail(row ? "rows" : "columns", ": expected 0 to ", probs.size(row ? 0 : 1) - 1, ", got ", fault->value,
         " at position ", fault->item);
  }
  return {sum, total};
}

// Without `dense`, the gradient of probs is left out.
std::tuple<Tensor, Tensor> sparse_likelihood_backward(const OptionalTensor& grad_sum,
                                                      const OptionalTensor& grad_total, const Tensor& probs,
                                                      const Tensor& rows, const Tensor& columns,
                                                      const Tensor& weights, bool dense) {
  Call call(probs, "probs");
  const Entries entries = check_entries(call, probs, rows, columns, weights);
  const Tensor grad_probs = dense ? empty_like(call, probs) : call.empty({0}, entries.probs.dtype);
  const Tensor grad_weights = empty_like(call, weights);
  sparse_likelihood_gradients(entries,
                              {call.reals(grad_sum, "grad_sum", 0, "[]"),
                               call.reals(grad_total, "grad_total", 0, "[]"),
                               {strided(grad_weights)},
                               dense ? flattened({strided(grad_probs)}) : Reals{},
                               bytes_of(grad_probs)},
                              call);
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
     TORCH_BOX(torchext::matrix::sparse_likelihood_forward)},
    {"_sparse_log_likelihood_backward(Tensor? grad_sum, Tensor? grad_total, Tensor probs, "
     "Tensor rows, Tensor columns, Tensor weights, bool dense) -> (Tensor, Tensor)",
     TORCH_BOX(torchext::matrix::sparse_likelihood_backward)})
