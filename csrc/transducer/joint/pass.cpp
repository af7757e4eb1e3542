// The joiner by chunks of a list of nodes. With g the gradient of a chunk's logits,
//
//   logits = [hidden, 1] @ [weight, bias]^T
//   d [weight, bias] += g^T @ [hidden, 1]            d hidden = g @ weight
//
// The column of ones lets the products add the bias and sum its gradient.
#include "parallel/pass.h"

#include "parallel/products.h"
#include "transducer/joint/hopper.h"
#include "transducer/joint/lines.h"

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
  const int32_t size =
      round_up(larger<int64_t>(joiner.encoded.sizes[2], 1), sizeof(T) == 2 ? kPanelDepth : kOctet);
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

// The padded sizes of the products, and their buffers.
template <class T>
struct Chunks {
  using Real = Wide<T>;
  static constexpr int kAlignment = kOnGpu ? 64 : kOctet;  // in elements, for cuBLAS's fastest kernels

  int32_t classes;
  int32_t depth;  // the hidden size, and with a bias an octet that begins with the 1
  int32_t pitch;
  int32_t reals;  // for each row
  int32_t rows;
  T* weight;
  T* hidden;
  Real* logits;  // and then the gradient of the hidden values; without `has_logits` only that

  Chunks(Workspace& work, const Lattices& lattices, const Joiner& joiner, int32_t size, bool has_logits)
      : classes(round_up(lattices.classes(), kAlignment)),
        depth(size + (joiner.bias.given ? kOctet : 0)),
        pitch(round_up(depth, kAlignment)),
        reals(has_logits ? larger(classes, size) : size / (sizeof(HiddenGradient<T>) == 2 ? 2 : 1)),
        rows(rows_for(lattices.size())),
        weight(work.allocate<T>(int64_t{classes} * pitch)),
        hidden(work.allocate<T>(int64_t{rows} * pitch)),
        logits(work.allocate<Real>(int64_t{rows} * reals)) {}

  // On the GPU every chunk has all its rows, with zeros after the end of the list. The products then have the
  // same shapes, and so the same bits, whether or not the host knows where that is. A sixteenth of the batch
  // bounds the waste.
  int32_t rows_for(int32_t nodes) const {
    constexpr int64_t kBytes = kOnGpu ? 288 << 20 : 16 << 20;
    constexpr int64_t kStep = 256;
    const int64_t row_bytes = ((int64_t{pitch} + classes) * sizeof(T)) + (reals * sizeof(Real));
    int64_t most = clamped(kBytes / row_bytes / kStep * kStep, kStep, int64_t{1} << 17);
    most = smaller<int64_t>(most, larger(nodes / 16, kOnGpu ? 16384 : 4096));
#ifdef __CUDACC__
    // Tiles of 128 rows then keep all multiprocessors busy to the end.
    const int64_t wave = int64_t{128} * current_device().multiprocessors;
    if (most > wave) most -= most % wave;
#endif
    return round_up(smaller<int64_t>(nodes, most), kOnGpu ? kStep : 1);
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

template <class Real>
Support support_of(Workspace& work, const Lattices& lattices, double skip_below) {
  constexpr int kVeryNegative = 0x80;
  const Array<bool> keep = work.scratch<bool>(lattices.size());
  const int32_t stride = lattices.items * lattices.positions;
  auto* positions = work.filled<Support::Span>(stride, kVeryNegative).data;
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        const auto is_kept = [&](int32_t other) {
          const Real mass = lattices.node<Real>(other).mass();
          return mass != 0 && !(mass < skip_below);  // NaN stays
        };
        keep.data[index] = is_kept(index);
        if (!keep.data[index]) return;
        // Only a node at the end of a run can be the first or the last.
        const int32_t frame = index / stride;
        Support::Span& span = positions[index % stride];
        if (frame == 0 || !is_kept(index - stride)) atomic_max(&span.minus_first, -frame);
        if (frame == lattices.frames - 1 || !is_kept(index + stride)) atomic_max(&span.last, frame);
      },
      keep.size, work.queue());
  const Kept kept = compact_padded(work, keep);
  const Array<int32_t> starts = work.scratch<int32_t>((int64_t{lattices.frames} * lattices.items) + 1);
  for_each(
      TORCHEXT_LAMBDA(int32_t line) {
        // find() counts the entries up to a value, but never the last one.
        const Lists sorted{{kept.old_of_new.data, *kept.count}};
        const int32_t before = (line * lattices.positions) - 1;
        const int32_t found = sorted.find(before);
        starts.set(line, found + (sorted.ends.get(found, before + 1) <= before ? 1 : 0));
      },
      starts.size, work.queue());
  return {kept, starts.data, positions};
}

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
  // With more classes, a chunk has too few rows to keep that kernel's blocks busy.
  constexpr int32_t kMostFusedClasses = 1 << 14;
  const auto hopper =
      lattices.classes() <= kMostFusedClasses ? on_hopper(work, lattices, joiner, hidden) : std::nullopt;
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
  constexpr int32_t kUsualFrameNodes = 32;
  Lines<T> lines{lattices,
                 hidden,
                 support,
                 hidden_gradient,
                 zeros<Real>(work, item_size * lattices.frames),
                 zeros<Real>(work, item_size * lattices.positions)};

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
      const SumFrames<T> frames{lines, larger(chunks.rows / kUsualFrameNodes, 1)};
      const SumPositions<T> positions{lines};
      for_octets(frames, frames.count(), hidden.size, queue);
      for_octets(positions, positions.count(), hidden.size / kOctet, queue);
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
