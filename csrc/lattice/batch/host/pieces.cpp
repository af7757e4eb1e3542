// Finds the pieces and cells that a lattice's edges share.
#include <algorithm>
#include <bit>
#include <numeric>

#include "core/errors.h"
#include "lattice/batch/tables.h"

namespace torchext::lattice {
namespace {

// Edges are cut at multiples of this many frames. Competing edges mostly differ near their ends, so on
// determinized lattices the pieces and the links to them come to a quarter of the edge-frames.
constexpr int32_t kPieceFrames = 16;

// An unrelated odd number for each position in a piece.
constexpr auto kWeights = [] {
  std::array<uint32_t, kPieceFrames> weights{};
  uint64_t state = 1;
  for (uint32_t& weight : weights) weight = static_cast<uint32_t>((state *= 0xd1342543de82ef95) >> 32) | 1;
  return weights;
}();

// The entries [first, first + length) of a lattice's pdfs and phones, from `frame` on.
struct Stretch {
  int32_t frame;
  int32_t first;
  int32_t length;
};

// Numbers distinct stretches in order of appearance.
class PieceSet {
 public:
  PieceSet(Ints pdfs, Ints phones, size_t most)
      : pdfs_(pdfs), phones_(phones), buckets_(std::bit_ceil((2 * most) + 2), -1) {}

  int32_t add(const Stretch& stretch) {
    const size_t mask = buckets_.size() - 1;
    for (size_t bucket = hash(stretch) & mask;; bucket = (bucket + 1) & mask) {
      int32_t& piece = buckets_[bucket];
      if (piece < 0) {
        piece = static_cast<int32_t>(pieces_.size());
        pieces_.push_back(stretch);
        return piece;
      }
      if (same(pieces_[piece], stretch)) return piece;
    }
  }

  const std::vector<Stretch>& pieces() const { return pieces_; }

 private:
  static Ints part(Ints values, const Stretch& stretch) {
    return values.empty() ? values : values.subspan(stretch.first, stretch.length);
  }

  size_t hash(const Stretch& stretch) const {
    constexpr uint64_t kMultiplier = 0x9e3779b97f4a7c15;
    // Independent products, which the compiler vectorises.
    uint32_t sum = 0;
    for (const Ints values : {part(pdfs_, stretch), part(phones_, stretch)}) {
      for (size_t i = 0; i < values.size(); ++i) sum += static_cast<uint32_t>(values[i]) * kWeights[i];
      sum = std::rotl(sum, 13);
    }
    return ((sum | (static_cast<uint64_t>(stretch.frame) << 32)) * kMultiplier) >> 32;
  }

  bool same(const Stretch& a, const Stretch& b) const {
    const auto equal = [&](Ints values) {
      return std::equal(part(values, a).begin(), part(values, a).end(), part(values, b).begin());
    };
    return a.frame == b.frame && a.length == b.length && equal(pdfs_) && equal(phones_);
  }

