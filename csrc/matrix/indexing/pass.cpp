#include "matrix/indexing/indexing.h"
#include "matrix/strips.h"

namespace torchext::matrix {
namespace {

// A step that picks columns owns one column of several rows, and so reads its indices once for all of them.
constexpr int kBand = 8;

Cells bands_of(const Strided& view) {
  return {view.sizes[0], divide_up(view.sizes[1], kBand), view.sizes[2]};
}

template <class T>
struct Band {
  Cell cell;
  int rows;

  TORCHEXT_DEVICE Band(Cell at, const Strided& view)
      : cell{at.i, at.j * kBand, at.k},
        rows(static_cast<int>(smaller<int64_t>(view.sizes[1] - cell.j, kBand))) {}

  TORCHEXT_DEVICE void load(const Strided& view, int64_t column, Wide<T> (&values)[kBand]) const {
    const T* at = view.at<T>(cell.i, cell.j, column);
    TORCHEXT_UNROLL
    for (int r = 0; r < kBand; ++r) values[r] = at[smaller(r, rows - 1) * view.strides[1]];
  }

  TORCHEXT_DEVICE void add(const Strided& view, int64_t column, double (&sums)[kBand]) const {
    Wide<T> values[kBand];
    load(view, column, values);
    TORCHEXT_UNROLL
    for (int r = 0; r < kBand; ++r) sums[r] += values[r];
  }

  template <class Real>
  TORCHEXT_DEVICE void store(const Strided& view, const Real (&values)[kBand]) const {
    T* at = view.at<T>(cell.i, cell.j, cell.k);
    TORCHEXT_UNROLL
    for (int r = 0; r < kBand; ++r) {
      if (r < rows) at[r * view.strides[1]] = static_cast<Wide<T>>(values[r]);
    }
  }
};

// The row or column to read; -1 for zeros, and less for a bad index.
TORCHEXT_DEVICE int64_t source(const Gathering& op, int64_t position, int64_t size) {
  const int64_t value = op.index(position);
  if (value >= -1 && value < size) return value;
  op.faults.report(1, position, 0, value);
  return -2;
}

template <class Visit>
TORCHEXT_DEVICE void for_readers(const Collecting& op, int64_t n, const Visit& visit) {
  const int64_t end = smaller(op.starts(n + 1), op.order.sizes[0]);
  TORCHEXT_NO_UNROLL
  for (int64_t entry = larger<int64_t>(op.starts(n), 0); entry < end; ++entry) {
    const int64_t reader = op.order(entry);
    if (in_range(reader, op.order.sizes[0])) visit(reader);
  }
}

TORCHEXT_DEVICE bool is_range(int64_t begin, int64_t end, int64_t width) {
  return 0 <= begin && begin <= end && end <= width;
}

// The first and last range that hold a column, in a form that starts as zeros and only grows.
struct Holders {
  int64_t from_end;  // K - first
  int64_t end;       // last + 1
};

// Negative if the length is bad.
TORCHEXT_DEVICE int64_t length_of(const Splicing& op, int64_t item) {
  if (!op.lengths.given) return op.in.sizes[1];
  const int64_t frames = op.lengths(item);
  if (in_range(frames, op.in.sizes[1] + 1)) return frames;
  op.faults.report(1, item, 0, frames);
  return -1;
}

}  // namespace

void gather_rows(const Gathering& op, Queue queue) {
  const auto copy = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Strip<T> strip(cell.k, op.out.sizes[2]);
    const int64_t row = source(op, cell.j, op.in.sizes[1]);
    typename Strip<T>::Values values;
    if (row >= 0) values = strip.load(op.in, cell.i, row);
    strip.store(op.out, cell.i, cell.j, 0,
                [&](int e) { return row < 0 ? nan_if<Wide<T>>(row < -1) : values[e]; });
  };
  for_each_strip(copy, op.out, queue);
}

void gather_columns(const Gathering& op, Queue queue) {
  const auto copy = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Band<T> band(cell, op.out);
    const int64_t column = source(op, cell.k, op.in.sizes[2]);
    Wide<T> values[kBand];
    for (auto& value : values) value = nan_if<Wide<T>>(column < -1);
    if (column >= 0) band.load(op.in, column, values);
    band.store(op.out, values);
  };
  for_each_cell(copy, bands_of(op.out), op.out.dtype, queue);
}

void collect_rows(const Collecting& op, Queue queue) {
  const auto collect = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Strip<T> strip(cell.k, op.out.sizes[2]);
    double sums[kStrip] = {};
    for_readers(op, cell.j, [&](int64_t row) {
      const auto values = strip.load(op.in, cell.i, row);
      TORCHEXT_UNROLL
      for (int e = 0; e < kStrip; ++e) sums[e] += values[e];
    });
    strip.store(op.out, cell.i, cell.j, 0, [&](int e) { return sums[e]; });
  };
  for_each_strip(collect, op.out, queue);
}

void collect_columns(const Collecting& op, Queue queue) {
  const auto collect = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Band<T> band(cell, op.out);
    double sums[kBand] = {};
    for_readers(op, cell.k, [&](int64_t column) { band.add(op.in, column, sums); });
    band.store(op.out, sums);
  };
  for_each_cell(collect, bands_of(op.out), op.out.dtype, queue);
}

