// Each product reads a row of D for every entry, so caches set its speed. Lanes take the row's packets, and
// keep several rows in flight.
#include <cuda_fp16.h>

#include "lattice/projection/fork.cuh"
#include "lattice/projection/projection.h"
#include "parallel/pass.h"

namespace torchext::lattice {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
// In the two products by row, a lane loads so many packets of so many entries' weights at once.
constexpr int kPackets = 2;
constexpr int kAtOnce = 4;

// A packet's values, in the type that they are summed in.
template <class T>
struct alignas(16) Unpacked {
  using Real = Wide<T>;
  static constexpr int kSize = Packet<T>::kSize;
  Real values[kSize];

  TORCHEXT_DEVICE static Unpacked of(const uint4& bits) {
    Unpacked result;
    if constexpr (sizeof(T) == 2) {
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const uint32_t word = words[i / 2];
        if constexpr (std::is_same_v<T, BFloat16>) {
          result.values[i] = __uint_as_float(i % 2 == 0 ? word << 16U : word & 0xffff0000U);
        } else {
          const auto pair = __builtin_bit_cast(__half2_raw, word);
          result.values[i] = i % 2 == 0 ? __low2float(pair) : __high2float(pair);
        }
      }
    } else {
      memcpy(result.values, &bits, sizeof(bits));
    }
    return result;
  }

  TORCHEXT_DEVICE void add(Real scale, const uint4& bits) {
    const Unpacked other = of(bits);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += scale * other.values[i];
  }

  TORCHEXT_DEVICE uint4 packed() const {
    Packet<T> packet;
#pragma unroll
    for (int i = 0; i < kSize; ++i) packet.values[i] = static_cast<T>(values[i]);
    uint4 bits;
    memcpy(&bits, &packet, sizeof(bits));
    return bits;
  }
};

// A contiguous gradient. Columns beyond its width are dropped.
template <class T>
struct Result {
  T* data;
  int64_t width;

  TORCHEXT_DEVICE void set(int64_t row, int64_t column, Wide<T> value) const {
    if (column < width) data[(row * width) + column] = static_cast<T>(value);
  }
  TORCHEXT_DEVICE void set(int64_t row, int64_t column, const Unpacked<T>& sum) const {
    if (width % Packet<T>::kSize == 0) {
      if (column < width) *reinterpret_cast<uint4*>(data + (row * width) + column) = sum.packed();
    } else {
#pragma unroll
      for (int i = 0; i < Packet<T>::kSize; ++i) set(row, column + i, sum.values[i]);
    }
  }
};

TORCHEXT_DEVICE uint4 load_if(bool wanted, const uint4* from, const uint4& otherwise = {}) {
  uint4 bits = otherwise;
  if (wanted) bits = __ldg(from);
  return bits;
}

// A [B, T, D] view whose rows are whole, aligned packets: itself, or a copy that is padded with zeros.
template <class T>
Reals in_packets(Workspace& work, const Reals& view) {
  constexpr int kSize = Packet<T>::kSize;
  const auto whole = [&](int dim) { return view.sizes[dim] <= 1 || view.strides[dim] % kSize == 0; };
  if (view.strides[2] == 1 && view.sizes[2] % kSize == 0 && whole(0) && whole(1) &&
      reinterpret_cast<uintptr_t>(view.data) % sizeof(Packet<T>) == 0) {
    return view;
  }
  const int64_t frames = view.sizes[1];
  const int64_t packets = divide_up(view.sizes[2], kSize);
  auto* copy = work.allocate<Packet<T>>(view.sizes[0] * frames * packets);
  // Neighbouring threads read neighbouring elements of a transposed tensor.
  const bool transposed = view.strides[1] == 1;
  for_each(
      TORCHEXT_LAMBDA(int64_t index) {
        const int64_t item = index / (frames * packets);
        const int64_t rest = index % (frames * packets);
        const int64_t t = transposed ? rest % frames : rest / packets;
        const int64_t own = transposed ? rest / frames : rest % packets;
        Packet<T> packet;
        TORCHEXT_UNROLL
        for (int i = 0; i < kSize; ++i) {
          const int64_t column = (own * kSize) + i;
          packet.values[i] = column < view.sizes[2] ? *view.at<T>(item, t, column) : static_cast<T>(0.0F);
        }
        copy[(((item * frames) + t) * packets) + own] = packet;
      },
      view.sizes[0] * frames * packets, work.queue());
  Reals result = view;
  result.data = copy;
  result.strides[0] = frames * packets * kSize;
  result.strides[1] = packets * kSize;
  result.strides[2] = 1;
  return result;
}

