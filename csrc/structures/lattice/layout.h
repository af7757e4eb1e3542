// How lattices lie in memory. docs/internals/lattices.md draws these nouns.
//
//   cell   a distinct (frame, pdf, phone) of one lattice. Cells are sorted in that order.
//   piece  a stretch of frames with a cell for each, which many edges share. An edge is a list of pieces.
//   node   a state that lies on a complete path, in the order of one of the two sweeps.
//   arc    an edge in the order of one sweep. A node's incoming arcs are consecutive.
//   round  consecutive nodes that do not depend on one another, few enough for one GPU block.
//
// A lattice is one record: a header, then named columns of integers. Each column has just the bits that its
// values need. Indices count within the lattice, and -1 means none, so a batch is its records side by side.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/views.h"

namespace torchext::lattice {

// Changes whenever the meaning of a record's bytes does.
constexpr int32_t kLayoutVersion = 3;

// The kinds of rows. Kernels keep values for the first few, so a batch knows where each item's rows end.
enum Table : int8_t {
  kFrames,
  kEdges,
  kStates,
  kPieces,
  kCells,
  kSlots,    // a frame of a piece
  kHolders,  // the same, listed by cell
  kOptions,  // word lattices: a state of an HMM at a frame
  kBlocks,   // 16 bytes of the record
  kBatchTables,
  kUses = kBatchTables,  // a piece of an edge
  kUsers,                // the same, listed by piece
  kNodes,
  kArcs,
  kForwardRounds,
  kBackwardRounds,
  kStrays,  // an edge's frame that has no place in time
  kUnits,   // word lattices: an edge's HMM and duration
  kTableCount,
};

enum Direction : int8_t { kForward, kBackward };

// A column whose name ends in End holds the ends of consecutive lists. A score takes two columns.
enum Name : int8_t {
  // What the lattice is.
  kStateFrame,  // -1 where the start does not lead
  kSource,
  kTarget,
  kWord,
  kGraphScore,
  kStoredScore = kGraphScore + 2,
  kEdgeUseEnd = kStoredScore + 2,
  kUsePiece,
  kPieceSlotEnd,
  kSlotCell,
  kCellFrame,
  kCellPdf,
  kCellPhone,  // in a word lattice, ~phone for a cell that is never correct
  kSlotLabel,
  kEdgeLabel,  // in its place where no edge has several frames
  kStrayEdge,
  kStrayPdf,
  kStrayPhone,
  kStrayLabel,
  kEdgeUnitEnd,
  kUnitName,
  kUnitFrames,

  // The plan. Both links are also kept in reverse, so that sums over them need no atomics.
  kPieceUserEnd,
  kUserEdge,
  kCellHolderEnd,
  kHolderPiece,
  kCellJoinsNext,  // 1 if the next cell differs only in its phone
  // These have a column for each direction.
  kStateNode,
  kEdgeArc = kStateNode + 2,
  kNodeArcEnd = kEdgeArc + 2,
  kRoundFirstNode = kNodeArcEnd + 2,
  kRoundShape = kRoundFirstNode + 2,
  // What align_edges needs to fill in a word lattice's kSlotCell and kHolderPiece.
  kPieceMatrix = kRoundShape + 2,  // where its HMM's transitions begin
  kPieceStates,
  kPieceFirstOption,
  kPieceTrellisEnd,  // counts frames times states, as the holders do
  kSlotRank,         // among the pieces that share its options
  kOptionCell,
  kOptionFirstHolder,
  kNameCount,
};

TORCHEXT_HD constexpr Name operator+(Name name, Direction direction) {
  return static_cast<Name>(static_cast<int>(name) + static_cast<int>(direction));
}

struct Facts {
  enum Flag : uint8_t {
    kHasPhones = 1,
    kHasLabels = 2,
    kLabelsArePdfs = 4,  // plus 1, so that no column holds them
    kNeedsModel = 8,
    kHasUnits = 16,  // a word lattice
  };

  int32_t flags = 0;
  int32_t finals = 0;      // how many of the last edges stand for a file's final weights
  int32_t most_words = 0;  // on any path
  int32_t pdf_count = 0;   // the largest pdf + 1

  TORCHEXT_HD bool has(Flag flag) const { return (flags & flag) != 0; }
};

// Row i of a column is base + i * step + the i-th field of `bits` bits from the record's word `offset` on.
struct alignas(16) Encoding {
  uint32_t offset = 0;
  int32_t size = 0;
  int32_t base = 0;
  uint16_t bits = 0;
  uint16_t step = 0;
};

struct Header {
  Encoding columns[kNameCount];
  Facts facts;
  int32_t version;
  int32_t rows[kTableCount];
  int32_t unused[2];
};
constexpr int64_t kBlockWords = 4;
constexpr int64_t kHeaderWords = sizeof(Header) / sizeof(uint32_t);
static_assert(sizeof(Header) == offsetof(Header, unused) + sizeof(Header::unused));
// A field is read as two whole words, so this many follow the last column.
constexpr int64_t kSpareWords = 2;

// Reads like an Array: outside it there is only the fallback.
struct Column {
  const uint32_t* words = nullptr;
  int32_t size = 0;
  uint32_t bits = 0;
  uint32_t mask = 0;
  uint32_t base = 0;
  uint32_t step = 0;

