// Pairs of sequences, as every alignment kernel sees them.
#pragma once

#include "core/fault.h"
#include "core/workspace.h"

namespace torchext::align {

constexpr int64_t kLongest = int64_t{1} << 28;
constexpr int kByteValues = 256;

// Faults of side b follow those of side a.
enum FaultKind : int8_t { kBadLength = 1, kBadSymbol = 3, kHugeScores = 5 };

// A sequence's length, or -1 after reporting a bad one.
TORCHEXT_HD int32_t checked_length(const Indices& lengths, int64_t item, int64_t width, int32_t side,
                                   const FaultLog& faults) {
  const int64_t length = lengths.given ? lengths(item) : width;
  if (in_range(length, width + 1)) return static_cast<int32_t>(length);
  faults.report(kBadLength + side, item, 0, length);
  return -1;
}

struct Sequence {
  const void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::kUInt8;

  template <class T>
  TORCHEXT_HD T get(int64_t position) const {
    return static_cast<const T*>(data)[position * stride];
  }
  TORCHEXT_HD int64_t operator[](int64_t position) const {
    if (dtype == DType::kUInt8) return get<uint8_t>(position);
    return dtype == DType::kInt32 ? get<int32_t>(position) : get<int64_t>(position);
  }
  TORCHEXT_HD int64_t element_bytes() const {
    if (dtype == DType::kUInt8) return 1;
    return dtype == DType::kInt32 ? 4 : 8;
  }
  TORCHEXT_HD Sequence shifted(int64_t elements) const {
    return {static_cast<const char*>(data) + (elements * element_bytes()), stride, dtype};
  }
  TORCHEXT_HD Sequence from(int64_t position) const { return shifted(position * stride); }
};

struct Side {
  Strided symbols;
  Indices lengths;
  const uint8_t* rejected = nullptr;  // marks the items with a symbol that the matrix lacks
  int32_t id = 0;                     // 0 for a, 1 for b

  TORCHEXT_HD int64_t count() const { return symbols.sizes[0]; }
  TORCHEXT_HD int32_t width() const { return static_cast<int32_t>(symbols.sizes[1]); }
  TORCHEXT_HD Sequence sequence(int64_t item) const {
    return Sequence{symbols.data, symbols.strides[1], symbols.dtype}.shifted(symbols.offset(item));
  }
  TORCHEXT_HD int32_t length(int64_t item, const FaultLog& faults) const {
    if (rejected != nullptr && rejected[item] != 0) return -1;
    return checked_length(lengths, item, width(), id, faults);
  }
};

// An invalid pair is empty.
struct Pair {
  Sequence rows;
  Sequence columns;
  int64_t output = 0;
  int32_t height = 0;
  int32_t width = 0;
  bool valid = false;
};

struct Pairs {
  Side rows;
  Side columns;
  bool all = false;  // every item against every item; the rows' item changes fastest
  FaultLog faults;

  TORCHEXT_HD int64_t count() const {
    if (all) return rows.count() * columns.count();
    return rows.count() == 1 ? columns.count() : rows.count();
  }
  TORCHEXT_HD int32_t height() const { return rows.width(); }
  TORCHEXT_HD int32_t width() const { return columns.width(); }
  TORCHEXT_HD bool has(DType dtype) const {
    return rows.symbols.dtype == dtype || columns.symbols.dtype == dtype;
  }
  TORCHEXT_HD bool bytes() const { return !has(DType::kInt32) && !has(DType::kInt64); }

  TORCHEXT_HD int64_t output_of(int64_t row_item, int64_t column_item) const {
    if (!all) return larger(row_item, column_item);
    return rows.id == 0 ? (row_item * columns.count()) + column_item
                        : (column_item * rows.count()) + row_item;
  }
  TORCHEXT_HD Pair items(int64_t row_item, int64_t column_item) const {
    const int64_t output = output_of(row_item, column_item);
    const int32_t down = rows.length(row_item, faults);
    const int32_t across = columns.length(column_item, faults);
    const bool valid = down >= 0 && across >= 0;
    return {rows.sequence(row_item),
            columns.sequence(column_item),
            output,
            valid ? down : 0,
            valid ? across : 0,
            valid};
  }
  // The rows' first item, whatever is wrong with any of the columns'.
  TORCHEXT_HD Pair rows_alone() const {
    return {.rows = rows.sequence(0), .columns = {}, .height = larger(rows.length(0, faults), 0)};
  }
  TORCHEXT_HD Pair pair(int64_t index) const {
    if (all) return items(index % rows.count(), index / rows.count());
    return items(rows.count() == 1 ? 0 : index, columns.count() == 1 ? 0 : index);
  }
};

// What the Params of operators on Pairs begin with.
struct PairParams {
  Pairs pairs;
  int64_t* results = nullptr;

  TORCHEXT_HD int64_t count() const { return pairs.count(); }
  TORCHEXT_HD int32_t height() const { return pairs.height(); }
  TORCHEXT_HD int32_t width() const { return pairs.width(); }
  TORCHEXT_HD Pair pair(int64_t index) const { return pairs.pair(index); }
};

// Reads a sequence one step before each symbol is needed, which hides the GPU's latency. Stored is the
// element type, where it is known.
template <class Symbol, class Stored = void>
class Reader {
 public:
  TORCHEXT_HD void begin(const Sequence& sequence, int32_t length, Symbol past_end = 0) {
    address_ = static_cast<const char*>(sequence.data);
    step_ = sequence.stride * sequence.element_bytes();
    dtype_ = sequence.dtype;
    last_ = length - 1;
    past_end_ = past_end;
    next_ = length > 0 ? read() : past_end;
  }
  // For positions 0, 1, 2 and so on.
  TORCHEXT_HD Symbol take(int32_t position) {
    const Symbol symbol = next_;
    address_ += step_;
    next_ = position < last_ ? read() : past_end_;
    return symbol;
  }

 private:
  template <class T>
  TORCHEXT_HD Symbol load() const {
#ifdef __CUDA_ARCH__
    return static_cast<Symbol>(__ldg(reinterpret_cast<const T*>(address_)));
#else
    return static_cast<Symbol>(*reinterpret_cast<const T*>(address_));
#endif
  }
  TORCHEXT_HD Symbol read() const {
    if constexpr (std::is_void_v<Stored>) {
      if (dtype_ == DType::kUInt8) return load<uint8_t>();
      if constexpr (sizeof(Symbol) == sizeof(int64_t)) {
        if (dtype_ == DType::kInt64) return load<int64_t>();
      }
      return load<int32_t>();
    } else {
      return load<Stored>();
    }
  }

  const char* address_ = nullptr;
  int64_t step_ = 0;
  DType dtype_ = DType::kUInt8;
  int32_t last_ = 0;
  Symbol past_end_ = 0;
  Symbol next_ = 0;
};

}  // namespace torchext::align
