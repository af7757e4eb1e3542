// One launch takes dozens of products, which are its arguments. A block computes 128 x 32 entries of one, a
// warp 32 x 32, and a thread 8 x 4, as float32 sums in the order of their terms.
#include <algorithm>
#include <array>
#include <set>

#include "core/cuda.cuh"
#include "matrix/blocks/small_products.h"

namespace torchext::matrix {
namespace {

constexpr int kThreads = 128;
constexpr int kTileRows = 128;
constexpr int kTileColumns = 32;
constexpr int kDepth = 16;  // terms in shared memory at a time
constexpr int kOwnRows = 8;
constexpr int kOwnColumns = 4;

// A matrix of a stack, as lines of terms: the rows of a, or the columns of b.
struct Operand {
  void* data;
  int32_t stack_stride;
  int32_t line_stride;
  int32_t term_stride;
  int32_t lines;
};

struct Products {
  static constexpr int kMost = 44;  // within 4 KB
  struct One {
    Operand a, b, c;
    int32_t terms;
  } list[kMost];
  int32_t block_ends[kMost];
  int32_t count;
};

// A thread's share of kLines x kDepth entries, on their way to shared memory. Neighbouring threads read
// neighbouring entries, whichever way the operand lies.
template <class T, int kLines>
class Loader {
 public:
  static constexpr int kPitch = kLines + 4;

  __device__ Loader(const Operand& operand, int32_t matrix, int32_t first_line)
      : along_terms_(operand.term_stride == 1), advance_(int64_t{kDepth} * operand.term_stride) {
    const auto thread = static_cast<int>(threadIdx.x);
    const int line = along_terms_ ? thread / kDepth : thread % kLines;
    term_ = along_terms_ ? thread % kDepth : thread / kLines;
    lines_left_ = operand.lines - first_line - line;
    from_ = static_cast<const T*>(operand.data) + (int64_t{matrix} * operand.stack_stride) +
            (int64_t{first_line + line} * operand.line_stride) + (int64_t{term_} * operand.term_stride);
    step_ =
        along_terms_ ? int64_t{kLineStep} * operand.line_stride : int64_t{kTermStep} * operand.term_stride;
    place_ = (term_ * kPitch) + place_of(line);
  }

  // The next kDepth terms, with zeros beyond the operand.
  __device__ void load(int32_t terms_left) {
    const int along = along_terms_ ? (lines_left_ + kLineStep - 1) / kLineStep
                                   : (terms_left - term_ + kTermStep - 1) / kTermStep;
    const int count = lines_left_ > 0 && term_ < terms_left ? along : 0;
    const T* from = from_;
#pragma unroll
    for (int j = 0; j < kCount; ++j, from += step_) held_[j] = j < count ? *from : T{};
    from_ += advance_;
  }

  __device__ void store(float* tile) const {
    const int step = along_terms_ ? place_of(kLineStep) : kTermStep * kPitch;
#pragma unroll
    for (int j = 0; j < kCount; ++j) tile[place_ + (j * step)] = static_cast<float>(held_[j]);
  }

 private:
  static constexpr int kCount = kLines * kDepth / kThreads;
  static constexpr int kLineStep = kThreads / kDepth;
  static constexpr int kTermStep = kThreads / kLines;

  // A thread's columns are 8 apart, so that the lanes write c side by side, but it reads them in one load.
  __device__ static int place_of(int line) {
    return kLines == kTileColumns ? (line % 8 * kOwnColumns) + (line / 8) : line;
  }