  // An array of indices plus 1, so that zeros are none. A word must follow it.
  TORCHEXT_HD static Column of(Array<const int32_t> array) {
    return {reinterpret_cast<const uint32_t*>(array.data), array.size, 32, ~0U, ~0U};
  }

  TORCHEXT_HD bool has(int32_t row) const { return static_cast<uint32_t>(row) < static_cast<uint32_t>(size); }
  TORCHEXT_HD int32_t get(int32_t row, int32_t fallback) const {
    return has(row) ? decode(fetch(row), row) : fallback;
  }
  TORCHEXT_HD int32_t operator[](int32_t row) const { return get(row, 0); }

  // Where a row's field begins.
  TORCHEXT_HD const uint32_t* word_of(uint32_t row) const {
    return words + static_cast<uint32_t>(uint64_t{bits} * row / 32);
  }

  // The two halves of a read, for a kernel that has other work to do in between. The row must exist.
  TORCHEXT_HD uint64_t fetch(int32_t row) const {
    uint64_t field = 0;
    const uint32_t* at = word_of(row);
#ifdef __CUDA_ARCH__
    field = __ldg(at) | (uint64_t{__ldg(at + 1)} << 32U);
#else
    std::memcpy(&field, at, sizeof(field));
#endif
    return field;
  }
  TORCHEXT_HD int32_t decode(uint64_t field, int32_t row) const {
    const auto index = static_cast<uint32_t>(row);
#ifdef __CUDA_ARCH__
    const uint32_t low = __funnelshift_r(field, field >> 32U, bits * index);
#else
    const auto low = static_cast<uint32_t>(field >> ((bits * index) % 32));
#endif
    return static_cast<int32_t>((low & mask) + base + (index * step));
  }
};

// A float64 as its two halves. The lower is rotated, so that what float32 can hold takes 3 bits of it.
struct ScoreColumn {
  static constexpr unsigned kTurn = 3;
  Column high;
  Column low;

  TORCHEXT_HD static int32_t half(double score, bool lower) {
    const auto bits = __builtin_bit_cast(uint64_t, score);
    const auto rest = static_cast<uint32_t>(bits);
    return static_cast<int32_t>(lower ? (rest << kTurn) | (rest >> (32 - kTurn)) : bits >> 32U);
  }
  TORCHEXT_HD static double whole(int32_t high, int32_t low) {
    const auto rest = static_cast<uint32_t>(low);
    const uint64_t upper = uint64_t{static_cast<uint32_t>(high)} << 32U;
    return __builtin_bit_cast(double, upper | (rest >> kTurn) | (rest << (32 - kTurn)));
  }
  TORCHEXT_HD double operator[](int32_t row) const { return whole(high[row], low[row]); }
};

// For each row of one table, a list of rows of another.
struct Links {
  Column ends;
  Column entries;

  // The entries of rows first..last, both included.
  TORCHEXT_HD Range span(int32_t first, int32_t last) const {
    const int32_t begin = clamped(ends[first - 1], 0, entries.size);
    return {begin, clamped(ends[last], begin, entries.size)};
  }
  TORCHEXT_HD Range operator[](int32_t row) const { return span(row, row); }
};

// One lattice. Damage makes columns empty or wrong, and leads to no other memory.
class Record {
 public:
  TORCHEXT_HD Record(const uint32_t* words, int64_t count)
      : words_(words), count_(count < kHeaderWords + kSpareWords ? 0 : count) {}

  TORCHEXT_HD bool has_header() const { return count_ > 0; }
  TORCHEXT_HD const Header& header() const { return *reinterpret_cast<const Header*>(words_); }
  TORCHEXT_HD Facts facts() const { return has_header() ? header().facts : Facts{}; }

  TORCHEXT_HD Column operator[](Name name) const {
    if (listed_) return columns_[name];
    if (!has_header()) return {};
    const Encoding code = header().columns[name];
    const uint32_t bits = smaller<uint32_t>(code.bits, 32);
    const auto used = static_cast<int64_t>(uint64_t{bits} * static_cast<uint32_t>(code.size) / 32);
    const bool fits = code.offset + used + kSpareWords <= count_;
    return {words_ + code.offset,
            fits ? larger(code.size, 0) : 0,
            bits,
            static_cast<uint32_t>((uint64_t{1} << bits) - 1),
            static_cast<uint32_t>(code.base),
            code.step};
  }

  TORCHEXT_HD ScoreColumn scores(Name name) const {
    return {(*this)[name], (*this)[static_cast<Name>(name + 1)]};
  }

