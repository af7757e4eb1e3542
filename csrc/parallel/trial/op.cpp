// The toolbox as torch.ops.torchext_toolbox, for its tests alone.
#include "core/binding.h"
#include "parallel/algorithms.h"
#include "parallel/trial/trial.h"

namespace torchext::trial {
namespace {

using TwoTensors = std::tuple<Tensor, Tensor>;

template <class T>
Tensor copy_of(const Call& call, Array<T> array, DType dtype) {
  Tensor tensor = call.empty({array.size}, dtype);
  backend::copy_bytes(tensor.data_ptr(), array.data, array.size * sizeof(T), call.queue());
  return tensor;
}

template <class T>
Array<T> bits_of(const Call& call, const Tensor& tensor) {
  const auto array = call.array<std::make_signed_t<T>>(tensor, "values");
  return {reinterpret_cast<T*>(array.data), array.size};
}

void scan_(const Tensor& values) {
  Call call(values, "values");
  if (dtype_of(values) == DType::kInt64) {
    scan(call, call.array<int64_t>(values, "values"));
  } else {
    scan(call, call.array<int32_t>(values, "values"));
  }
}

int64_t lists_of_(const Tensor& sizes) {
  Call call(sizes, "sizes");
  return lists_of(call, call.array<int32_t>(sizes, "sizes")).total;
}

TwoTensors sort(const Tensor& keys, int64_t bits, const OptionalTensor& values) {
  Call call(keys, "keys");
  if (values) Call::require_shape(*values, "values", {keys.numel()});
  const auto given = values ? call.array<const int32_t>(*values, "values") : Array<const int32_t>{};
  const auto run = [&](auto array) -> TwoTensors {
    const auto sorted = stable_sort(call, array, static_cast<int>(bits), given);
    return {copy_of(call, sorted.keys, dtype_of(keys)), copy_of(call, sorted.values, DType::kInt32)};
  };
  return dtype_of(keys) == DType::kInt64 ? run(bits_of<uint64_t>(call, keys))
                                         : run(bits_of<uint32_t>(call, keys));
}

TwoTensors group(const Tensor& keys, int64_t groups) {
  Call call(keys, "keys");
  const Grouping grouping = group_by(call, call.indices(keys, "keys", 1, "[N]"), groups);
  return {copy_of(call, grouping.lists.ends, DType::kInt32), copy_of(call, grouping.members, DType::kInt32)};
}

TwoTensors keep(const Tensor& flags, bool padded) {
  Call call(flags, "flags");
  const Kept kept = (padded ? compact_padded : compact)(call, call.array<const bool>(flags, "flags"));
  return {copy_of(call, kept.new_of_old, DType::kInt32), copy_of(call, kept.old_of_new, DType::kInt32)};
}

Tensor sums(const Tensor& keys, const Tensor& values, int64_t groups) {
  Call call(keys, "keys");
  Tensor out = call.empty({3, groups}, DType::kInt64);
  sum_by_key(call, call.indices(keys, "keys", 1, "[N]"), call.array<const int64_t>(values, "values"),
             call.array<int64_t>(out, "sums"));
  return out;
}

void update_(const Tensor& words, const Tensor& values) {
  Call call(words, "words");
  Call::require_shape(words, "words", {3});
  const auto run = [&]<class T>(T) {
    update_words(call, call.array<const T>(values, "values"), call.array<T>(words, "words"));
  };
  switch (dtype_of(words)) {
    case DType::kInt32:
      return run(int32_t{});
    case DType::kInt64:
      return run(int64_t{});
    case DType::kFloat32:
      return run(float{});
    default:
      return run(double{});
  }
}

const Operator kOperators[] = {
    {"scan_(Tensor(a!) values) -> ()", TORCH_BOX(scan_)},
    {"lists_of_(Tensor(a!) sizes) -> int", TORCH_BOX(lists_of_)},
    {"stable_sort(Tensor keys, int bits, Tensor? values) -> (Tensor, Tensor)", TORCH_BOX(sort)},
    {"group_by(Tensor keys, int groups) -> (Tensor, Tensor)", TORCH_BOX(group)},
    {"compact(Tensor flags, bool padded) -> (Tensor, Tensor)", TORCH_BOX(keep)},
    {"sums(Tensor keys, Tensor values, int groups) -> Tensor", TORCH_BOX(sums)},
    {"update_(Tensor(a!) words, Tensor values) -> ()", TORCH_BOX(update_)}};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchext_toolbox, library) {
  if (backend::is_cuda()) return;
  for (const auto& entry : kOperators) library.def(entry.schema);
}
STABLE_TORCH_LIBRARY_IMPL(torchext_toolbox, CPU, library) {
  if (!backend::is_cuda()) implement<kOperators>(library);
}
STABLE_TORCH_LIBRARY_IMPL(torchext_toolbox, CUDA, library) {
  if (backend::is_cuda()) implement<kOperators>(library);
}

}  // namespace torchext::trial