  bool along_terms_;
  int64_t advance_;
  int64_t step_;
  const T* from_;
  int term_;
  int lines_left_;
  int place_;
  T held_[kCount];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4) products_kernel(const __grid_constant__ Products all) {
  using Left = Loader<T, kTileRows>;
  using Right = Loader<T, kTileColumns>;
  __shared__ __align__(16) float lefts[2][kDepth * Left::kPitch];
  __shared__ __align__(16) float rights[2][kDepth * Right::kPitch];
  const auto block = static_cast<int32_t>(blockIdx.x);
  const int32_t which = Lists{{all.block_ends, all.count}}.find(block);
  const auto& [a, b, c, terms] = all.list[which];
  const int32_t tile = block - (which > 0 ? all.block_ends[which - 1] : 0);
  const int32_t across = (b.lines + kTileColumns - 1) / kTileColumns;
  const int32_t down = (a.lines + kTileRows - 1) / kTileRows;
  const int32_t matrix = tile / across / down;
  const int32_t first_row = tile / across % down * kTileRows;
  const int32_t first_column = tile % across * kTileColumns;
  const int own_row = static_cast<int>(threadIdx.x) / 8 * kOwnRows;
  const int own_column = static_cast<int>(threadIdx.x) % 8;
  const bool works = first_row + (own_row & -kWarpSize) < a.lines;

  Left left(a, matrix, first_row);
  Right right(b, matrix, first_column);
  left.load(terms);
  right.load(terms);
  float sums[kOwnRows][kOwnColumns] = {};
#pragma unroll 1
  for (int32_t rest = terms, turn = 0; rest > 0; rest -= kDepth, turn ^= 1) {
    left.store(lefts[turn]);
    right.store(rights[turn]);
    __syncthreads();
    left.load(rest - kDepth);
    right.load(rest - kDepth);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (k % 4 == 0 && (!works || k >= rest)) break;
      const auto* from = reinterpret_cast<const float4*>(&lefts[turn][(k * Left::kPitch) + own_row]);
      const float4 y = reinterpret_cast<const float4*>(&rights[turn][k * Right::kPitch])[own_column];
      const float4 low = from[0];
      const float4 high = from[1];
      const float xs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      const float ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
      for (int i = 0; i < kOwnRows * kOwnColumns; ++i)
        sums[i / kOwnColumns][i % kOwnColumns] += xs[i / kOwnColumns] * ys[i % kOwnColumns];
    }
  }

  T* out = static_cast<T*>(c.data) + (int64_t{matrix} * c.stack_stride) +
           (int64_t{first_row + own_row} * c.line_stride) + first_column + own_column;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i, out += c.line_stride) {
#pragma unroll
    for (int j = 0; j < kOwnColumns; ++j) {
      if (first_row + own_row + i < a.lines && first_column + own_column + (8 * j) < b.lines)
        out[int64_t{8} * j] = static_cast<T>(sums[i][j]);
    }
  }
}

Operand operand_of(const Strided& view, int lines) {
  return {view.data, static_cast<int32_t>(view.strides[0]), static_cast<int32_t>(view.strides[lines]),
          static_cast<int32_t>(view.strides[3 - lines]), static_cast<int32_t>(view.sizes[lines])};
}

int64_t blocks_of(const Strided& c) {
  return c.sizes[0] * divide_up(c.sizes[1], kTileRows) * divide_up(c.sizes[2], kTileColumns);
}

// The library has one call for each shape in float32, and for each product in half precision.
bool suits(std::span<const Product> products) {
  constexpr size_t kFewCalls = 4;
  // This kernel adds so many terms in the time of one such call. A block's terms come one after another.
  constexpr double kTermsOfACall = 1.2e8;
  constexpr int64_t kLongestSum = 4096;
  std::set<std::array<int64_t, 3>> shapes;
  double terms = 0;
  for (const auto& [a, b, c] : products) {
    for (const Strided* view : {&a, &b, &c}) {
      if (std::ranges::max(view->strides) > kMostBlocks) return false;
    }
    if (a.dtype == DType::kFloat64 || a.sizes[2] > kLongestSum) return false;
    terms += static_cast<double>(blocks_of(c)) * kTileRows * kTileColumns * static_cast<double>(a.sizes[2]);
    shapes.insert({a.sizes[1], a.sizes[2], b.sizes[2]});
  }
  const size_t calls =
      shapes.empty() || products[0].a.dtype == DType::kFloat32 ? shapes.size() : products.size();
  // The cap keeps the counts of blocks and lines within 32 bits.
  return calls > kFewCalls && terms < smaller(static_cast<double>(calls) * kTermsOfACall, 0x1p35);
}

}  // namespace

bool multiply_small(std::span<const Product> products, Queue queue) {
  if (!suits(products)) return false;
  const DType dtype = products[0].a.dtype;
  const auto of_half = dtype == DType::kFloat16 ? products_kernel<Half> : products_kernel<BFloat16>;
  Products all{};
  int32_t blocks = 0;
  for (const Product& product : products) {
    const auto& [a, b, c] = product;
    all.list[all.count] = {operand_of(a, 1), operand_of(b, 2), operand_of(c, 1),
                           static_cast<int32_t>(a.sizes[2])};
    all.block_ends[all.count++] = blocks += static_cast<int32_t>(blocks_of(c));
    if (all.count < Products::kMost && &product != &products.back()) continue;
    launch(dtype == DType::kFloat32 ? products_kernel<float> : of_half, {blocks, kThreads}, queue, all);
    all.count = blocks = 0;
  }
  return true;
}

}  // namespace torchext::matrix
