// The joiner by chunks of a list of nodes. With g the gradient of a chunk's logits,
//
//   logits = [hidden, 1] @ [weight, bias]^T
//   d [weight, bias] += g^T @ [hidden, 1]            d hidden = g @ weight
//
// The column of ones lets the products add the bias and sum its gradient.
#include "parallel/pass.h"

#include "parallel/products.h"
#include "transducer/joint/hopper.h"

#ifndef __CUDACC__
#include "parallel/lines_cpu.h"
#endif

namespace torchext::transducer {
namespace {

constexpr int32_t round_up(int64_t count, int64_t step) {
  return static_cast<int32_t>(divide_up(count, step) * step);
}

// for_each, for steps that work on about `octets` octets. The CPU needs its vector instructions for them.
template <class Step>
void for_octets(const Step& step, int64_t count, [[maybe_unused]] int64_t octets,
                [[maybe_unused]] Queue queue) {
#ifdef __CUDACC__
  for_each(step, count, queue);
#else
  parallel_lines(count, octets * kOctet, [&](int64_t begin, int64_t end) {
    const Step own = step;
    for (int64_t index = begin; index < end; ++index) own(index);
  });
#endif
}

bool is_capturing([[maybe_unused]] Queue queue) {
#ifdef __CUDACC__
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_cuda(cudaStreamIsCapturing(stream_of(queue), &status));
  return status != cudaStreamCaptureStatusNone;
#else
  return false;
#endif
}

// Calls body.operator()<T>() with the dtype of the products' operands. Half precision becomes float32 where
// the processor has no fast products for it.
template <class Body>
void dispatch_operands(DType dtype, const Body& body) {
#ifdef __CUDACC__
  dispatch_floating(dtype == DType::kBFloat16 && current_device().capability < 80 ? DType::kFloat32 : dtype,
                    body);
#else
  dispatch_wide(dtype, body);
#endif
}

// A [rows, columns] matrix whose rows lie `pitch` apart, as a stack of one.
template <class T>
Strided matrix(T* data, int64_t rows, int64_t columns, int64_t pitch) {
  return {data, dtype_of<T>(), true, {1, rows, columns}, {0, pitch, 1}};
}

Strided transposed(Strided view) {
  std::swap(view.sizes[1], view.sizes[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

void multiply_one(Workspace& work, const Product& product) { multiply({&product, 1}, work); }

// The rows of a [B, N, J] tensor as Hidden wants them: its own memory if that will do.
template <class T>
const T* packed_rows(Workspace& work, const Reals& from, int32_t size) {
  const int64_t rows = from.sizes[1];
  if (from.dtype == dtype_of<T>() && from.sizes[2] == size && from.strides[2] == 1 &&
      from.strides[1] == size && from.strides[0] == rows * size &&
      reinterpret_cast<uintptr_t>(from.data) % 16 == 0) {
    return static_cast<const T*>(from.data);
  }
  T* to = work.allocate<T>(from.sizes[0] * rows * size);
  for_each(
      TORCHEXT_LAMBDA(int64_t i) {
        const int64_t row = i / size;
        const int64_t unit = i % size;
        to[i] = static_cast<Wide<T>>(unit < from.sizes[2] ? from(row / rows, row % rows, unit) : 0.0);
      },
      from.sizes[0] * rows * size, work.queue());
  return to;
}

template <class T>
Hidden<T> hidden_of(Workspace& work, const Joiner& joiner) {
  const int32_t size = round_up(larger<int64_t>(joiner.encoded.sizes[2], 1), kOctet);
  const double p = joiner.dropout;
  return {packed_rows<T>(work, joiner.encoded, size),
          packed_rows<T>(work, joiner.predicted, size),
          size,
          joiner.activation,
          {joiner.seed, static_cast<uint32_t>(std::lround(p * 0x10000))},
          static_cast<Wide<T>>(p < 1 ? 1 / (1 - p) : 0)};
}

template <class T>
std::optional<HopperJoiner<T>> on_hopper(Workspace& work, const Lattices& lattices, const Joiner& joiner,
                                         const Hidden<T>& hidden) {
  if constexpr (sizeof(T) == 2) return HopperJoiner<T>::make(work, lattices, joiner, hidden);
  return {};
}

// The dtype of the hidden values' gradient. In float16 it could overflow.
template <class T>
using HiddenGradient = std::conditional_t<std::is_same_v<T, Half>, float, T>;

// The padded sizes of the products, and their buffers.
template <class T>
struct Chunks {
  using Real = Wide<T>;
  static constexpr int kAlignment = kOnGpu ? 64 : kOctet;  // in elements, for cuBLAS's fastest kernels

  int32_t classes;
  int32_t depth;  // the hidden size, and with a bias an octet that begins with the 1
  int32_t pitch;
  int32_t rows;
  T* weight;
  T* hidden;
  Real* logits;  // and then the gradient of the hidden values

  Chunks(Workspace& work, const Lattices& lattices, const Joiner& joiner, int32_t size, bool has_logits)
      : classes(round_up(lattices.classes(), kAlignment)),
        depth(size + (joiner.bias.given ? kOctet : 0)),
        pitch(round_up(depth, kAlignment)),
        rows(rows_for(lattices.size(), has_logits ? larger(classes, size) : size)),
        weight(work.allocate<T>(int64_t{classes} * pitch)),
        hidden(work.allocate<T>(int64_t{rows} * pitch)),
        logits(work.allocate<Real>(int64_t{rows} * (has_logits ? larger(classes, size) : size))) {}

  // On the GPU every chunk has all its rows, with zeros after the end of the list. The products then have the
  // same shapes, and so the same bits, whether or not the host knows where that is. A sixteenth of the batch
  // bounds the waste.
  int32_t rows_for(int32_t nodes, int64_t reals) const {
    constexpr int64_t kBytes = kOnGpu ? 256 << 20 : 16 << 20;
    constexpr int64_t kStep = 256;
    const int64_t row_bytes = ((int64_t{pitch} + classes) * sizeof(T)) + (reals * sizeof(Real));
    int64_t most = clamped(kBytes / row_bytes / kStep * kStep, kStep, int64_t{1} << 16);
#ifdef __CUDACC__
    // Tiles of 128 rows then keep all multiprocessors busy to the end.
    const int64_t wave = int64_t{128} * current_device().multiprocessors;
    if (most > wave) most -= most % wave;
#endif
    return round_up(smaller<int64_t>(smaller<int64_t>(nodes, most), larger(nodes / 16, 4096)),
                    kOnGpu ? kStep : 1);
  }

  // Calls body(rows) with the Rows of each chunk's logits, which it has yet to form.
  template <class Body>
  void cover(Workspace& work, const Kept& kept, const Body& body) const {
    const Array<int32_t> list = kept.old_of_new;
    const bool blind = kOnGpu && (list.size <= rows || is_capturing(work.queue()));
    const int32_t count = blind ? list.size : work.read(kept.count);
    for (int64_t first = 0; first < count; first += rows) {
      const auto filled = static_cast<int32_t>(smaller<int64_t>(count - first, rows));
      body(Rows{logits,
                dtype_of<Real>(),
                {0, 0, classes, 1},
                kOnGpu ? rows : filled,
                {list.data + first, filled},
                true});
    }
  }
};

template <class T>
void pack_weight(const Joiner& joiner, const Chunks<T>& chunks, int32_t size, Queue queue) {
  const Reals weight = joiner.weight;
  const Reals bias = joiner.bias;
  for_each(
      TORCHEXT_LAMBDA(int64_t i) {
        const int64_t row = i / chunks.pitch;
        const int64_t unit = i % chunks.pitch;
        double value = 0;
        if (row < weight.sizes[0] && unit < weight.sizes[1]) value = weight(row, unit);
        if (row < weight.sizes[0] && unit == size && bias.given) value = bias(row);
        chunks.weight[i] = static_cast<Wide<T>>(value);
      },
      int64_t{chunks.classes} * chunks.pitch, queue);
}

template <class T>
void form_logits(Workspace& work, const Lattices& lattices, const Hidden<T>& hidden, const Chunks<T>& chunks,
                 const Rows& rows) {
  constexpr int kShares = kOnGpu ? 16 : 1;  // of a row
  const Array<const int32_t> list = rows.list;
  for_octets(
      TORCHEXT_LAMBDA(int32_t index) {
        const int32_t row = index / kShares;
        const int32_t node = list.get(row, -1);
        const Spot spot = lattices.spot(larger(node, 0));
        const T* encoded = hidden.encoded + hidden.encoded_row(lattices, spot);
        const T* predicted = hidden.predicted + hidden.predicted_row(lattices, spot);
        const uint64_t key = hidden.dropout.key(spot);
        for (int32_t unit = index % kShares * kOctet; unit < chunks.depth; unit += kShares * kOctet) {
          Octet<T> values;
          if (node >= 0 && unit < hidden.size) {
            Octet<T> a;
            Octet<T> b;
            a.load(encoded + unit);
            b.load(predicted + unit);
            values = hidden.values(a, b, key, unit);
          } else if (node >= 0) {
            values = Octet<T>::rounded({1});
          }
          values.store(chunks.hidden + (int64_t{row} * chunks.pitch) + unit);
        }
      },
      int64_t{rows.count} * kShares, chunks.depth / kOctet, work.queue());
  multiply_one(work, {matrix(chunks.hidden, rows.count, chunks.depth, chunks.pitch),
                      transposed(matrix(chunks.weight, chunks.classes, chunks.depth, chunks.pitch)),
                      matrix(chunks.logits, rows.count, chunks.classes, chunks.classes)});
}

Kept valid_nodes(Workspace& work, const Lattices& lattices) {
  const Array<bool> keep = work.scratch<bool>(lattices.size());
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        const Spot spot = lattices.spot(index);
        keep.data[index] = lattices.lengths[spot.item].has(spot);
      },
      keep.size, work.queue());
  return compact_padded(work, keep);
}

template <class T>
void summarise_as(Workspace& work, const Lattices& lattices, const Joiner& joiner) {
  const Hidden<T> hidden = hidden_of<T>(work, joiner);
  const Kept kept = valid_nodes(work, lattices);
  if constexpr (sizeof(T) == 2) {
    if (const auto hopper = on_hopper(work, lattices, joiner, hidden)) {
      hopper->summarise({kept.old_of_new.data, kept.count, 0, lattices.size()}, work.queue());
      return;
    }
  }
  const Chunks<T> chunks(work, lattices, joiner, hidden.size, true);
  pack_weight(joiner, chunks, hidden.size, work.queue());
  chunks.cover(work, kept, [&](const Rows& rows) {
    form_logits(work, lattices, hidden, chunks, rows);
    summarise(lattices, rows, work.queue());
  });
}

// The nodes of the backward pass. A *line* is those of one frame, or of one position, of an item.
struct Support {
  // The first and last of a line's nodes, if it has any. The first is negated, so that both are maxima.
  struct Span {
    int32_t minus_first;
    int32_t last;
  };

  Kept kept;
  Span* frames;     // [T, B]
  Span* positions;  // [B, U + 1]
};

template <class Real>
Support support_of(Workspace& work, const Lattices& lattices, double skip_below) {
  constexpr int kVeryNegative = 0x80;
  const Array<bool> keep = work.scratch<bool>(lattices.size());
  auto* frames = work.filled<Support::Span>(int64_t{lattices.frames} * lattices.items, kVeryNegative).data;
  auto* positions =
      work.filled<Support::Span>(int64_t{lattices.items} * lattices.positions, kVeryNegative).data;
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        const auto is_kept = [&](int32_t other) {
          const Real mass = lattices.node<Real>(other).mass();
          return mass != 0 && !(mass < skip_below);  // NaN stays
        };
        keep.data[index] = is_kept(index);
        if (!keep.data[index]) return;
        // Only a node at the end of a run can be the first or the last.
        const auto extend = [&](Support::Span& span, int32_t at, int32_t length, int32_t stride) {
          if (at == 0 || !is_kept(index - stride)) atomic_max(&span.minus_first, -at);
          if (at == length - 1 || !is_kept(index + stride)) atomic_max(&span.last, at);
        };
        const Spot spot = lattices.spot(index);
        extend(frames[(spot.frame * lattices.items) + spot.item], spot.position, lattices.positions, 1);
        extend(positions[(spot.item * lattices.positions) + spot.position], spot.frame, lattices.frames,
               lattices.items * lattices.positions);
      },
      keep.size, work.queue());
  return {compact_padded(work, keep), frames, positions};
}

// Adds a chunk's share to the gradients of both inputs: the sum over each line of d hidden * slope. A step
// owns a line, or on the GPU an octet of one, so the order of every sum is fixed. The list goes by frames, so
// a chunk has a short piece of many lines.
template <class T>
struct SumLines {
  using Real = Wide<T>;
  static constexpr int kLoads = kOnGpu && sizeof(T) < sizeof(double) ? 4 : 1;

