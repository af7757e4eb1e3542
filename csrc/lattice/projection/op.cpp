#include "core/constants.h"
#include "lattice/arguments.h"
#include "lattice/projection/projection.h"

namespace torchext::lattice {
namespace {

constexpr int64_t kSpanWords = Entries::kParts * sizeof(Range) / sizeof(int32_t);

Layer view_layer(const Call& call, const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias) {
  const Layer layer{call.reals(hidden, "scores.hidden", 3, "[B, T, D]"),
                    call.reals(weight, "scores.weight", 2, "[V, D]"),
                    call.reals(bias, "scores.bias", 1, "[V]")};
  if (layer.width() != layer.hidden.sizes[2]) {
    fail("scores.weight: expected shape [V, ", layer.hidden.sizes[2], "], as wide as scores.hidden, got ",
         shape_text(weight));
  }
  call.require_dtype(weight, "scores.weight", layer.hidden.dtype);
  if (bias) {
    Call::require_shape(*bias, "scores.bias", {layer.pdfs()});
    call.require_dtype(*bias, "scores.bias", layer.hidden.dtype);
  }
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  require(layer.hidden.sizes[1] <= kMost / kSpanWords / larger<int64_t>(layer.hidden.sizes[0], 1),
          "scores.hidden: expected B * T below 2^29, got shape ", shape_text(hidden));
  require(layer.pdfs() < kMost && layer.width() < kMost,
          "scores.weight: expected V and D below 2^31 - 1, got shape ", shape_text(weight));
  return layer;
}

Entries view_entries(const Call& call, const Layer& layer, int64_t count, const Tensor& places,
                     const Tensor& spans) {
  Call::require_shape(places, "places", {2, count});
  Call::require_shape(spans, "spans", {layer.hidden.sizes[0], layer.hidden.sizes[1], kSpanWords});
  int32_t* rows = call.array<int32_t>(places, "places").data;
  const auto size = static_cast<int32_t>(count);
  return {{rows, size},
          {rows + size, size},
          {reinterpret_cast<Range*>(call.array<int32_t>(spans, "spans").data),
           static_cast<int32_t>(layer.rows() * Entries::kParts)}};
}

// Returns the entries' scores, then the entries for the backward operator.
std::tuple<Tensor, Tensor, Tensor> project_forward(const Tensor& hidden, const Tensor& weight,
                                                   const OptionalTensor& bias, const TensorList& lattices,
                                                   const TensorList& numerators,
                                                   const OptionalTensor& target_pdfs) {
  Call call(hidden, "scores.hidden");
  const Layer layer = view_layer(call, hidden, weight, bias);
  const int64_t sizes[3] = {layer.hidden.sizes[0], layer.hidden.sizes[1], layer.pdfs()};
  const Batch batch = view_batch(call, lattices, "lattices");
  require_fit(batch, sizes, "scores");
  const Batch numerator_batch = view_numerators(call, numerators, batch);
  if (!numerators.empty()) require_fit(numerator_batch, sizes, "scores");
  const Indices targets = call.indices(target_pdfs, "targets", 2, "[B, T]");
  if (target_pdfs) require_fit(batch, {targets.sizes[0], targets.sizes[1], batch.pdf_count}, "targets");
  require(numerators.empty() || !target_pdfs, "targets: expected numerators or an alignment, got both");

  const int64_t count =
      int64_t{batch.totals[kCells]} + (target_pdfs ? batch.totals[kFrames] : numerator_batch.totals[kCells]);
  Workspace::array_size(2 * count);
  const Tensor scores = call.empty({count}, widened(layer.hidden.dtype));
  const Tensor places = call.empty({2, count}, DType::kInt32);
  const Tensor spans = call.empty({sizes[0], sizes[1], kSpanWords}, DType::kInt32);
  call.fill_bytes(spans, 0);
  const Entries entries = view_entries(call, layer, count, places, spans);
  list_entries(call, batch, numerator_batch, targets, sizes[1], entries);
  project(call, layer, entries, scores.data_ptr());
  return {scores, places, spans};
}

// A gradient that is not wanted is empty.
std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& hidden, const Tensor& weight,
                                            const OptionalTensor& bias, const Tensor& places,
                                            const Tensor& spans, bool want_hidden, bool want_weight,
                                            bool want_bias) {
  Call call(hidden, "scores.hidden");
  const Layer layer = view_layer(call, hidden, weight, bias);
  const DType dtype = layer.hidden.dtype;
  call.require_dtype(grad, "grad", widened(dtype));
  require(grad.dim() == 1 && grad.is_contiguous(), "grad: expected a contiguous vector, got shape ",
          shape_text(grad));
  const Entries entries = view_entries(call, layer, grad.size(0), places, spans);
  const Tensor grad_hidden = want_hidden ? call.empty(layer.hidden.sizes, dtype) : call.empty({0}, dtype);
  const Tensor grad_weight =
      want_weight ? call.empty({layer.pdfs(), layer.width()}, dtype) : call.empty({0}, dtype);
  const Tensor grad_bias = call.empty({want_bias ? layer.pdfs() : 0}, dtype);
  const auto view = [](const Tensor& tensor, bool wanted) {
    return wanted ? Reals{strided(tensor)} : Reals{};
  };
  project_backward(
      call, layer, entries, grad.data_ptr(),
      {view(grad_hidden, want_hidden), view(grad_weight, want_weight), view(grad_bias, want_bias)});
  return {grad_hidden, grad_weight, grad_bias};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_CONSTANT(lattice_span_words, torchext::lattice::kSpanWords);

TORCHEXT_OPERATORS({"_lattice_project_forward(Tensor hidden, Tensor weight, Tensor? bias, Tensor[] lattices, "
                    "Tensor[] numerators, Tensor? target_pdfs) -> (Tensor, Tensor, Tensor)",
                    TORCH_BOX(torchext::lattice::project_forward)},
                   {"_lattice_project_backward(Tensor grad, Tensor hidden, Tensor weight, Tensor? bias, "
                    "Tensor places, Tensor spans, bool want_hidden, bool want_weight, bool want_bias) "
                    "-> (Tensor, Tensor, Tensor)",
                    TORCH_BOX(torchext::lattice::backward)})
