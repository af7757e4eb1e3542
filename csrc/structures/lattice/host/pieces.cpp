// Finds the pieces that a lattice's edges share.
#include <algorithm>
#include <array>

#include "core/errors.h"
#include "parallel/algorithms.h"
#include "structures/lattice/host/prepare.h"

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

// The entries [first, first + length) of the frame lists, from `frame` on.
struct Stretch {
  int32_t frame;
  int32_t first;
  int32_t length;
};

uint64_t hash_of(const Stretch& stretch, const FrameLists& lists) {
  // Independent products, which the compiler vectorises.
  const auto weighed = [&](Span values) {
    uint32_t sum = 0;
    for (int32_t i = 0; i < stretch.length && !values.empty(); ++i) {
      sum += static_cast<uint32_t>(values[stretch.first + i]) * kWeights[i];
    }
    return sum;
  };
  // A label tells its phone.
  const uint32_t sum =
      weighed(lists.pdfs) + std::rotl(weighed(lists.labels.empty() ? lists.phones : lists.labels), 13);
  return sum | (static_cast<uint64_t>(stretch.frame) << 32U);
}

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

// Claims that are made a stretch at a time, and their labels.
struct ClaimLists {
  const FrameLists& lists;
  Array<int32_t> frames;
  Array<int32_t> pdfs;
  Array<int32_t> phones;
  Array<int32_t> labels;

  ClaimLists(Workspace& work, const FrameLists& frame_lists, int32_t count)
      : lists(frame_lists),
        frames(work.filled<int32_t>(count, 0xff)),
        pdfs(work.filled<int32_t>(count, 0)),
        phones(work.filled<int32_t>(lists.phones.empty() ? 0 : count, 0)),
        labels(work.filled<int32_t>(lists.labels.empty() ? 0 : count, 0)) {}

  void set(int32_t claim, const Stretch& stretch) const {
    for (int32_t i = 0; i < stretch.length; ++i) frames.data[claim + i] = stretch.frame + i;
    const auto copy = [&](Span from, Array<int32_t> to) {
      for (int32_t i = 0; i < stretch.length && to.size > 0; ++i)
        to.data[claim + i] = from[stretch.first + i];
    };
    copy(lists.pdfs, pdfs);
    copy(lists.phones, phones);
    copy(lists.labels, labels);
  }
};

// Lists each edge's pieces, and returns the stretch at which each was first seen.
std::vector<Stretch> share_stretches(HostDraft& draft, const Topology& graph, const FrameLists& lists) {
  const size_t edges = graph.sources.size();
  const size_t most_uses = std::min(lists.pdfs.size(), (lists.pdfs.size() / kPieceFrames) + (2 * edges));
  const auto same = [&](const Stretch& a, const Stretch& b) {
    const auto equal = [&](Span values) {
      return values.empty() ||
             std::memcmp(&values[a.first], &values[b.first], a.length * sizeof(int32_t)) == 0;
    };
    return a.frame == b.frame && a.length == b.length && equal(lists.labels) && equal(lists.pdfs) &&
           equal(lists.phones);
  };
  Numbering<Stretch> distinct(most_uses);
  const Array<int32_t> use_ends = draft.add(kEdgeUseEnd, kEdges, std::ssize(graph.sources));
  Array<int32_t> uses{draft.work.allocate<int32_t>(static_cast<int64_t>(most_uses)), 0};
  for (size_t edge = 0; edge < edges; ++edge) {
    for (Stretch rest = placed_part(draft, graph, edge); rest.length > 0;) {
      const int32_t length = std::min(rest.length, kPieceFrames - (rest.frame % kPieceFrames));
      const Stretch piece{rest.frame, rest.first, length};
      uses.data[uses.size++] = distinct.add(piece, hash_of(piece, lists), same);
      rest = {rest.frame + length, rest.first + length, rest.length - length};
    }
    use_ends.data[edge] = uses.size;
  }
  draft.put(kUsePiece, kUses, uses);
  return distinct.values();
}

// Replaces each entry of some lists with the list that it is in.
void name_lists(Workspace& work, const Lists& lists, Array<int32_t> entries) {
  const Array<int32_t> owners = work.filled<int32_t>(lists.total, 0);
  for (int32_t list = 0; list < lists.ends.size; ++list) {
    const int32_t end = lists.ends.data[list];
    owners.set(end, owners[end] + 1);
  }
  scan(work, owners);
  for (int32_t i = 0; i < entries.size; ++i) entries.data[i] = owners[entries.data[i]];
  work.release(owners.data);
}

}  // namespace

void list_pieces(HostDraft& draft, const Topology& graph, const FrameLists& lists) {
  Workspace& work = draft.work;
  const int32_t edges = draft.rows(kEdges);
  list_strays(draft, graph, lists);
  bool single_frames = true;
  for (int32_t edge = 0; edge < edges && single_frames; ++edge) single_frames = graph.duration(edge) <= 1;
  if (single_frames) {
    const ClaimLists claims(work, lists, edges);
    for (int32_t edge = 0; edge < edges; ++edge) claims.set(edge, placed_part(draft, graph, edge));
    if (!lists.labels.empty()) draft.set(kEdgeLabel, kEdges, claims.labels);
    link_single_frames(work, draft, {claims.frames, claims.pdfs, claims.phones});
    return;
  }

  const std::vector<Stretch> pieces = share_stretches(draft, graph, lists);
  const Array<int32_t> sizes = draft.add(kPieceSlotEnd, kPieces, std::ssize(pieces));
  std::ranges::transform(pieces, sizes.data, &Stretch::length);
  const Lists slots = lists_of(work, sizes);
  const ClaimLists claims(work, lists, slots.total);
  for (int32_t piece = 0; piece < sizes.size; ++piece) claims.set(slots[piece].begin, pieces[piece]);
  const Cells cells = list_cells(work, draft, {claims.frames, claims.pdfs, claims.phones});
  name_lists(work, slots, cells.claims);
  draft.put(kSlotCell, kSlots, cells.of_claim);
  draft.set(kSlotLabel, kSlots, claims.labels);
  draft.set(kCellHolderEnd, kCells, cells.ends);
  draft.put(kHolderPiece, kHolders, cells.claims);
  list_users(draft);
}

void list_users(HostDraft& draft) {
  const Grouping users = group_by(draft.work, indices_of(draft[kUsePiece]), draft.rows(kPieces));
  name_lists(draft.work, {draft[kEdgeUseEnd], draft.rows(kUses)}, users.members);
  draft.set(kPieceUserEnd, kPieces, users.lists.ends);
  draft.put(kUserEdge, kUsers, users.members);
}

}  // namespace torchext::lattice