  Lattices lattices;
  Hidden<T> hidden;
  Support support;
  const HiddenGradient<T>* hidden_gradient;
  Real* encoded_gradient;
  Real* predicted_gradient;
  int32_t frame_slots;  // the chunk's frames are dealt out among this many steps
  int32_t first = 0;    // the chunk's place in the list
  int32_t rows = 0;

  TORCHEXT_HD int32_t shares() const { return kOnGpu ? hidden.size / kOctet : 1; }
  int64_t count() const { return (frame_slots + (int64_t{lattices.items} * lattices.positions)) * shares(); }

  TORCHEXT_DEVICE void operator()(int64_t index) const {
    const int32_t filled = smaller(*support.kept.count - first, rows);
    if (filled <= 0) return;
    const int64_t line = index / shares();
    const auto share = static_cast<int32_t>(index % shares());
    // In the order of Support::frames.
    const int32_t low = support.kept.old_of_new.data[first] / lattices.positions;
    const int32_t high = support.kept.old_of_new.data[first + filled - 1] / lattices.positions;
    const bool of_frames = line < frame_slots;
    for (int64_t frame = low + (of_frames ? line : 0); frame <= high; frame += frame_slots) {
      const auto start = static_cast<int32_t>(of_frames ? frame * lattices.positions : line - frame_slots);
      const Support::Span span = of_frames ? support.frames[frame] : support.positions[start];
      const int32_t begin = larger(-span.minus_first, of_frames ? 0 : low / lattices.items);
      const int32_t last = of_frames ? span.last : smaller(span.last, high / lattices.items);
      TORCHEXT_NO_UNROLL
      for (int32_t unit = share * kOctet; unit < hidden.size && begin <= last; unit += shares() * kOctet) {
        add_line(lattices.spot(start), of_frames, begin, last, unit);
      }
      if (!of_frames) break;
    }
  }