template <class T>
Layer in_packets(Workspace& work, Layer layer, bool hidden, bool weight) {
  if (hidden) layer.hidden = in_packets<T>(work, layer.hidden);
  if (!weight) return layer;
  Reals& own = layer.weight;
  const Reals copy = in_packets<T>(
      work,
      {{own.data, own.dtype, true, {1, own.sizes[0], own.sizes[1]}, {0, own.strides[0], own.strides[1]}}});
  own.data = copy.data;
  own.strides[0] = copy.strides[1];
  return layer;
}

template <class T>
TORCHEXT_HD int packets_of(const Layer& layer) {
  return static_cast<int>(divide_up(layer.width(), Packet<T>::kSize));
}

// Adds up kCount values across the warp. The i-th of kCount equal runs of lanes gets the sum of the i-th.
template <int kCount, class Real>
TORCHEXT_DEVICE Real sum_each(Real (&values)[kCount]) {
  int distance = kWarpSize / 2;
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2, distance /= 2) {
    const bool upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const Real sent = upper ? values[i] : values[i + half];
      values[i] = (upper ? values[i + half] : values[i]) + exchange(sent, distance);
    }
  }
#pragma unroll
  for (int rest = kWarpSize / kCount / 2; rest > 0; rest /= 2) values[0] += exchange(values[0], rest);
  return values[0];
}

// A warp takes 32 entries. A row's hidden values stay in registers while its entries' weights pass by.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    scores_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Entries entries,
                  Wide<T>* scores) {
  using Real = Wide<T>;
  constexpr int kLinePackets = 128 / sizeof(uint4);
  const int lane = lane_index();
  const int packets = packets_of<T>(layer);
  const auto entry = static_cast<int32_t>((blockIdx.x * kThreads) + threadIdx.x);
  const int32_t pdf = entries.pdfs.get(entry, -1);
  const int32_t row = layer.has(entries.rows[entry], pdf) ? entries.rows[entry] : -1;
  const auto* own_hidden =
      static_cast<const T*>(layer.hidden.data) + (row < 0 ? 0 : layer.hidden_offset(row));
  const bool begins = __shfl_up_sync(kAllLanes, row, 1) != row || lane == 0;
  const uint32_t beginnings = __ballot_sync(kAllLanes, begins);
  for (int packet = 0; begins && row >= 0 && packet < packets; packet += kLinePackets) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<const uint4*>(own_hidden) + packet));
  }

  Real total = 0;
  for (int first = lane; first - lane < packets; first += kPackets * kWarpSize) {
    for (uint32_t left = beginnings; left != 0;) {
      const int begin = __ffs(static_cast<int>(left)) - 1;
      left &= left - 1;
      const int end = left == 0 ? kWarpSize : __ffs(static_cast<int>(left)) - 1;
      if (broadcast(row, begin) < 0) continue;
      const auto* from = reinterpret_cast<const uint4*>(broadcast(own_hidden, begin)) + first;
      Unpacked<T> hidden[kPackets];
#pragma unroll
      for (int k = 0; k < kPackets; ++k) {
        hidden[k] = Unpacked<T>::of(load_if(first + (k * kWarpSize) < packets, from + (k * kWarpSize)));
      }
#pragma unroll 1
      for (int next = begin; next < end; next += kAtOnce) {
        uint4 weights[kAtOnce][kPackets];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          from =
              reinterpret_cast<const uint4*>(layer.weight.at<T>(broadcast(pdf, smaller(next + j, end - 1))));
#pragma unroll
          for (int k = 0; k < kPackets; ++k) {
            weights[j][k] = load_if(first + (k * kWarpSize) < packets, from + first + (k * kWarpSize));
          }
        }
        Real sums[kAtOnce] = {};
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
          for (int k = 0; k < kPackets; ++k) {
            const auto weight = Unpacked<T>::of(weights[j][k]);
#pragma unroll
            for (int i = 0; i < Packet<T>::kSize; ++i) sums[j] += hidden[k].values[i] * weight.values[i];
          }
        }
        const Real sum = broadcast(sum_each(sums), ((lane - next) & (kAtOnce - 1)) * (kWarpSize / kAtOnce));
        if (lane >= next && lane < smaller(next + kAtOnce, end)) total += sum;
      }
    }
  }
  if (row >= 0 && layer.bias.given) total += static_cast<Real>(*layer.bias.at<T>(pdf));
  if (entries.rows.has(entry)) scores[entry] = row < 0 ? static_cast<Real>(kNaN) : total;
}