  // A column of rounds, which are not packed.
  TORCHEXT_HD Array<const int32_t> plain(Name name) const {
    const Column column = (*this)[name];
    return {reinterpret_cast<const int32_t*>(column.words), column.bits == 32 ? column.size : 0};
  }

  // Every entry costs a record some bit, which bounds the time that a damaged one can take.
  TORCHEXT_HD Links links(Name ends, Name entries) const {
    Links links{(*this)[ends], (*this)[entries]};
    links.entries.size = static_cast<int32_t>(smaller<int64_t>(links.entries.size, 32 * count_));
    return links;
  }

 protected:
  // Whether a Directory serves. Testing the pointer would leave both ways in the GPU's code.
  bool listed_ = false;
  const Column* columns_ = nullptr;

 private:
  const uint32_t* words_;
  int64_t count_;
};

// A GPU lane takes up to kArcsPerLane of a node's arcs, so a node gets 1, 4 or 32 lanes by its degree.
// A round lists its wide nodes, then the medium ones, then the narrow ones.
constexpr int kRoundLanes = 256;
constexpr int kArcsPerLane = 4;
constexpr int kMediumLanes = 4;
constexpr int kWideLanes = 32;

struct RoundShape {
  int32_t wide = 0;
  int32_t medium = 0;
  int32_t narrow = 0;

  TORCHEXT_HD int32_t nodes() const { return wide + medium + narrow; }
  TORCHEXT_HD int32_t lanes() const { return (wide * kWideLanes) + (medium * kMediumLanes) + narrow; }
  TORCHEXT_HD int32_t pack() const { return wide | (medium << 8) | (narrow << 16); }
  TORCHEXT_HD static RoundShape unpack(int32_t bits) {
    return {bits & 0xff, (bits >> 8) & 0xff, (bits >> 16) & 0xfff};
  }
};

struct Batch {
  const uint32_t* records = nullptr;
  Array<const int32_t> ends;  // [kBatchTables, items]
  int32_t items = 0;
  int32_t totals[kBatchTables] = {};  // slots, holders and options count for word lattices only
  // What align_edges adds to word lattices. The first two stand in for the records' columns; see Column::of.
  Array<const int32_t> slot_cells;
  Array<const int32_t> holder_pieces;
  Array<const double> piece_scores;  // HMM transitions
  int64_t longest = 0;
  int64_t most_words = 0;
  int64_t pdf_count = 0;
  bool has_phones = false;

  // Each item's rows.
  TORCHEXT_HD Lists rows(Table table) const {
    return {{ends.data + (int64_t{table} * items), items}, totals[table]};
  }
};

// All of an item's columns and rows. Finding one takes longer than reading from it, so threads share these.
struct Directory {
  Column columns[kNameCount];
  Range rows[kBatchTables];
};

// An item of a batch.
class Lattice : public Record {
 public:
  TORCHEXT_HD Lattice(const Batch& batch, int32_t item) : Lattice(batch, item, batch.rows(kBlocks)[item]) {}
  TORCHEXT_HD Lattice(const Batch& batch, int32_t item, const Directory& directory)
      : Lattice(batch, item, directory.rows[kBlocks]) {
    listed_ = true;
    columns_ = directory.columns;
    rows_ = directory.rows;
  }

  TORCHEXT_HD int32_t item() const { return item_; }
  TORCHEXT_HD Range rows(Table table) const { return listed_ ? rows_[table] : batch_->rows(table)[item_]; }

  // Its share of an array that has an entry for each of the batch's rows, or is empty.
  template <class T>
  TORCHEXT_HD Array<T> part(Array<T> array, Table table) const {
    const Range own = rows(table);
    return own.end <= array.size ? Array<T>{array.data + own.begin, own.size()} : Array<T>{};
  }

  TORCHEXT_HD Links edge_pieces() const { return links(kEdgeUseEnd, kUsePiece); }
  TORCHEXT_HD Links piece_edges() const { return links(kPieceUserEnd, kUserEdge); }
  TORCHEXT_HD Links piece_cells() const {
    return aligned(links(kPieceSlotEnd, kSlotCell), batch_->slot_cells, kSlots);
  }
  TORCHEXT_HD Links cell_pieces() const {
    return aligned(links(kCellHolderEnd, kHolderPiece), batch_->holder_pieces, kHolders);
  }
  // Then the passes skip that layer.
  TORCHEXT_HD bool pieces_are_cells() const {
    return batch_->piece_scores.size == 0 && (*this)[kSlotCell].step != 0;
  }

 private:
  TORCHEXT_HD Lattice(const Batch& batch, int32_t item, const Range& blocks)
      : Record(batch.records + (blocks.begin * kBlockWords), blocks.size() * kBlockWords),
        batch_(&batch),
        item_(item) {}

  TORCHEXT_HD Links aligned(const Links& links, Array<const int32_t> entries, Table table) const {
    return entries.size == 0 ? links : Links{links.ends, Column::of(part(entries, table))};
  }

  const Batch* batch_;
  int32_t item_;
  const Range* rows_ = nullptr;
};

}  // namespace torchext::lattice