void sum_ranges(const ColumnRanges& op, Queue queue) {
  const auto add = TORCHEXT_LAMBDA<class T>(Cell cell) {
    constexpr int kLoads = 8;
    const int64_t begin = op.bounds(cell.k, 0);
    const int64_t end = op.bounds(cell.k, 1);
    const bool good = is_range(begin, end, op.in.sizes[2]);
    if (!good) op.faults.report(1, cell.k, begin, end);
    auto sum = nan_if<double>(!good);
    for (int64_t column = begin; good && column < end; column += kLoads) {
      const T* at = op.in.at<T>(cell.i, cell.j, column);
      Wide<T> part = 0;
      TORCHEXT_UNROLL
      for (int e = 0; e < kLoads; ++e) part += e < end - column ? Wide<T>(at[e * op.in.strides[2]]) : 0;
      sum += part;
    }
    *op.out.at<T>(cell.i, cell.j, cell.k) = static_cast<Wide<T>>(sum);
  };
  for_each_cell(add, elements_of(op.out), op.out.dtype, queue);
}

void sum_ranges_gradient(const ColumnRanges& op, Workspace& work) {
  static constexpr int kSharers = 32;  // steps that share a range
  const int64_t count = op.bounds.sizes[0];
  const int64_t width = op.out.sizes[2];
  auto* holders = work.allocate<Holders>(width);
  backend::fill_bytes(holders, 0, width * sizeof(Holders), work.queue());
  const auto find_holders = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t k = index / kSharers;
    const int64_t begin = op.bounds(k, 0);
    const int64_t end = op.bounds(k, 1);
    if (!is_range(begin, end, width)) return;
    for (int64_t column = begin + (index % kSharers); column < end; column += kSharers) {
      atomic_max(&holders[column].from_end, count - k);
      atomic_max(&holders[column].end, k + 1);
    }
  };
  for_each(find_holders, count * kSharers, work.queue());

  const auto collect = TORCHEXT_LAMBDA<class T>(Cell cell) {
    const Band<T> band(cell, op.out);
    const Holders own = holders[cell.k];
    double sums[kBand] = {};
    for (int64_t k = count - own.from_end; k < own.end; ++k) {
      const int64_t begin = op.bounds(k, 0);
      const int64_t end = op.bounds(k, 1);
      if (begin <= cell.k && cell.k < end && is_range(begin, end, width)) band.add(op.in, k, sums);
    }
    band.store(op.out, sums);
  };
  for_each_cell(collect, bands_of(op.out), op.out.dtype, work.queue());
}

// A step copies one strip for one offset, so that the result is written in order.
void splice(const Splicing& op, Queue queue) {
  const Divisor copies(op.count);
  const auto copy = TORCHEXT_LAMBDA<class T, bool kWhole>(Cell cell) {
    const Strip<T, kWhole> strip(cell.k, op.in.sizes[2]);
    const int64_t frame = copies.quotient(cell.j);
    const int64_t k = cell.j - (frame * op.count);
    const int64_t frames = length_of(op, cell.i);
    const auto fill = nan_if<Wide<T>>(frames < 0);
    const bool valid = frame < frames;
    typename Strip<T, kWhole>::Values values;
    if (valid) values = strip.load(op.in, cell.i, clamped<int64_t>(frame + op.offsets[k], 0, frames - 1));
    strip.store(op.out, cell.i, frame, k * strip.width, [&](int e) { return valid ? values[e] : fill; });
  };
  for_each_cell(copy, {op.in.sizes[0], op.in.sizes[1] * op.count, strips_in(op.in.sizes[2])}, {op.in, op.out},
                queue);
}

// Each input frame collects from the frames that read it: one for each offset, or a stretch at either end.
void splice_gradient(const Splicing& op, Queue queue) {
  const auto collect = TORCHEXT_LAMBDA<class T, bool kWhole>(Cell cell) {
    const Strip<T, kWhole> strip(cell.k, op.out.sizes[2]);
    const int64_t frames = length_of(op, cell.i);
    // The loop below waits for each offset in turn, so every frame first asks for its own row of `in`.
    if (kOnGpu && kWhole && cell.j < frames) {
      const T* at = strip.start(op.in, cell.i, cell.j, 0, 0);
      const int64_t apart = strip.start(op.in, cell.i, cell.j, 0, 1) - at;
      TORCHEXT_NO_UNROLL
      for (int k = 0; k < op.count; ++k, at += strip.width) {
        if (op.offsets[k] == 0) continue;
        prefetch(at);
        prefetch(at + apart);
      }
    }
    double sums[kStrip];
    for (auto& sum : sums) sum = nan_if<double>(frames < 0);
    for (int k = 0; k < op.count && cell.j < frames; ++k) {
      const int64_t reader = cell.j - op.offsets[k];
      const int64_t last = cell.j == frames - 1 ? cell.j : smaller(reader, frames - 1);
      TORCHEXT_NO_UNROLL
      for (int64_t t = cell.j == 0 ? 0 : larger<int64_t>(reader, 0); t <= last; ++t) {
        const auto values = strip.load(op.in, cell.i, t, k * strip.width);
        TORCHEXT_UNROLL
        for (int e = 0; e < kStrip; ++e) sums[e] += values[e];
      }
    }
    strip.store(op.out, cell.i, cell.j, 0, [&](int e) { return sums[e]; });
  };
  for_each_cell(collect, strips_of(op.out), {op.in, op.out}, queue);
}

}  // namespace torchext::matrix