// A warp takes a slice of one row. The blocks finish a slice before they begin the next, so that a
// multiprocessor finds the common pdfs' weights in its own cache.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    by_row_kernel(const __grid_constant__ Layer layer, const __grid_constant__ Entries entries,
                  const Wide<T>* grad, Result<T> result) {
  using Real = Wide<T>;
  const int lane = lane_index();
  const auto row_blocks = static_cast<uint32_t>(divide_up(layer.rows(), kWarps));
  const uint32_t row = (blockIdx.x % row_blocks * kWarps) + (threadIdx.x / kWarpSize);
  if (row >= layer.rows()) return;
  const int first = (static_cast<int>(blockIdx.x / row_blocks) * kPackets * kWarpSize) + lane;
  const int packets = packets_of<T>(layer);
  const Range spans[] = {entries.spans.data[row * Entries::kParts],
                         entries.spans.data[(row * Entries::kParts) + 1]};

  Unpacked<T> sums[kPackets] = {};
#pragma unroll 1
  for (int part = 0; part < Entries::kParts; ++part) {
    const Range span = part == 0 ? spans[0] : spans[1];
    const int32_t end = smaller(span.end, entries.pdfs.size);
    for (int32_t begin = larger(span.begin, 0); begin < end; begin += kWarpSize) {
      const int32_t entry = begin + lane;
      const int32_t pdf = entry < end ? entries.pdfs.data[entry] : -1;
      const Real given = entry < end ? grad[entry] : 0;
      const Real value = in_range(pdf, layer.pdfs()) ? given : 0;
      constexpr uint32_t kStep = (1U << kAtOnce) - 1;
#pragma unroll 1
      for (uint32_t left = __ballot_sync(kAllLanes, value != 0); left != 0;) {
        const int next = (__ffs(static_cast<int>(left)) - 1) & -kAtOnce;
        left &= ~(kStep << next);
        Real scales[kAtOnce];
        uint4 weights[kAtOnce][kPackets];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          scales[j] = broadcast(value, next + j);
          const auto* from =
              reinterpret_cast<const uint4*>(layer.weight.at<T>(broadcast(pdf, next + j))) + first;
#pragma unroll
          for (int k = 0; k < kPackets; ++k) {
            weights[j][k] =
                load_if(scales[j] != 0 && first + (k * kWarpSize) < packets, from + (k * kWarpSize));
          }
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
#pragma unroll
          for (int k = 0; k < kPackets; ++k) sums[k].add(scales[j], weights[j][k]);
        }
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kPackets; ++k)
    result.set(row, int64_t{first + (k * kWarpSize)} * Packet<T>::kSize, sums[k]);
}

// The weight's gradient sums the entries in order of their pdf. A few pdfs own most of them, so that list is
// cut into equal windows, whatever the pdfs. The bias is one more slice of columns, whose hidden values
// are 1.
constexpr int kWindow = 512;
// The packets in a slice. All blocks work on one slice of the hidden values, which then stays in L2.
constexpr int kLanes = 16;

template <class Real>
struct alignas(16) Term {
  int64_t offset;  // of its hidden row
  Real value;
  int32_t completes;  // the pdf whose last entry it is, or -1
};

template <class T>
struct PdfSums {
  const T* hidden;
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
  const bool reads = of_weight && first_packet + lane < p.packets;
  const T* column = p.hidden + (int64_t{first_packet + lane} * kSize);
  const uint4 unread = Unpacked<T>{{of_weight ? Real{0} : Real{1}}}.packed();
  Unpacked<T> sum{};
  int32_t head_pdf = -1;
#pragma unroll 1
  for (int next = stretch * kStretch; next < (stretch + 1) * kStretch; next += kInFlight) {
    uint4 hidden[kInFlight];
    Real values[kInFlight];
    int32_t completes[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const Term<Real> term = terms[next + j];
      values[j] = term.value;
      completes[j] = term.completes;
      hidden[j] =
          load_if(reads && term.value != 0, reinterpret_cast<const uint4*>(column + term.offset), unread);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      sum.add(values[j], hidden[j]);
      if (completes[j] < 0) continue;
      if (head_pdf < 0) {
        head_pdf = completes[j];
        heads[stretch][lane] = sum;
      } else {
        result.set(completes[j], int64_t{first_packet + lane} * kSize, sum);
      }
      sum = {};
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
                Array<Term<Wide<T>>> terms, Queue queue) {
  for_each(
      TORCHEXT_LAMBDA(int32_t place) {
        const int32_t entry = groups.members.get(place, -1);
        const int32_t row = entries.rows[entry];
        const int32_t pdf = entries.pdfs.get(entry, -1);
        const bool counts = layer.has(row, pdf);
        terms.set(place, {counts ? layer.hidden_offset(row) : 0, counts ? grad[entry] : 0,
                          groups.lists.ends[pdf] == place + 1 ? pdf : -1});
      },
      terms.size, queue);
}

template <class T>
void sum_by_row(const Layer& layer, const Entries& entries, const Wide<T>* grad, const Reals& result,
                Queue queue) {
  if (!result.given) return;
  const int64_t slices = divide_up(packets_of<T>(layer), kPackets * kWarpSize);
  launch(by_row_kernel<T>, {all_blocks(divide_up(layer.rows(), kWarps) * slices), kThreads}, queue, layer,
         entries, grad, Result<T>{static_cast<T*>(result.data), layer.width()});
}

template <class T>
void find_gradients(Workspace& work, const Layer& given, const Entries& entries, const Wide<T>* grad,
                    const Layer& gradients) {
  const Layer layer = in_packets<T>(work, given, gradients.weight.given, gradients.hidden.given);
  if (!gradients.weight.given && !gradients.bias.given)
    return sum_by_row<T>(layer, entries, grad, gradients.hidden, work.queue());

  const int64_t windows = divide_up(entries.pdfs.size, kWindow);
  const auto terms = work.scratch<Term<Wide<T>>>(windows * kWindow);
  const Array<int32_t> ends = work.scratch<int32_t>(layer.pdfs());
  const Array<int32_t> members = work.scratch<int32_t>(entries.pdfs.size);
  const Grouping groups{{ends, members.size}, members};
  const auto weight_slices =
      static_cast<int>(gradients.weight.given ? divide_up(packets_of<T>(layer), kLanes) : 0);
  const int slices = weight_slices + (gradients.bias.given ? 1 : 0);
  const int64_t parts = windows * slices * kLanes;
  auto* heads = work.allocate<Unpacked<T>>(2 * parts);
  const PdfSums<T> sums{static_cast<const T*>(layer.hidden.data),
                        packets_of<T>(layer),
                        terms.data,
                        static_cast<uint32_t>(windows),
                        weight_slices,
                        slices,
                        heads,
                        heads + parts,
                        {static_cast<T*>(gradients.weight.data), layer.width()},
                        {static_cast<T*>(gradients.bias.data), 1}};
  // Sorting is many small kernels, which leave the GPU nearly idle.
  Fork side(work);
  sum_by_row<T>(layer, entries, grad, gradients.hidden, work.queue());
  group_by(side, indices_of(entries.pdfs), ends, members);
  list_terms<T>(layer, entries, groups, grad, terms, side.queue());
  launch(by_pdf_kernel<T>, {all_blocks(windows * slices), kThreads}, side.queue(), sums);
  finish_pdfs(sums, groups.lists, side.queue());
}

}  // namespace

void project(Workspace& work, const Layer& layer, const Entries& entries, void* scores) {
  dispatch_floating(layer.hidden.dtype, [&]<class T>() {
    launch(scores_kernel<T>, {divide_up(entries.rows.size, kThreads), kThreads}, work.queue(),
           in_packets<T>(work, layer, true, true), entries, static_cast<Wide<T>*>(scores));
  });
}

void project_backward(Workspace& work, const Layer& layer, const Entries& entries, const void* grad,
                      const Layer& gradients) {
  dispatch_floating(layer.hidden.dtype, [&]<class T>() {
    find_gradients<T>(work, layer, entries, static_cast<const Wide<T>*>(grad), gradients);
  });
}

}  // namespace torchext::lattice
