// A few neighbouring elements of a row, which one step moves together on either device.
#pragma once

#include "core/views.h"

#ifdef __CUDACC__
#include "parallel/lanes.cuh"
#endif

namespace torchext {

constexpr int kRun = 4;

// Whether each row is whole, aligned runs.
template <class T>
bool in_runs(const Strided& view) {
  const auto steps = [&](int i) { return view.sizes[i] == 1 || view.strides[i] % kRun == 0; };
  return view.strides[2] == 1 && view.sizes[2] % kRun == 0 && steps(0) && steps(1) &&
         reinterpret_cast<uintptr_t>(view.data) % (kRun * sizeof(T)) == 0;
}

// Neighbouring elements of a row. `left` counts the row's elements from `at` on, and may be any number:
// those beyond the row are neither read nor written, and hold 0. kWhole promises a run inside a view that is
// in_runs().
template <class T, bool kWhole = false>
struct Run {
#ifdef __CUDACC__
  using Values = Lanes<T, kRun>;
  Values values;

  TORCHEXT_DEVICE static uint32_t bits(int64_t left) {
    return low_bits(static_cast<int>(clamped<int64_t>(left, 0, kRun)));
  }
  TORCHEXT_DEVICE void load(const T* at, int64_t stride, int64_t left) {
    if (kWhole || (left >= kRun && Values::fits(at, stride))) {
      values.load(at);
    } else if (left > 0) {
      values.gather(at, stride, bits(left));
    }
  }
  TORCHEXT_DEVICE static void store(T* at, int64_t stride, int64_t left, const Wide<T> (&from)[kRun]) {
    if (kWhole || (left >= kRun && Values::fits(at, stride))) {
      Values::rounded(from).store(at);
    } else {
      TORCHEXT_UNROLL
      for (int e = 0; e < kRun; ++e) {
        if (e < left) at[e * stride] = from[e];
      }
    }
  }
#else
  Wide<T> values[kRun] = {};

  void load(const T* at, int64_t stride, int64_t left) {
    if (left >= kRun && stride == 1) {
      for (int e = 0; e < kRun; ++e) values[e] = at[e];
    } else {
      for (int e = 0; e < smaller<int64_t>(left, kRun); ++e) values[e] = at[e * stride];
    }
  }
  static void store(T* at, int64_t stride, int64_t left, const Wide<T> (&from)[kRun]) {
    if (left >= kRun && stride == 1) {
      for (int e = 0; e < kRun; ++e) at[e] = from[e];
    } else {
      for (int e = 0; e < smaller<int64_t>(left, kRun); ++e) at[e * stride] = from[e];
    }
  }
#endif
  TORCHEXT_DEVICE Wide<T> operator[](int e) const { return values[e]; }
};

#ifdef __CUDACC__
constexpr int kRunTeamsBlock = 256;

// A Team for each of `count` rows: about eight runs for each thread, or fewer where that would leave the GPU
// idle.
inline Grid teams_for_runs(int64_t count, int64_t width) {
  constexpr int64_t kBusyThreads = int64_t{1} << 17;
  const int64_t runs = divide_up(width, kRun);
  int threads = 1;
  for (; threads < kRunTeamsBlock; threads *= 2) {
    const bool spread = threads < 8 || count * threads < kBusyThreads;
    if ((spread ? threads : 8 * threads) >= runs) break;
  }
  const int teams = kRunTeamsBlock / threads;
  return {all_blocks(divide_up(count, teams)), threads, 0, teams};
}
#endif

}  // namespace torchext