  // `origin` is the line's node 0.
  TORCHEXT_DEVICE void add_line(const Spot& origin, bool of_frame, int32_t begin, int32_t last,
                                int32_t unit) const {
    const int64_t encoded = hidden.encoded_row(lattices, origin) + unit;
    const int64_t predicted = hidden.predicted_row(lattices, origin) + unit;
    const T* others = of_frame ? hidden.predicted + predicted : hidden.encoded + encoded;
    Real* target = of_frame ? encoded_gradient + encoded : predicted_gradient + predicted;
    const auto spot_at = [&](int32_t at) {
      return Spot{origin.item, of_frame ? origin.frame : at, of_frame ? at : origin.position};
    };
    Octet<T> own;
    own.load(of_frame ? hidden.encoded + encoded : hidden.predicted + predicted);
    Octet<Real> earlier;
    earlier.load(target);
    Real sums[kOctet] = {};
    for (int32_t at = begin; at <= last; at += kLoads) {
      int64_t row[kLoads];
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        row[n] = n <= last - at
                     ? int64_t{support.kept.new_of_old.data[lattices.index(spot_at(at + n))]} - first
                     : -1;
      }
      Octet<T> other[kLoads];
      Octet<HiddenGradient<T>> gradient[kLoads];
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        if (!in_range(row[n], rows)) continue;
        other[n].load(others + (int64_t{at + n} * hidden.size));
        gradient[n].load(hidden_gradient + (row[n] * hidden.size) + unit);
      }
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        if (!in_range(row[n], rows)) continue;
        Real slopes[kOctet];
        hidden.slopes(own, other[n], hidden.dropout.key(spot_at(at + n)), unit, slopes);
        TORCHEXT_UNROLL
        for (int e = 0; e < kOctet; ++e) sums[e] += gradient[n][e] * slopes[e];
      }
    }
    TORCHEXT_UNROLL
    for (int e = 0; e < kOctet; ++e) sums[e] += earlier[e];
    Octet<Real>::rounded(sums).store(target);
  }
};

