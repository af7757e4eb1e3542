// Finds the pieces that a lattice's edges share.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/errors.h"
#include "parallel/algorithms.h"
#include "structures/lattice/host/prepare.h"
#include "structures/lattice/shifts.h"

namespace torchext::lattice {
namespace {

// Edges are cut at multiples of this many frames. Competing edges mostly differ near their ends, so on
// determinized lattices the pieces and the links to them come to a quarter of the edge-frames.
constexpr int32_t kPieceFrames = 16;

// The entries [first, first + length) of the frame lists, from `frame` on.
struct Stretch {
  int32_t frame;
  int32_t first;
  int32_t length;
};

// A piece's worth of one list, with zeros after the stretch. Work on it needs no branch on the length.
struct Lanes {
  std::array<uint32_t, kPieceFrames> values{};

  Lanes(Span list, const Stretch& stretch) {
    if (stretch.first + kPieceFrames > std::ssize(list)) {
      std::copy_n(&list[stretch.first], stretch.length, values.begin());
      return;
    }
    const int32_t* from = &list[stretch.first];
#pragma GCC unroll 1
    for (int32_t i = 0; i < kPieceFrames; ++i)
      values[i] = from[i] & -static_cast<int32_t>(i < stretch.length);
  }

  uint32_t hash() const {
    // An unrelated odd number for each position.
    static constexpr auto kWeights = [] {
      std::array<uint32_t, kPieceFrames> weights{};
      uint64_t state = 1;
      for (uint32_t& weight : weights)
        weight = static_cast<uint32_t>((state *= 0xd1342543de82ef95) >> 32) | 1;
      return weights;
    }();
    uint32_t sum = 0;
#pragma GCC unroll 1
    for (int32_t i = 0; i < kPieceFrames; ++i) sum += values[i] * kWeights[i];
    return sum;
  }

