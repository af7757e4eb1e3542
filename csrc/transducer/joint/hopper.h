// One kernel from the joiner's inputs to what each pass wants of its logits, for half precision on Hopper.
#pragma once

#include <optional>

#include "transducer/joint/hidden.h"
#include "transducer/rows.h"

namespace torchext::transducer {

// The hidden size must be a multiple of this.
constexpr int kPanelDepth = 64;

// At most `most` entries of a list whose length is on the device, from `first` on.
struct NodeList {
  const int32_t* nodes = nullptr;
  const int32_t* length = nullptr;
  int32_t first = 0;
  int32_t most = 0;

  TORCHEXT_DEVICE int32_t filled() const { return clamped(*length - first, 0, most); }
  TORCHEXT_DEVICE int32_t node(int32_t row) const { return nodes[first + row]; }
};

// What the backward products read: a row for each entry of a NodeList, and then zeros up to `rows`.
template <class T>
struct ChunkOperands {
  int32_t rows = 0;
  GradientRows gradient;  // of the logits
  T* hidden = nullptr;    // `size` values, and with `has_ones` an octet that begins with 1
  int32_t size = 0;
  bool has_ones = false;
  int32_t pitch = 0;
};

template <class T>
struct HopperJoiner {
  Lattices lattices;
  Hidden<T> hidden;
  int class_tiles = 0;
  int panels = 0;
  int stages = 0;
  const T* weight = nullptr;    // [class_tiles, panels] stages
  const float* bias = nullptr;  // padded to whole tiles

  // Nothing, unless the GPU is a Hopper and the hidden size fits its shared memory.
  static std::optional<HopperJoiner> make(Workspace& work, const Lattices& lattices, const Joiner& given,
                                          const Hidden<T>& hidden);

  void summarise(const NodeList& list, Queue queue) const;
  void differentiate(const NodeList& list, const ChunkOperands<T>& out, Queue queue) const;
};

}  // namespace torchext::transducer
