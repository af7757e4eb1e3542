#include <numbers>

#include "align/arguments.h"
#include "align/soft/soft.h"
#include "parallel/partial_sums.h"

namespace torchext::align {
namespace {

SoftParams params_of(Call& call, const Tensor& similarity, const OptionalTensor& a_lengths,
                     const OptionalTensor& b_lengths, double open, double extend, double temperature,
                     bool local) {
  SoftParams params;
  params.similarity = call.reals(similarity, "similarity", 3, "[B, La, Lb]");
  if (larger(similarity.size(1), similarity.size(2)) > kLongest) {
    fail("similarity: expected at most 2^28 symbols a sequence, got shape ", shape_text(similarity));
  }
  params.a_lengths = lengths_of(call, a_lengths, "a_lengths", params.count());
  params.b_lengths = lengths_of(call, b_lengths, "b_lengths", params.count());
  require(open >= 0, "gap_open: expected a cost of 0 or more, got ", open);
  require(extend >= 0, "gap_extend: expected a cost of 0 or more, got ", extend);
  require(temperature > 0 && std::isnormal(temperature), "temperature: expected a positive number, got ",
          temperature);
  params.faults = call.fault_log();
  params.local = local;
  params.scale = std::numbers::log2e / temperature;
  params.open = -open * params.scale;
  params.extend = -extend * params.scale;
  return params;
}

Tensor forward(const Tensor& similarity, const OptionalTensor& a_lengths, const OptionalTensor& b_lengths,
               double open, double extend, double temperature, bool local) {
  Call call(similarity, "similarity");
  SoftParams params = params_of(call, similarity, a_lengths, b_lengths, open, extend, temperature, local);
  Tensor scores = call.empty({params.count()}, widened(params.similarity.dtype));
  params.scores = {strided(scores)};
  soft_sweep(params, call);
  raise_fault(call, kPlainNames, {params.height(), params.width()});
  return scores;
}

Tensor backward(const Tensor& grad, const Tensor& similarity, const OptionalTensor& a_lengths,
                const OptionalTensor& b_lengths, double open, double extend, double temperature, bool local) {
  Call call(similarity, "similarity");
  SoftParams params = params_of(call, similarity, a_lengths, b_lengths, open, extend, temperature, local);
  params.score_gradients = call.reals(grad, "grad", 1, "[B]");
  Call::require_shape(grad, "grad", {params.count()});
  Tensor gradient = call.empty({params.count(), params.height(), params.width()}, params.similarity.dtype);
  call.fill_bytes(gradient, 0);
  params.gradient = flattened({strided(gradient)});
  const Tensor weights = call.empty({gradient.numel() + params.count()}, DType::kFloat64);
  params.prefixes = static_cast<double*>(weights.data_ptr());
  params.totals = params.prefixes + gradient.numel();
  for (const Sweep sweep : {Sweep::kPrefixes, Sweep::kSuffixes}) {
    params.sweep = sweep;
    soft_sweep(params, call);
  }
  raise_fault(call, kPlainNames, {params.height(), params.width()});
  return gradient;
}

}  // namespace
}  // namespace torchext::align

TORCHEXT_OPERATORS(
    {"_soft_score_forward(Tensor similarity, Tensor? a_lengths, Tensor? b_lengths, float gap_open, "
     "float gap_extend, float temperature, bool local) -> Tensor",
     TORCH_BOX(&torchext::align::forward)},
    {"_soft_score_backward(Tensor grad, Tensor similarity, Tensor? a_lengths, Tensor? b_lengths, "
     "float gap_open, float gap_extend, float temperature, bool local) -> Tensor",
     TORCH_BOX(&torchext::align::backward)})