  Ints pdfs_;
  Ints phones_;
  std::vector<int32_t> buckets_;
  std::vector<Stretch> pieces_;
};

// A stable radix sort, with one pass for keys as small as real pdfs and frames.
template <class Key>
void sort_by(std::vector<int32_t>& order, const Key& key) {
  constexpr int kDigitBits = 16;
  constexpr uint32_t kDigitMask = (1U << kDigitBits) - 1;
  uint32_t any = 0;
  uint32_t all = ~0U;
  for (int32_t index = 0; index < std::ssize(order); ++index) {
    any |= key(index);
    all &= key(index);
  }
  for (const int shift : {0, kDigitBits}) {
    if (order.empty() || (((any ^ all) >> shift) & kDigitMask) == 0) continue;
    const auto digit = [&](int32_t index) { return (key(index) >> shift) & kDigitMask; };
    std::vector<int32_t> next(((any >> shift) & kDigitMask) + 1, 0);
    for (int32_t index = 0; index < std::ssize(order); ++index) ++next[digit(index)];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    std::vector<int32_t> sorted(order.size());
    for (const int32_t index : order) sorted[next[digit(index)]++] = index;
    order = std::move(sorted);
  }
}

}  // namespace

void list_pieces(const Topology& graph, Ints state_frames, Ints pdfs, Ints phones, Tables& tables) {
  const size_t edges = graph.sources.size();
  const size_t entries = edges == 0 ? 0 : graph.frame_ends.back();
  require(pdfs.size() == entries && (phones.empty() || phones.size() == entries),
          "the lattice's edges cover ", entries, " frames, but it has ", pdfs.size(), " pdfs and ",
          phones.size(), " phones");

  const size_t most_uses = std::min(entries, (entries / kPieceFrames) + (2 * edges));
  PieceSet distinct(pdfs, phones, most_uses);
  tables[kEdgeUseEnd].reserve(edges);
  tables[kUsePiece].reserve(most_uses);
  for (size_t edge = 0; edge < edges; ++edge) {
    // An unreachable edge has no place in time, and a dead end may run past the last frame.
    const int32_t start = state_frames[graph.sources[edge]];
    const int32_t stop = start < 0 ? start : std::min(start + graph.duration(edge), tables.frames);
    for (int32_t frame = start; frame < stop;) {
      const int32_t length = std::min(stop - frame, kPieceFrames - (frame % kPieceFrames));
      tables[kUsePiece].push_back(distinct.add({frame, graph.first_entry(edge) + (frame - start), length}));
      frame += length;
    }
    tables[kEdgeUseEnd].push_back(static_cast<int32_t>(tables[kUsePiece].size()));
  }

  int32_t slots = 0;
  for (const Stretch& piece : distinct.pieces()) tables[kPieceSlotEnd].push_back(slots += piece.length);
  std::vector<Claim> claims(slots);
  auto next = claims.begin();
  for (const Stretch& piece : distinct.pieces()) {
    for (int32_t i = 0; i < piece.length; ++i) {
      const Claim claim{piece.frame + i, pdfs[piece.first + i], phones.empty() ? 0 : phones[piece.first + i]};
      require(claim.phone >= 0, "frame ", claim.frame, ": expected a phone of 0 or more, got ", claim.phone);
      *next++ = claim;
    }
  }

  std::vector<int32_t> holders(slots);
  tables[kSlotCell].resize(slots);
  list_cells(claims, tables[kSlotCell], holders, tables);
  tables[kHolderPiece].resize(slots);
  for (int32_t slot = 0, piece = 0; slot < slots; ++slot) {
    if (slot == tables[kPieceSlotEnd][piece]) ++piece;
    tables[kHolderPiece][holders[slot]] = piece;
  }
  list_users(tables);
}

void list_cells(std::span<const Claim> claims, std::span<int32_t> cells, std::span<int32_t> holders,
                Tables& tables) {
  for (const Claim& claim : claims) {
    require(in_range(claim.pdf, std::numeric_limits<int32_t>::max()), "frame ", claim.frame,
            ": expected a pdf from 0 to 2^31 - 2, got ", claim.pdf);
    tables.pdf_count = std::max(tables.pdf_count, claim.pdf + 1);
  }
  std::vector<int32_t> order(claims.size());
  std::iota(order.begin(), order.end(), 0);
  sort_by(order, [&](int32_t index) { return static_cast<uint32_t>(claims[index].pdf); });
  sort_by(order, [&](int32_t index) { return static_cast<uint32_t>(claims[index].frame); });

  tables[kFrameCellEnd].assign(tables.frames, 0);
  for (const Column column : {kCellFrame, kCellPdf, kCellPhone, kCellHolderEnd})
    tables[column].reserve(claims.size());
  const auto add_cell = [&](const Claim& claim, int32_t first, int32_t last) {
    const auto cell = static_cast<int32_t>(tables[kCellPdf].size());
    for (int32_t holder = first; holder < last; ++holder) {
      cells[order[holder]] = cell;
      holders[order[holder]] = holder;
    }
    ++tables[kFrameCellEnd][claim.frame];
    tables[kCellFrame].push_back(claim.frame);
    tables[kCellPdf].push_back(claim.pdf);
    tables[kCellPhone].push_back(claim.phone);
    tables[kCellHolderEnd].push_back(last);
  };
  const auto count = static_cast<int32_t>(order.size());
  const auto at = [&](int32_t holder) -> const Claim& { return claims[order[holder]]; };
  for (int32_t first = 0, last = 0; first < count; first = last) {
    const Claim claim = at(first);
    bool mixed = false;
    for (; last < count && at(last).pdf == claim.pdf && at(last).frame == claim.frame; ++last) {
      mixed |= at(last).phone != claim.phone;
    }
    if (!mixed) {
      add_cell(claim, first, last);
      continue;
    }
    // Few pdfs serve several phones in one frame, so sorting those is cheaper than a third pass.
    std::ranges::sort(order.begin() + first, order.begin() + last, {},
                      [&](int32_t index) { return std::pair(claims[index].phone, index); });
    for (int32_t begin = first, end = first; begin < last; begin = end) {
      while (end < last && at(end).phone == at(begin).phone) ++end;
      add_cell(at(begin), begin, end);
    }
  }
  std::partial_sum(tables[kFrameCellEnd].begin(), tables[kFrameCellEnd].end(), tables[kFrameCellEnd].begin());
}

void list_users(Tables& tables) {
  std::vector<int32_t> edge_of_use;
  edge_of_use.reserve(tables[kUsePiece].size());
  for (int32_t edge = 0; const int32_t end : tables[kEdgeUseEnd]) edge_of_use.resize(end, edge++);
  Groups by_piece(tables[kUsePiece], static_cast<int64_t>(tables[kPieceSlotEnd].size()));
  for (int32_t& use : by_piece.members) use = edge_of_use[use];
  tables[kPieceUserEnd] = std::move(by_piece.ends);
  tables[kUserEdge] = std::move(by_piece.members);
}

}  // namespace torchext::lattice
