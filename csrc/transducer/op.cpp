// The transducer losses, from logits and from a joiner's inputs.
//
// Both forward operators return the loss, then each node's Node, [T, B, U + 1, 4], and its durations'
// gradient, [T, B, U + 1, D]. Those two have no frames unless a gradient is wanted.
#include <algorithm>

#include "core/batch_arguments.h"
#include "core/constants.h"
#include "transducer/joint/joint.h"
#include "transducer/rows.h"

namespace torchext::transducer {
namespace {

using Forward = std::tuple<Tensor, Tensor, Tensor>;
using Durations = std::vector<int64_t>;

constexpr int64_t kNodeFields = sizeof(Node<float>) / sizeof(float);
constexpr int64_t kMostClasses = int64_t{1} << 30;  // and hidden units

// `owner` names the argument that has the classes.
Lattices lattices_of(const Call& call, int64_t items, int64_t frames, int64_t positions, int64_t classes,
                     const char* owner, DType dtype, const Tensor& targets, const Durations& durations,
                     int64_t blank) {
  const int64_t count = std::ssize(durations);
  require(count <= kMostDurations, "durations: expected at most ", kMostDurations, ", got ", count);
  require(classes > count, owner, ": expected at least ", count + 1, " classes, for the blank",
          count > 0 ? " and the durations" : "", ", got ", classes);
  require(classes <= kMostClasses, owner, ": expected at most 2^30 classes, got ", classes);
  const int64_t tokens = classes - count;
  require(blank >= -tokens && blank < tokens, "blank: expected a token class, from ", -tokens, " to ",
          tokens - 1, ", got ", blank);
  const double nodes = static_cast<double>(larger<int64_t>(items, 1)) *
                       static_cast<double>(larger<int64_t>(frames, 1)) * static_cast<double>(positions);
  require(nodes < 0x1p31, "the batch is too large: expected B * T * (U + 1) below 2^31, got ", items, " * ",
          frames, " * ", positions);

  Lattices lattices;
  lattices.items = static_cast<int32_t>(items);
  lattices.frames = static_cast<int32_t>(frames);
  lattices.positions = static_cast<int32_t>(positions);
  lattices.tokens = static_cast<int32_t>(tokens);
  lattices.blank = static_cast<int32_t>(blank < 0 ? blank + tokens : blank);
  lattices.duration_count = static_cast<int32_t>(count);
  lattices.float64 = dtype == DType::kFloat64;
  lattices.targets = call.indices(targets, "targets", 2, "[B, U]");
  Call::require_shape(targets, "targets", {items, targets.size(1)});
  return lattices;
}

PathOptions path_options(const Durations& durations, double sigma, double fastemit, double delay_penalty,
                         bool zero_infinity, int64_t reduction) {
  require(sigma >= 0 && sigma < kInfinity, "sigma: expected a finite number of 0 or more, got ", sigma);
  require(fastemit >= 0 && fastemit < kInfinity, "fastemit: expected a finite number of 0 or more, got ",
          fastemit);
  require_finite(delay_penalty, "delay_penalty");
  PathOptions options{{},
                      sigma,
                      fastemit,
                      delay_penalty,
                      zero_infinity,
                      enum_argument(reduction, Reduction::kMean, "reduction")};
  for (size_t k = 0; k < durations.size(); ++k) {
    require(in_range(durations[k], int64_t{1} << 31), "durations: expected values from 0 to 2^31 - 1, got ",
            durations[k]);
    options.durations[k] = static_cast<int32_t>(durations[k]);
  }
  return options;
}

void raise_fault(const Call& call, const Lattices& lattices, const char* frames_name) {
  const std::optional<Fault> fault = call.fault();
  if (!fault) return;
  const Item item{fault->item};
  if (fault->kind == kBadFrameCount) {
    fail(frames_name, ": expected 0 to ", lattices.frames, " frames, got ", fault->value, " for ", item);
  }
  if (fault->kind == kBadLabelCount) {
    fail("target_lengths: expected 0 to ",
         smaller<int64_t>(lattices.positions - 1, lattices.targets.sizes[1]),
         " labels, as targets has room for ", lattices.targets.sizes[1], " and the scores for ",
         lattices.positions - 1, ", got ", fault->value, " for ", item);
  }
  fail("targets: expected labels from 0 to ", lattices.tokens - 1, " other than the blank, ", lattices.blank,
       ", got ", fault->value, " at position ", fault->position, " of ", item);
}

// fill(lattices) summarises every node.
template <class Fill>
Forward forward(Call& call, Lattices lattices, const Tensor& frame_counts, const char* frames_name,
                const Tensor& label_counts, const PathOptions& options, bool want_gradient,
                const Fill& fill) {
  const Indices frames = call.indices(frame_counts, frames_name, 1, "[B]");
  const Indices labels = call.indices(label_counts, "target_lengths", 1, "[B]");
  Call::require_shape(frame_counts, frames_name, {lattices.items});
  Call::require_shape(label_counts, "target_lengths", {lattices.items});
  lattices.lengths = call.allocate<Lengths>(lattices.items);
  measure(lattices, frames, labels, call.fault_log(), call.queue());
  raise_fault(call, lattices, frames_name);

  const DType dtype = lattices.float64 ? DType::kFloat64 : DType::kFloat32;
  const auto table = [&](int64_t rows, int64_t fields) {
    return call.empty({rows, lattices.items, lattices.positions, fields}, dtype);
  };
  const Tensor nodes = table(lattices.frames, kNodeFields);
  const Tensor duration_values = table(lattices.frames, lattices.duration_count);
  lattices.nodes = nodes.data_ptr();
  lattices.duration_values = duration_values.data_ptr();
  fill(lattices);
  const Tensor loss =
      options.reduction == Reduction::kNone ? call.empty({lattices.items}, dtype) : call.empty({}, dtype);
  sum_paths(call, lattices, options, want_gradient, {strided(loss)});
  if (want_gradient) return {loss, nodes, duration_values};
  return {loss, table(0, kNodeFields), table(0, lattices.duration_count)};
}

// Gives the lattices what the forward pass left.
Incoming resume(const Call& call, Lattices& lattices, const Tensor& grad, const Tensor& nodes,
                const Tensor& duration_values, int64_t reduction) {
  const auto data_of = [&](const Tensor& table, const char* name, int64_t fields) {
    call.require_dtype(table, name, lattices.float64 ? DType::kFloat64 : DType::kFloat32);
    Call::require_shape(table, name, {lattices.frames, lattices.items, lattices.positions, fields});
    require(
        table.is_contiguous() && reinterpret_cast<uintptr_t>(table.data_ptr()) % alignof(Node<float>) == 0,
        name, ": expected a contiguous and aligned tensor");
    return table.data_ptr();
  };
  lattices.nodes = data_of(nodes, "nodes", kNodeFields);
  lattices.duration_values = data_of(duration_values, "duration_values", lattices.duration_count);
  call.require_floating(grad, "grad");
  if (grad.dim() != 0) Call::require_shape(grad, "grad", {lattices.items});
  const bool mean = enum_argument(reduction, Reduction::kMean, "reduction") == Reduction::kMean;
  return {{strided(grad)}, mean ? 1.0 / larger(lattices.items, 1) : 1.0};
}

std::pair<Lattices, Rows> view_logits(const Call& call, const Tensor& logits, const Tensor& targets,
                                      const Durations& durations, int64_t blank) {
  call.require_floating(logits, "logits");
  Call::require_rank(logits, "logits", 4, "[B, T, U + 1, V]");
  require(logits.size(2) > 0, "logits: expected shape [B, T, U + 1, V], got ", shape_text(logits));
  const Lattices lattices = lattices_of(call, logits.size(0), logits.size(1), logits.size(2), logits.size(3),
                                        "logits", dtype_of(logits), targets, durations, blank);
  Rows rows{logits.data_ptr(), dtype_of(logits), {}, lattices.size(), {}, false};
  std::ranges::copy(logits.strides(), rows.strides);
  return {lattices, rows};
}

Forward logits_forward(const Tensor& logits, const Tensor& targets, const Tensor& logit_lengths,
                       const Tensor& target_lengths, const Durations& durations, int64_t blank, double sigma,
                       double fastemit, double delay_penalty, bool zero_infinity, int64_t reduction,
                       bool want_gradient, bool normalise, double clamp) {
  Call call(logits, "logits");
  require(!std::isnan(clamp), "clamp: expected a number, got nan");
  auto view = view_logits(call, logits, targets, durations, blank);
  view.first.normalise = normalise;
  return forward(call, view.first, logit_lengths, "logit_lengths", target_lengths,
                 path_options(durations, sigma, fastemit, delay_penalty, zero_infinity, reduction),
                 want_gradient,
                 [&](const Lattices& lattices) { summarise(lattices, view.second, call.queue()); });
}

Tensor logits_backward(const Tensor& grad, const Tensor& logits, const Tensor& targets, const Tensor& nodes,
                       const Tensor& duration_values, const Durations& durations, int64_t blank,
                       int64_t reduction, double clamp) {
  const Call call(logits, "logits");
  auto [lattices, rows] = view_logits(call, logits, targets, durations, blank);
  const Incoming incoming = resume(call, lattices, grad, nodes, duration_values, reduction);
  const Tensor result =
      call.empty({lattices.items, lattices.frames, lattices.positions, lattices.classes()}, rows.dtype);
  differentiate(lattices, rows,
                {result.data_ptr(), rows.dtype, lattices.classes(), incoming, clamp > 0 ? clamp : kInfinity},
                call.queue());
  return result;
}

Joiner view_joiner(const Call& call, const Tensor& encoded, const Tensor& predicted, const Tensor& weight,
                   const OptionalTensor& bias, const OptionalTensor& seed, int64_t activation,
                   double dropout) {
  Joiner joiner{call.reals(encoded, "encoded", 3, "[B, T, J]"),
                call.reals(predicted, "predicted", 3, "[B, U + 1, J]"),
                call.reals(weight, "weight", 2, "[V, J]"),
                call.reals(bias, "bias", 1, "[V]"),
                enum_argument(activation, Activation::kRelu, "activation"),
                dropout};
  const int64_t size = encoded.size(2);
  require(size <= kMostClasses, "encoded: expected at most 2^30 units, got ", size);
  call.require_dtype(predicted, "predicted", joiner.encoded.dtype);
  call.require_dtype(weight, "weight", joiner.encoded.dtype);
  Call::require_shape(predicted, "predicted", {encoded.size(0), larger<int64_t>(predicted.size(1), 1), size});
  Call::require_shape(weight, "weight", {weight.size(0), size});
  if (bias) {
    call.require_dtype(*bias, "bias", joiner.encoded.dtype);
    Call::require_shape(*bias, "bias", {weight.size(0)});
  }
  require(dropout >= 0 && dropout <= 1, "dropout: expected a probability, from 0 to 1, got ", dropout);
  require(seed.has_value() == (dropout > 0), "seed: expected one if, and only if, there is dropout");
  if (seed) {
    Call::require_shape(*seed, "seed", {});
    joiner.seed = call.array<const int64_t>(*seed, "seed").data;
  }
  return joiner;
}

Lattices lattices_of(const Call& call, const Joiner& joiner, const Tensor& targets,
                     const Durations& durations, int64_t blank) {
  return lattices_of(call, joiner.encoded.sizes[0], joiner.encoded.sizes[1], joiner.predicted.sizes[1],
                     joiner.weight.sizes[0], "weight", joiner.encoded.dtype, targets, durations, blank);
}

Forward joint_forward(const Tensor& encoded, const Tensor& predicted, const Tensor& weight,
                      const OptionalTensor& bias, const Tensor& targets, const Tensor& encoded_lengths,
                      const Tensor& target_lengths, const OptionalTensor& seed, const Durations& durations,
                      int64_t blank, double sigma, double fastemit, double delay_penalty, bool zero_infinity,
                      int64_t reduction, bool want_gradient, int64_t activation, double dropout,
                      double skip_below) {
  Call call(encoded, "encoded");
  require(skip_below >= 0, "skip_below: expected a mass of 0 or more, got ", skip_below);
  const Joiner joiner = view_joiner(call, encoded, predicted, weight, bias, seed, activation, dropout);
  const Lattices shape = lattices_of(call, joiner, targets, durations, blank);
  return forward(call, shape, encoded_lengths, "encoded_lengths", target_lengths,
                 path_options(durations, sigma, fastemit, delay_penalty, zero_infinity, reduction),
                 want_gradient, [&](const Lattices& lattices) { summarise(call, lattices, joiner); });
}

// The gradients of encoded, predicted, weight and bias. Those that are not wanted have no rows.
std::tuple<Tensor, Tensor, Tensor, Tensor> joint_backward(
    const Tensor& grad, const Tensor& encoded, const Tensor& predicted, const Tensor& weight,
    const OptionalTensor& bias, const Tensor& targets, const OptionalTensor& seed, const Tensor& nodes,
    const Tensor& duration_values, const Durations& durations, int64_t blank, int64_t reduction,
    int64_t activation, double dropout, double skip_below, bool want_inputs, bool want_parameters) {
  Call call(encoded, "encoded");
  const Joiner joiner = view_joiner(call, encoded, predicted, weight, bias, seed, activation, dropout);
  Lattices lattices = lattices_of(call, joiner, targets, durations, blank);
  const Incoming incoming = resume(call, lattices, grad, nodes, duration_values, reduction);
  const DType dtype = joiner.encoded.dtype;
  const int64_t size = joiner.encoded.sizes[2];
  const int64_t items = want_inputs ? lattices.items : 0;
  const int64_t classes = want_parameters ? lattices.classes() : 0;
  const Tensor results[] = {call.empty({items, lattices.frames, size}, dtype),
                            call.empty({items, lattices.positions, size}, dtype),
                            call.empty({classes, size}, dtype), call.empty({bias ? classes : 0}, dtype)};
  if (lattices.size() == 0) {
    for (const Tensor& result : results) call.fill_bytes(result, 0);
  } else {
    const auto view = [&](int which, bool wanted) {
      return wanted ? Reals{strided(results[which])} : Reals{};
    };
    differentiate(
        call, lattices, joiner, incoming, skip_below,
        {view(0, want_inputs), view(1, want_inputs), view(2, want_parameters), view(3, want_parameters)});
  }
  return {results[0], results[1], results[2], results[3]};
}

}  // namespace
}  // namespace torchext::transducer

