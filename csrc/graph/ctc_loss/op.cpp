#include <algorithm>
#include <array>

#include "core/batch_arguments.h"
#include "graph/ctc/arguments.h"
#include "graph/ctc_loss/ctc_loss.h"

namespace torchext::graph::ctc {
namespace {

constexpr char kLayout[] = "[T, B, V]";

Reals transposed(Reals view) {
  std::swap(view.sizes[0], view.sizes[1]);
  std::swap(view.strides[0], view.strides[1]);
  return view;
}

// What the forward pass keeps, as in Sums.
struct KeptShapes {
  std::array<int64_t, 3> normalisers;
  std::array<int64_t, 3> values;
  std::array<int64_t, 2> totals;

  KeptShapes(const Problem& problem, bool logits, bool with_values) {
    const int64_t words =
        problem.scores.dtype == DType::kFloat64 ? Number::kWords<double> : Number::kWords<float>;
    normalisers = {problem.items.size, logits ? problem.frames() : 0, 2};
    values = {with_values ? 2 : 0, problem.frames(), problem.labels.size * words};
    totals = {problem.items.size, 2};
  }
};

template <class T>
T* data_of(const Tensor& tensor) {
  return tensor.numel() == 0 ? nullptr : static_cast<T*>(tensor.data_ptr());
}

Sums sums_of(const Problem& problem, const Tensor& normalisers, const Tensor& values, const Tensor& totals) {
  return {problem, data_of<void>(normalisers), data_of<uint64_t>(values), data_of<double>(totals)};
}

// Returns the result, the three tensors of KeptShapes, and the weights of ItemFactors.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> loss(const Tensor& log_probs, const Tensor& targets,
                                                        const Tensor& input_lengths,
                                                        const Tensor& target_lengths, int64_t blank,
                                                        bool logits, int64_t reduction_code,
                                                        bool zero_infinity, bool with_values) {
  Call call(log_probs, "log_probs");
  const Reals scores = transposed(call.reals(log_probs, "log_probs", 3, kLayout));
  const auto reduction = enum_argument(reduction_code, Reduction::kMean, "reduction");
  const Problem problem = problem_of(call, scores, kLayout, targets, input_lengths, target_lengths, blank);
  const int64_t items = problem.items.size;
  const DType dtype = widened(scores.dtype);
  const KeptShapes kept(problem, logits, with_values);
  const Tensor normalisers = call.empty(kept.normalisers, dtype);
  const Tensor values = call.empty(kept.values, DType::kInt64);
  const Tensor totals = call.empty(kept.totals, DType::kFloat64);
  const Tensor result = reduction == Reduction::kNone ? call.empty({items}, dtype) : call.empty({}, dtype);
  const Tensor weights = call.empty({items + 1}, DType::kFloat64);
  write_losses(call, sums_of(problem, normalisers, values, totals),
               {reduction, zero_infinity, {strided(result)}, call.array<double>(weights, "weights")});
  return {result, normalisers, values, totals, weights};
}

// The result is [B, T, V] if `batch_first`, and otherwise [T, B, V].
Tensor loss_backward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                     const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank, bool logits,
                     const Tensor& normalisers, const Tensor& values, const Tensor& totals,
                     const Tensor& weights, bool batch_first) {
  Call call(log_probs, "log_probs");
  const Reals given = call.reals(log_probs, "log_probs", 3, kLayout);
  const Reals scores = transposed(given);
  const Problem problem = problem_of(call, scores, kLayout, targets, input_lengths, target_lengths, blank);
  call.require_floating(grad, "grad");
  if (grad.dim() != 0) Call::require_shape(grad, "grad", {problem.items.size});
  const KeptShapes kept(problem, logits, true);
  const auto require_kept = [&](const Tensor& tensor, const char* name, const auto& shape, DType dtype) {
    call.require_dtype(tensor, name, dtype);
    require(std::ranges::equal(tensor.sizes(), shape) && tensor.is_contiguous(), name,
            ": expected what the forward pass returned");
  };
  require_kept(normalisers, "normalisers", kept.normalisers, widened(scores.dtype));
  require_kept(values, "values", kept.values, DType::kInt64);
  require_kept(totals, "totals", kept.totals, DType::kFloat64);

  const Tensor result = call.empty(batch_first ? scores.sizes : given.sizes, scores.dtype);
  const Reals out{strided(result)};
  write_gradient({sums_of(problem, normalisers, values, totals),
                  {{strided(grad)}, call.array<const double>(weights, "weights")},
                  batch_first ? out : transposed(out)},
                 call.queue());
  return result;
}

}  // namespace
}  // namespace torchext::graph::ctc

TORCHEXT_OPERATORS(
    {"_graph_ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int "
     "blank, "
     "bool logits, int reduction, bool zero_infinity, bool with_values) -> "
     "(Tensor, Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::graph::ctc::loss)},
    {"_graph_ctc_loss_backward(Tensor grad, Tensor log_probs, Tensor targets, Tensor input_lengths, "
     "Tensor target_lengths, int blank, bool logits, Tensor normalisers, Tensor values, Tensor totals, "
     "Tensor weights, bool batch_first) -> Tensor",
     TORCH_BOX(torchext::graph::ctc::loss_backward)})
