// From a chunk's gradient of the hidden values to its share of both inputs' gradients.
//
// A *line* is the nodes of one frame, or of one position, of an item. A step owns a line, or on the GPU an
// octet of one, so the order of every sum is fixed. The list goes by frames, so a chunk has a short piece of
// many positions' lines.
#pragma once

#include "parallel/pass.h"
#include "transducer/joint/hidden.h"

namespace torchext::transducer {

// The dtype of the hidden values' gradient. In float16 it could overflow.
template <class T>
using HiddenGradient = std::conditional_t<std::is_same_v<T, Half>, float, T>;

// The nodes of the backward pass.
struct Support {
  // The first and last frame of a position's nodes, if it has any. The first is negated, so that both are
  // maxima.
  struct Span {
    int32_t minus_first;
    int32_t last;
  };

  Kept kept;
  int32_t* frame_starts;  // [T * B + 1]: where each frame's line begins in the list
  Span* positions;        // [B, U + 1]
};

template <class T>
struct Lines {
  using Real = Wide<T>;

  Lattices lattices;
  Hidden<T> hidden;
  Support support;
  HiddenGradient<T>* gradient;  // a row for each node of the chunk
  Real* encoded_gradient;
  Real* predicted_gradient;
  int32_t first = 0;  // the chunk's place in the list
  int32_t rows = 0;

  TORCHEXT_HD int32_t shares() const { return kOnGpu ? hidden.size / kOctet : 1; }

  // The chunk's entries of the list, and its frames' lines. Both may be empty.
  TORCHEXT_DEVICE Range entries() const {
    return {first, first + clamped(*support.kept.count - first, 0, rows)};
  }
  TORCHEXT_DEVICE Range frames(const Range& listed) const {
    if (listed.size() == 0) return {};
    const int32_t* nodes = support.kept.old_of_new.data;
    return {nodes[listed.begin] / lattices.positions, (nodes[listed.end - 1] / lattices.positions) + 1};
  }

  TORCHEXT_DEVICE HiddenGradient<T>* row(int32_t entry) const {
    return gradient + (int64_t{entry - first} * hidden.size);
  }

  TORCHEXT_DEVICE static void add_to(Real* target, Real (&sums)[kOctet]) {
    Octet<Real> earlier;
    earlier.load(target);
    TORCHEXT_UNROLL
    for (int e = 0; e < kOctet; ++e) sums[e] += earlier[e];
    Octet<Real>::rounded(sums).store(target);
  }
};

// Multiplies each row by the activation's slopes, in place, and sums the rows of each frame.
template <class T>
struct SumFrames {
  using Real = Wide<T>;
  static constexpr int kLoads = kOnGpu ? 8 / sizeof(HiddenGradient<T>) : 1;

  Lines<T> lines;
  int32_t slots;  // the chunk's frames are dealt out among this many steps

  int64_t count() const { return int64_t{slots} * lines.shares(); }

  TORCHEXT_DEVICE void operator()(int64_t index) const {
    const Range listed = lines.entries();
    const Range frames = lines.frames(listed);
    for (int64_t line = frames.begin + (index / lines.shares()); line < frames.end; line += slots) {
      const int32_t* starts = lines.support.frame_starts + line;
      const Range own{larger(starts[0], listed.begin), smaller(starts[1], listed.end)};
      TORCHEXT_NO_UNROLL
      for (auto unit = static_cast<int32_t>(index % lines.shares()) * kOctet;
           unit < lines.hidden.size && own.size() > 0; unit += lines.shares() * kOctet) {
        add_line(static_cast<int32_t>(line) * lines.lattices.positions, own, unit);
      }
    }
  }