// The logits' gradient is rounded for the products. To keep small masses within float16's range whatever the
// loss scale, it is counted in a unit that puts the largest incoming gradient near 2^10. This is one group.
struct Rescale {
  struct Largest {
    double value = 0;
    TORCHEXT_DEVICE friend Largest operator+(Largest a, Largest b) { return {larger(a.value, b.value)}; }
  };

  Incoming incoming;
  int32_t items;
  double* unit;

  TORCHEXT_DEVICE int32_t size(int32_t /*group*/) const { return items; }
  TORCHEXT_DEVICE Largest term(int32_t /*group*/, int32_t item) const {
    return {std::isfinite(incoming(item)) ? std::fabs(incoming(item)) : 0};
  }
  TORCHEXT_DEVICE void finish(int32_t /*group*/, Largest largest) const {
    *unit = largest.value > 0 ? ::ldexp(1.0, ::ilogb(largest.value) - 10) : 1;
  }
};

// Returns the incoming gradient in that unit, and writes the unit.
Incoming rescaled(Workspace& work, const Incoming& incoming, int32_t items, double* unit) {
  double* factors = work.allocate<double>(items);
  sum_groups(Rescale{incoming, items, unit}, 1, work.queue());
  for_each(TORCHEXT_LAMBDA(int32_t item) { factors[item] = incoming(item) / *unit; }, items, work.queue());
  return {{{factors, DType::kFloat64, true, {items, 1, 1}, {1, 0, 0}}}, 1};
}