  bool operator==(const Lanes& other) const {
    uint32_t any = 0;
#pragma GCC unroll 1
    for (int32_t i = 0; i < kPieceFrames; ++i) any |= values[i] ^ other.values[i];
    return any == 0;
  }
};

// The part of an edge that has a place in time. An unreachable edge has none, and a dead end may run past
// the last frame.
Stretch placed_part(const HostDraft& draft, const Topology& graph, size_t edge) {
  const int32_t start = draft[kStateFrame][graph.sources[edge]];
  const int32_t room = start < 0 ? 0 : larger(draft.rows(kFrames) - start, 0);
  return {start, graph.first_entry(edge), std::min(graph.duration(edge), room)};
}

int32_t entry_of(Span values, int32_t entry) { return values.empty() ? 0 : values[entry]; }

// Keeps the frames that no piece holds, so that the lattice can be unpacked whole.
void list_strays(HostDraft& draft, const Topology& graph, const FrameLists& lists) {
  std::vector<std::pair<int32_t, int32_t>> strays;
  for (size_t edge = 0; edge < graph.sources.size(); ++edge) {
    const Stretch placed = placed_part(draft, graph, edge);
    for (int32_t entry = placed.first + placed.length; entry < graph.frame_ends[edge]; ++entry) {
      strays.emplace_back(edge, entry);
    }
  }
  const auto add = [&](Name name, const auto& value) {
    std::ranges::transform(strays, draft.add(name, kStrays, std::ssize(strays)).data, value);
  };
  add(kStrayEdge, [](auto stray) { return stray.first; });
  add(kStrayPdf, [&](auto stray) { return lists.pdfs[stray.second]; });
  add(kStrayPhone, [&](auto stray) { return entry_of(lists.phones, stray.second); });
  add(kStrayLabel, [&](auto stray) { return entry_of(lists.labels, stray.second); });
}

// For a lattice whose edges have at most one frame.
void link_edges(HostDraft& draft, const Topology& graph, const FrameLists& lists) {
  const int32_t edges = draft.rows(kEdges);
  const Array<int32_t> frames = draft.work.scratch<int32_t>(edges);
  for (int32_t edge = 0; edge < edges; ++edge) {
    const Stretch placed = placed_part(draft, graph, edge);
    frames.data[edge] = placed.length > 0 ? placed.frame : -1;
  }
  const auto by_edge = [&](Span list) {
    const Array<int32_t> values = draft.work.scratch<int32_t>(list.empty() ? 0 : edges);
    for (int32_t edge = 0; edge < values.size; ++edge) {
      values.data[edge] = list[larger(graph.frame_ends[edge] - 1, 0)];
    }
    return values;
  };
  draft.set(kEdgeLabel, kEdges, by_edge(lists.labels));
  link_single_frames(draft.work, draft, {frames, by_edge(lists.pdfs), by_edge(lists.phones)});
}

// Gives each slot a claim. Most repeat a recent one, which is looked up so that there are fewer to sort.
Claims claim_cells(Workspace& work, std::span<const Stretch> pieces, const FrameLists& lists,
                   Array<int32_t> slots) {
  const size_t mask = std::min<size_t>(std::bit_ceil<size_t>(slots.size), size_t{1} << 14U) - 1;
  int32_t* recent = work.filled<int32_t>(static_cast<int64_t>(mask) + 1, 0).data;
  auto* frames = work.allocate<int32_t>(slots.size);
  auto* pdfs = work.allocate<int32_t>(slots.size);
  auto* phones = work.allocate<int32_t>(slots.size);
  int32_t count = 0;
  for (const Stretch piece : pieces) {
    for (int32_t i = 0; i < piece.length; ++i) {
      const int32_t frame = frames[count] = piece.frame + i;
      const int32_t pdf = pdfs[count] = lists.pdfs[piece.first + i];
      const int32_t phone = phones[count] = entry_of(lists.phones, piece.first + i);
      int32_t& claim = recent[((static_cast<size_t>(pdf) * 37) + frame) & mask];
      const bool differs = ((frames[claim] ^ frame) | (pdfs[claim] ^ pdf) | (phones[claim] ^ phone)) != 0;
      *slots.data++ = claim = differs ? count : claim;
      count += claim == count ? 1 : 0;
    }
  }
  return {{frames, count}, {pdfs, count}, {phones, lists.phones.empty() ? 0 : count}};
}

// Lists each edge's pieces, and returns the stretch at which each was first seen.
std::vector<Stretch> share_stretches(HostDraft& draft, const Topology& graph, const FrameLists& lists) {
  const size_t edges = graph.sources.size();
  const size_t most_uses = std::min(lists.pdfs.size(), (lists.pdfs.size() / kPieceFrames) + (2 * edges));
  // A label tells its pdf and phone.
  const Span main = lists.labels.empty() ? lists.pdfs : lists.labels;
  const Span phones = lists.labels.empty() ? lists.phones : Span();
  const auto hash_of = [&](const Stretch& stretch) {
    uint32_t sum = Lanes(main, stretch).hash() + stretch.length;
    if (!phones.empty()) sum += std::rotl(Lanes(phones, stretch).hash(), 13);
    return sum | (static_cast<uint64_t>(stretch.frame) << 32U);
  };
  const auto same = [&](const Stretch& a, const Stretch& b) {
    return a.frame == b.frame && a.length == b.length && Lanes(main, a) == Lanes(main, b) &&
           (phones.empty() || Lanes(phones, a) == Lanes(phones, b));
  };
  Numbering<Stretch> distinct(most_uses);
  const Array<int32_t> use_ends = draft.add(kEdgeUseEnd, kEdges, std::ssize(graph.sources));
  Array<int32_t> uses{draft.work.allocate<int32_t>(static_cast<int64_t>(most_uses)), 0};
  for (size_t edge = 0; edge < edges; ++edge) {
    for (Stretch rest = placed_part(draft, graph, edge); rest.length > 0;) {
      const int32_t length = std::min(rest.length, kPieceFrames - (rest.frame % kPieceFrames));
      const Stretch piece{rest.frame, rest.first, length};
      uses.data[uses.size++] = distinct.add(piece, hash_of(piece), same);
      rest = {rest.frame + length, rest.first + length, rest.length - length};
    }
    use_ends.data[edge] = uses.size;
  }
  draft.put(kUsePiece, kUses, uses);
  return std::move(distinct).values();
}

// For each of `count` rows, the lists that name it, in order. Entries that name none come last.
Grouping reverse_links(Workspace& work, Ints list_ends, Ints entries, int32_t count) {
  int32_t* next = work.filled<int32_t>(int64_t{count} + 1, 0).data;
  const auto row_of = [&](int32_t entry) { return std::min<uint32_t>(entries.data[entry], count); };
  for (int32_t entry = 0; entry < entries.size; ++entry) ++next[row_of(entry)];
  std::exclusive_scan(next, next + count + 1, next, 0);
  const Array<int32_t> owners = work.scratch<int32_t>(entries.size);
  for (int32_t list = 0, entry = 0; list < list_ends.size; ++list) {
    for (const int32_t end = smaller(list_ends.data[list], entries.size); entry < end; ++entry)
      owners.data[next[row_of(entry)]++] = list;
  }
  return {{{next, count}, entries.size}, owners};
}

}  // namespace

void list_pieces(HostDraft& draft, const Topology& graph, const FrameLists& lists) {
  Workspace& work = draft.work;
  const int32_t edges = draft.rows(kEdges);
  list_strays(draft, graph, lists);
  bool single_frames = true;
  for (int32_t edge = 0; edge < edges && single_frames; ++edge) single_frames = graph.duration(edge) <= 1;
  if (single_frames) {
    link_edges(draft, graph, lists);
    return;
  }

  const std::vector<Stretch> pieces = with_fast_shifts([&] { return share_stretches(draft, graph, lists); });
  const Array<int32_t> sizes = draft.add(kPieceSlotEnd, kPieces, std::ssize(pieces));
  std::ranges::transform(pieces, sizes.data, &Stretch::length);
  const Lists slots = lists_of(work, sizes);
  const Array<int32_t> slot_cells = draft.add(kSlotCell, kSlots, slots.total);
  const Cells cells = list_cells(work, draft, claim_cells(work, pieces, lists, slot_cells));
  for (int32_t slot = 0; slot < slots.total; ++slot)
    slot_cells.data[slot] = cells.of_claim[slot_cells.data[slot]];
  const Grouping holders = reverse_links(work, slots.ends, slot_cells, draft.rows(kCells));
  draft.set(kCellHolderEnd, kCells, holders.lists.ends);
  draft.put(kHolderPiece, kHolders, holders.members);
  if (!lists.labels.empty()) {
    // Each piece overwrites the zeros after the one before.
    int32_t* to = work.allocate<int32_t>(int64_t{slots.total} + kPieceFrames);
    draft.set(kSlotLabel, kSlots, {to, slots.total});
    for (const Stretch piece : pieces) {
      std::memcpy(std::exchange(to, to + piece.length), Lanes(lists.labels, piece).values.data(),
                  sizeof(Lanes));
    }
  }
  list_users(draft);
}

void list_users(HostDraft& draft) {
  const Grouping users = reverse_links(draft.work, draft[kEdgeUseEnd], draft[kUsePiece], draft.rows(kPieces));
  draft.set(kPieceUserEnd, kPieces, users.lists.ends);
  draft.put(kUserEdge, kUsers, users.members);
}

}  // namespace torchext::lattice