  // `origin` is the node of the line's position 0.
  TORCHEXT_DEVICE void add_line(int32_t origin, const Range& entries, int32_t unit) const {
    const Hidden<T>& hidden = lines.hidden;
    const Spot spot = lines.lattices.spot(origin);
    const int64_t encoded = hidden.encoded_row(lines.lattices, spot) + unit;
    const T* predicted = hidden.predicted + hidden.predicted_row(lines.lattices, spot) + unit;
    const uint64_t item_key = hidden.dropout.item_key(spot.item);
    Octet<T> own;
    own.load(hidden.encoded + encoded);
    Real sums[kOctet] = {};
    for (int32_t done = 0; done < entries.size(); done += kLoads) {
      int32_t positions[kLoads];
      Octet<HiddenGradient<T>> gradients[kLoads];
      Octet<T> others[kLoads];
      // Beyond the line, the last entry is read again, so that no branch holds the loads back.
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        const int32_t entry = entries.begin + done + smaller(n, entries.size() - done - 1);
        positions[n] = lines.support.kept.old_of_new.data[entry] - origin;
        gradients[n].load(lines.row(entry) + unit);
      }
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) others[n].load(predicted + (int64_t{positions[n]} * hidden.size));
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        if (n >= entries.size() - done) break;
        Real terms[kOctet];
        hidden.slopes(own, others[n], hidden.dropout.key(item_key, spot.frame, positions[n]), unit, terms);
        TORCHEXT_UNROLL
        for (int e = 0; e < kOctet; ++e) {
          terms[e] *= gradients[n][e];
          sums[e] += terms[e];
        }
        Octet<HiddenGradient<T>>::rounded(terms).store(lines.row(entries.begin + done + n) + unit);
      }
    }
    Lines<T>::add_to(lines.encoded_gradient + encoded, sums);
  }
};

// Then sums the rows of each position.
template <class T>
struct SumPositions {
  using Real = Wide<T>;
  static constexpr int kLoads = kOnGpu ? 16 / sizeof(HiddenGradient<T>) : 1;

  Lines<T> lines;

  int64_t count() const { return int64_t{lines.lattices.items} * lines.lattices.positions * lines.shares(); }

  TORCHEXT_DEVICE void operator()(int64_t index) const {
    const auto line = static_cast<int32_t>(index / lines.shares());
    const Support::Span span = lines.support.positions[line];
    const Range listed = lines.entries();
    const Range frames = lines.frames(listed);
    const Range own{larger(-span.minus_first, frames.begin / lines.lattices.items),
                    smaller(span.last, (frames.end - 1) / lines.lattices.items) + 1};
    if (listed.size() == 0 || own.begin >= own.end) return;
    TORCHEXT_NO_UNROLL
    for (auto unit = static_cast<int32_t>(index % lines.shares()) * kOctet; unit < lines.hidden.size;
         unit += lines.shares() * kOctet) {
      add_line(line, own, listed, unit);
    }
  }

  TORCHEXT_DEVICE void add_line(int32_t line, const Range& frames, const Range& listed, int32_t unit) const {
    const int32_t stride = lines.lattices.items * lines.lattices.positions;
    Real sums[kOctet] = {};
    for (int32_t done = 0; done < frames.size(); done += kLoads) {
      int32_t entries[kLoads];
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        const bool exists = n < frames.size() - done;
        entries[n] =
            lines.support.kept.new_of_old.get(exists ? ((frames.begin + done + n) * stride) + line : -1, -1);
      }
      Octet<HiddenGradient<T>> terms[kLoads];
      TORCHEXT_UNROLL
      for (int n = 0; n < kLoads; ++n) {
        if (entries[n] >= listed.begin && entries[n] < listed.end)
          terms[n].load(lines.row(entries[n]) + unit);
      }
      TORCHEXT_UNROLL
      for (const auto& term : terms) {
        TORCHEXT_UNROLL
        for (int e = 0; e < kOctet; ++e) sums[e] += term[e];
      }
    }
    Lines<T>::add_to(lines.predicted_gradient + (int64_t{line} * lines.hidden.size) + unit, sums);
  }
};

}  // namespace torchext::transducer