template <class Real>
Real* zeros(Workspace& work, int64_t count) {
  Real* data = work.allocate<Real>(count);
  backend::fill_bytes(data, 0, count * sizeof(Real), work.queue());
  return data;
}

template <class Real>
void accumulate(Real* sums, const Real* terms, int64_t count, Queue queue) {
  for_each(TORCHEXT_LAMBDA(int64_t i) { sums[i] += terms[i]; }, count, queue);
}

// Rounds the first `width` sums of each row into a contiguous tensor. `unit` may be null.
template <class Real>
void deliver(const Real* sums, int64_t pitch, int64_t width, const double* unit, Reals to, Queue queue) {
  const int64_t count = to.given ? to.sizes[0] * to.sizes[1] * to.sizes[2] : 0;
  to.strides[0] = 1;
  for_each(
      TORCHEXT_LAMBDA(int64_t i) {
        const Real sum = sums[width == pitch ? i : (i / width * pitch) + (i % width)];
        to.set(i, unit == nullptr ? sum : sum * *unit);
      },
      count, queue);
}

template <class T>
void differentiate_as(Workspace& work, const Lattices& lattices, const Joiner& joiner, Incoming incoming,
                      double skip_below, const JoinerGradients& out) {
  using Real = Wide<T>;
  const Queue queue = work.queue();
  const Hidden<T> hidden = hidden_of<T>(work, joiner);
  const Support support = support_of<Real>(work, lattices, skip_below);
  const auto hopper = on_hopper(work, lattices, joiner, hidden);
  const Chunks<T> chunks(work, lattices, joiner, hidden.size, !hopper);
  pack_weight(joiner, chunks, hidden.size, queue);
  double* unit = work.allocate<double>(std::is_same_v<T, Half> ? 1 : 0);
  if (unit != nullptr) incoming = rescaled(work, incoming, lattices.items, unit);

  T* signal = work.allocate<T>(int64_t{chunks.rows} * chunks.classes);
  const int64_t parameters = out.weight.given ? int64_t{chunks.classes} * chunks.pitch : 0;
  Real* parameter_terms = zeros<Real>(work, parameters);
  Real* parameter_sums = zeros<Real>(work, parameters);
  const int64_t item_size = out.encoded.given ? int64_t{lattices.items} * hidden.size : 0;
  auto* hidden_gradient = reinterpret_cast<HiddenGradient<T>*>(chunks.logits);
  SumLines<T> lines{lattices,
                    hidden,
                    support,
                    hidden_gradient,
                    zeros<Real>(work, item_size * lattices.frames),
                    zeros<Real>(work, item_size * lattices.positions),
                    larger(chunks.rows / 16, 1)};

  chunks.cover(work, support.kept, [&](const Rows& rows) {
    lines.first = static_cast<int32_t>(rows.list.data - support.kept.old_of_new.data);
    lines.rows = rows.list.size;
    const GradientRows of_logits{signal, dtype_of<T>(), chunks.classes, incoming};
    if (!hopper) {
      form_logits(work, lattices, hidden, chunks, rows);
      differentiate(lattices, rows, of_logits, queue);
    } else if constexpr (sizeof(T) == 2) {
      hopper->differentiate(
          {support.kept.old_of_new.data, support.kept.count, lines.first, rows.count},
          {rows.count, of_logits, chunks.hidden, hidden.size, joiner.bias.given, chunks.pitch}, queue);
    }
    const Strided gradient = matrix(signal, rows.count, chunks.classes, chunks.classes);
    if (out.weight.given) {
      multiply_one(work, {transposed(gradient), matrix(chunks.hidden, rows.count, chunks.depth, chunks.pitch),
                          matrix(parameter_terms, chunks.classes, chunks.depth, chunks.pitch)});
      accumulate(parameter_sums, parameter_terms, parameters, queue);
    }
    if (out.encoded.given) {
      multiply_one(work, {gradient, matrix(chunks.weight, chunks.classes, hidden.size, chunks.pitch),
                          matrix(hidden_gradient, rows.count, hidden.size, hidden.size)});
      for_octets(lines, lines.count(), hidden.size / kOctet, queue);
    }
  });

  const int64_t width = joiner.encoded.sizes[2];
  deliver(lines.encoded_gradient, hidden.size, width, unit, out.encoded, queue);
  deliver(lines.predicted_gradient, hidden.size, width, unit, out.predicted, queue);
  if (!out.weight.given) return;
  deliver(parameter_sums, chunks.pitch, width, unit, out.weight, queue);
  deliver(parameter_sums + hidden.size, chunks.pitch, 1, unit, out.bias, queue);
}

}  // namespace

void summarise(Workspace& work, const Lattices& lattices, const Joiner& joiner) {
  if (lattices.size() == 0) return;
  Workspace passing = work.nested();
  dispatch_operands(joiner.encoded.dtype, [&]<class T>() { summarise_as<T>(passing, lattices, joiner); });
}

void differentiate(Workspace& work, const Lattices& lattices, const Joiner& joiner, const Incoming& incoming,
                   double skip_below, const JoinerGradients& gradients) {
  dispatch_operands(joiner.encoded.dtype, [&]<class T>() {
    differentiate_as<T>(work, lattices, joiner, incoming, skip_below, gradients);
  });
}

}  // namespace torchext::transducer