TORCHEXT_CONSTANT(transducer_node_fields, torchext::transducer::kNodeFields);
TORCHEXT_CONSTANT(transducer_most_durations, torchext::transducer::kMostDurations);

TORCHEXT_OPERATORS(
    {"_transducer_forward(Tensor logits, Tensor targets, Tensor logit_lengths, Tensor target_lengths, "
     "int[] durations, int blank, float sigma, float fastemit, float delay_penalty, bool zero_infinity, "
     "int reduction, bool want_gradient, bool normalise, float clamp) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::transducer::logits_forward)},
    {"_transducer_backward(Tensor grad, Tensor logits, Tensor targets, Tensor nodes, Tensor duration_values, "
     "int[] durations, int blank, int reduction, float clamp) -> Tensor",
     TORCH_BOX(torchext::transducer::logits_backward)},
    {"_joint_forward(Tensor encoded, Tensor predicted, Tensor weight, Tensor? bias, Tensor targets, "
     "Tensor encoded_lengths, Tensor target_lengths, Tensor? seed, int[] durations, int blank, float sigma, "
     "float fastemit, float delay_penalty, bool zero_infinity, int reduction, bool want_gradient, "
     "int activation, float dropout, float skip_below) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::transducer::joint_forward)},
    {"_joint_backward(Tensor grad, Tensor encoded, Tensor predicted, Tensor weight, Tensor? bias, "
     "Tensor targets, Tensor? seed, Tensor nodes, Tensor duration_values, int[] durations, int blank, "
     "int reduction, int activation, float dropout, float skip_below, bool want_inputs, "
     "bool want_parameters) -> (Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(torchext::transducer::joint_backward)})
