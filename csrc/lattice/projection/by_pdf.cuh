// The weight's gradient sums the entries in order of their pdf. A few pdfs own most of them, so that list is
// cut into equal windows, whatever the pdfs. The bias is one more slice of columns.
#pragma once

#include "lattice/projection/packets.cuh"

namespace torchext::lattice::projection {

constexpr int kWindow = 1024;
// The packets in a slice. All blocks work on one slice of the hidden values, which then stays in L2.
constexpr int kLanes = 16;

template <class Real>
struct alignas(16) Term {
  const uint4* hidden;  // its row, or zeros if it does not count: 0 times a NaN there would spread
  Real value;
  int32_t completes;  // the pdf whose last entry it is, or -1
};

template <class T>
struct PdfSums {
  int packets;
  const Term<Wide<T>>* terms;
  uint32_t windows;
  int weight_slices;
  int slices;
  // [windows, slices, lanes]: the sum up to a window's first completed pdf, and that after its last.
  Unpacked<T>* heads;
  Unpacked<T>* tails;
  Result<T> weight;
  Result<T> bias;
};

// A block takes a slice of a window, and each kLanes of its threads a stretch of that. Whoever sees all of a
// pdf writes it: those threads, or else the block, or else finish_pdfs.
template <class T>
__global__ void __launch_bounds__(kThreads, 3) by_pdf_kernel(const __grid_constant__ PdfSums<T> p) {
  using Real = Wide<T>;
  constexpr int kSize = Packet<T>::kSize;
  constexpr int kStretches = kThreads / kLanes;
  constexpr int kStretch = kWindow / kStretches;
  constexpr int kInFlight = 8;
  __shared__ Term<Real> terms[kWindow];
  __shared__ Unpacked<T> heads[kStretches][kLanes];
  __shared__ Unpacked<T> tails[kStretches][kLanes];
  __shared__ int32_t head_pdfs[kStretches];

  const int64_t window = blockIdx.x % p.windows;
  const auto slice = static_cast<int>(blockIdx.x / p.windows);
  const auto thread = static_cast<int>(threadIdx.x);
  for (int i = thread; i < kWindow; i += kThreads) terms[i] = p.terms[(window * kWindow) + i];
  __syncthreads();

  const bool of_weight = slice < p.weight_slices;
  const Result<T> result = of_weight ? p.weight : p.bias;
  const int first_packet = of_weight ? slice * kLanes : 0;
  const int stretch = thread / kLanes;
  const int lane = thread % kLanes;
  Unpacked<T> sum{};
  int32_t head_pdf = -1;
  const auto complete = [&](int32_t pdf) {
    if (pdf < 0) return;
    if (head_pdf < 0) {
      head_pdf = pdf;
      heads[stretch][lane] = sum;
    } else {
      result.set(pdf, int64_t{first_packet + lane} * kSize, sum);
    }
    sum = {};
  };
  const Term<Real>* own = terms + (stretch * kStretch);
  if (of_weight) {
    // Lanes beyond the width repeat the last packet, and their sums are dropped.
    const auto packet = static_cast<uint32_t>(smaller(first_packet + lane, p.packets - 1));
#pragma unroll 1
    for (int next = 0; next < kStretch; next += kInFlight) {
      uint4 hidden[kInFlight];
      Real values[kInFlight];
      int32_t all = -1;
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const Term<Real> term = own[next + j];
        values[j] = term.value;
        all &= term.completes;
        hidden[j] = __ldg(term.hidden + packet);
      }
      if (__all_sync(kAllLanes, all < 0)) {
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) sum.add(values[j], hidden[j]);
      } else {
#pragma unroll
        for (int j = 0; j < kInFlight; ++j) {
          sum.add(values[j], hidden[j]);
          complete(own[next + j].completes);
        }
      }
    }
  } else {
#pragma unroll 4
    for (int next = 0; next < kStretch; ++next) {
      sum.values[0] += own[next].value;
      complete(own[next].completes);
    }
  }
  tails[stretch][lane] = sum;
  if (lane == 0) head_pdfs[stretch] = head_pdf;
  __syncthreads();

  if (thread >= kLanes * kSize) return;
  const int64_t place = (((window * p.slices) + slice) * kLanes) + (thread / kSize);
  Real carried = 0;
  bool first = true;
  for (int i = 0; i < kStretches; ++i) {
    if (head_pdfs[i] >= 0) {
      carried += heads[i][thread / kSize].values[thread % kSize];
      if (first) {
        p.heads[place].values[thread % kSize] = carried;
      } else {
        result.set(head_pdfs[i], (int64_t{first_packet} * kSize) + thread, carried);
      }
      carried = 0;
      first = false;
    }
    carried += tails[i][thread / kSize].values[thread % kSize];
  }
  p.tails[place].values[thread % kSize] = carried;
}

// The pdfs without entries, and the first that each window completes.
template <class T>
void finish_pdfs(const PdfSums<T>& p, const Lists& lists, Queue queue) {
  constexpr int kSize = Packet<T>::kSize;
  const int64_t across = int64_t{p.slices} * kLanes;
  for_each(
      TORCHEXT_LAMBDA(int64_t index) {
        const int64_t pdf = index / across;
        const int64_t packet = index % across;
        const Range own = lists[static_cast<int32_t>(pdf)];
        Unpacked<T> sum{};
        if (own.size() > 0) {
          const int32_t last = (own.end - 1) / kWindow;
          if (own.begin > last * kWindow) return;
          double totals[kSize] = {};
#pragma unroll 8
          for (int32_t window = own.begin / kWindow; window <= last; ++window) {
            const Unpacked<T> part = (window < last ? p.tails : p.heads)[(window * across) + packet];
            TORCHEXT_UNROLL
            for (int i = 0; i < kSize; ++i) totals[i] += part.values[i];
          }
          TORCHEXT_UNROLL
          for (int i = 0; i < kSize; ++i) sum.values[i] = static_cast<Wide<T>>(totals[i]);
        }
        const int64_t beyond = packet - (int64_t{p.weight_slices} * kLanes);
        (beyond < 0 ? p.weight : p.bias).set(pdf, (beyond < 0 ? packet : beyond) * kSize, sum);
      },
      lists.ends.size * across, queue);
}

template <class T>
void list_terms(const Layer& layer, const Entries& entries, const Grouping& groups, const Wide<T>* grad,
                Array<uint4> zeros, Array<Term<Wide<T>>> terms, Queue queue) {
  for_each(
      TORCHEXT_LAMBDA(int32_t place) {
        zeros.set(place, {});
        const int32_t entry = groups.members.get(place, -1);
        const int32_t row = entries.rows[entry];
        const int32_t pdf = entries.pdfs.get(entry, -1);
        const Wide<T> value = layer.has(row, pdf) ? grad[entry] : 0;
        const auto* hidden = static_cast<const T*>(layer.hidden.data);
        terms.set(place, {value == 0 ? zeros.data
                                     : reinterpret_cast<const uint4*>(hidden + layer.hidden_offset(row)),
                          value, groups.lists.ends[pdf] == place + 1 ? pdf : -1});
      },
      larger(terms.size, zeros.size), queue);
}

}  // namespace torchext::lattice::projection
