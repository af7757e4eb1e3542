// One linear map does all packing, unpacking and mirroring, and is its own kind of gradient. For j < i,
//
//   v = factor * (in[i, j] if it reads the lower triangle + in[j, i] if it reads the upper one)
//   out[i, j] = v if it writes the lower triangle, else 0;  out[j, i] likewise for the upper one
//
// and the diagonal is copied. A packed matrix has only a lower triangle, (i, j) at i(i + 1) / 2 + j.
#pragma once

#include "core/views.h"

namespace torchext::matrix {

TORCHEXT_HD int64_t triangle_size(int64_t side) {
  return static_cast<int64_t>(static_cast<uint64_t>(side) * (side + 1) / 2);
}

// The side of the largest triangle that has at most `size` elements.
TORCHEXT_HD int64_t triangle_side(int64_t size) {
  auto side = static_cast<int64_t>(std::sqrt(2 * static_cast<float>(size)));
  while (triangle_size(side) > size) --side;
  while (triangle_size(side + 1) <= size) ++side;
  return side;
}

// One end of the map.
struct Triangles {
  Reals view;  // [B, N, N], or [B, N(N + 1) / 2, 1] if packed
  bool packed = false;
  bool lower = false;
  bool upper = false;

  template <class T>
  TORCHEXT_HD T* at(int64_t item, int64_t i, int64_t j) const {
    return packed ? view.at<T>(item, triangle_size(i) + j) : view.at<T>(item, i, j);
  }
};

struct TriangleMap {
  Triangles in;
  Triangles out;
  int64_t side = 0;
  double factor = 1;

  // What was not read does not count. Scaling comes first, so that a mean cannot overflow.
  template <class Real>
  TORCHEXT_HD Real combine(Real lower, Real upper, bool diagonal) const {
    const auto scale = static_cast<Real>(factor);
    if (diagonal) return in.lower ? lower : upper;
    if (in.lower && in.upper) return (scale * lower) + (scale * upper);
    return scale * (in.lower ? lower : upper);
  }
};

void map_triangles(const TriangleMap& op, Queue queue);

// For a map from a lower triangle to a lower triangle, which turns nothing over and so needs no tiles. `out`
// is [B, N, N], or [B, 1, N(N + 1) / 2] if it packs.
void copy_lower(const Triangles& in, const Reals& out, bool packs, Queue queue);

void read_diagonal(const Reals& packed, const Reals& out, Queue queue);
// Packed matrices that are zeros around a diagonal. `out` is flat.
void spread_diagonal(const Reals& diagonal, const Reals& out, int64_t element_bytes, Queue queue);
// Packed matrices with each diagonal element d replaced by scale * d + shift.
void update_diagonal(const Reals& packed, const Reals& out, double scale, double shift, Queue queue);

}  // namespace torchext::matrix
