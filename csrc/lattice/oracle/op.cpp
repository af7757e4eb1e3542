#include "core/path_results.h"
#include "lattice/arguments.h"
#include "lattice/oracle/oracle.h"

namespace torchext::lattice {
namespace {

constexpr int64_t kMostReferenceWords = int64_t{1} << 30;

Tensor oracle_errors(const TensorList& lattices, const Tensor& references, const Tensor& reference_lengths) {
  Call call = begin_call({}, lattices);
  const Batch batch = view_batch(call, lattices, "lattices");
  const Tensor errors = call.empty({batch.items}, DType::kInt64);
  const OracleParams params{call.indices(references, "references", 2, "[B, U]"),
                            call.indices(reference_lengths, "reference_lengths", 1, "[B]"), call.fault_log(),
                            longs(errors)};
  const int64_t width = params.references.sizes[1];
  Call::require_shape(references, "references", {batch.items, width});
  Call::require_shape(reference_lengths, "reference_lengths", {batch.items});
  require(width <= kMostReferenceWords, "references: expected at most 2^30 words an item, got ", width);
  find_oracle_errors(call, batch, params);
  if (const auto fault = call.fault()) {
    fail("reference_lengths: expected 0 to ", width, ", got ", fault->value, " for ", Item{fault->item});
  }
  return errors;
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_oracle_errors(Tensor[] lattices, Tensor references, Tensor reference_lengths) -> Tensor",
     TORCH_BOX(torchext::lattice::oracle_errors)})
