// How kernels see tensors.
#pragma once

#include <concepts>

#include "core/dtype.h"

namespace torchext {

struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  TORCHEXT_HD int32_t size() const { return end - begin; }
};

// A flat array for indices that come from data. Outside it a read gives the fallback and a write does
// nothing, so damaged input cannot reach other memory and -1 can stand for "none".
template <class T>
struct Array {
  using Value = std::remove_const_t<T>;

  T* data = nullptr;
  int32_t size = 0;

  TORCHEXT_HD bool has(int32_t index) const {
    return static_cast<uint32_t>(index) < static_cast<uint32_t>(size);
  }
  TORCHEXT_HD Value get(int32_t index, const Value& fallback) const {
    if (has(index)) return data[index];
    return fallback;
  }
  TORCHEXT_HD Value operator[](int32_t index) const { return get(index, Value{}); }
  TORCHEXT_HD void set(int32_t index, const Value& value) const {
    if (has(index)) data[index] = value;
  }
  template <std::same_as<const Value> Const>
  TORCHEXT_HD operator Array<Const>() const {
    return {data, size};
  }
};

// Consecutive lists that share one array of `total` entries. List i ends at ends[i].
struct Lists {
  Array<const int32_t> ends;
  int32_t total = 0;

  // The entries of lists first..last, both included.
  TORCHEXT_HD Range span(int32_t first, int32_t last) const {
    if (!ends.has(first)) return {};
    const int32_t begin = clamped(ends[first - 1], 0, total);
    return {begin, clamped(ends[last], begin, total)};
  }
  TORCHEXT_HD Range operator[](int32_t index) const { return span(index, index); }

  // The list that holds an entry.
  TORCHEXT_HD int32_t find(int32_t entry) const {
    int32_t low = 0;
    for (int32_t count = ends.size; count > 1;) {
      const int32_t half = count / 2;
      if (ends.data[low + half - 1] <= entry) low += half;
      count -= half;
    }
    return low;
  }
};

// A strided tensor of up to three dimensions whose dtype is known only at run time. Sparse and small
// accesses go through it, which keeps kernels from multiplying by dtype. Indices are not checked.
struct Strided {
  void* data = nullptr;
  DType dtype = DType::kOther;
  bool given = false;  // false for an optional argument that was left out
  int64_t sizes[3] = {};
  int64_t strides[3] = {};

  TORCHEXT_HD int64_t elements() const { return sizes[0] * sizes[1] * sizes[2]; }
  TORCHEXT_HD int64_t offset(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return (i * strides[0]) + (j * strides[1]) + (k * strides[2]);
  }
  template <class T>
  TORCHEXT_HD T* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + offset(i, j, k);
  }
};

struct Reals : Strided {
  TORCHEXT_HD double operator()(int64_t i, int64_t j = 0, int64_t k = 0) const {
    if (dtype == DType::kFloat32) return *at<float>(i, j, k);
    if (dtype == DType::kFloat64) return *at<double>(i, j, k);
    if (dtype == DType::kBFloat16) return static_cast<float>(*at<BFloat16>(i, j, k));
    return static_cast<float>(*at<Half>(i, j, k));
  }
  TORCHEXT_HD void set(int64_t i, double value) const {
    if (dtype == DType::kFloat32) {
      *at<float>(i) = static_cast<float>(value);
    } else if (dtype == DType::kFloat64) {
      *at<double>(i) = value;
    } else if (dtype == DType::kBFloat16) {
      *at<BFloat16>(i) = static_cast<float>(value);
    } else {
      *at<Half>(i) = static_cast<float>(value);
    }
  }
};

struct Indices : Strided {
  TORCHEXT_HD int64_t operator()(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return dtype == DType::kInt64 ? *at<int64_t>(i, j, k) : *at<int32_t>(i, j, k);
  }
};

}  // namespace torchext
