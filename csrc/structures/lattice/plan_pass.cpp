// Derives the plan from what the lattices are.
#include "parallel/pass.h"
#include "structures/lattice/draft.h"

namespace torchext::lattice {
namespace {

enum Width : int8_t { kWide, kMedium, kNarrow, kWidthCount };

TORCHEXT_HD Width width_of(int32_t degree) {
  if (degree <= kArcsPerLane) return kNarrow;
  return degree <= kArcsPerLane * kMediumLanes ? kMedium : kWide;
}

// A level's nodes fill rounds in order. Each width divides the one before, so only the last round has gaps.
struct Level {
  int32_t first_node;
  RoundShape left;

  TORCHEXT_HD Level(const Lists& nodes, int32_t level)
      : first_node(nodes[level * kWidthCount].begin),
        left{nodes[(level * kWidthCount) + kWide].size(), nodes[(level * kWidthCount) + kMedium].size(),
             nodes[(level * kWidthCount) + kNarrow].size()} {}

  TORCHEXT_HD int32_t rounds() const {
    const int64_t lanes = (int64_t{left.wide} * kWideLanes) + (int64_t{left.medium} * kMediumLanes);
    return static_cast<int32_t>(divide_up(lanes + left.narrow, kRoundLanes));
  }

  TORCHEXT_HD RoundShape take_round() {
    RoundShape shape;
    shape.wide = smaller(left.wide, kRoundLanes / kWideLanes);
    shape.medium = smaller(left.medium, (kRoundLanes - shape.lanes()) / kMediumLanes);
    shape.narrow = smaller(left.narrow, kRoundLanes - shape.lanes());
    left = {left.wide - shape.wide, left.medium - shape.medium, left.narrow - shape.narrow};
    first_node += shape.nodes();
    return shape;
  }
};

// `nodes` lists those of each level and width. The first level is where the sweep begins, and has no round.
void plan_rounds(Workspace& work, Draft& draft, Direction direction, const Lists& nodes,
                 const Lists& item_levels) {
  const Array<int32_t> counts = work.scratch<int32_t>(item_levels.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t level) {
        const bool first = item_levels[item_levels.find(level)].begin == level;
        counts.set(level, first ? 0 : Level(nodes, level).rounds());
      },
      counts.size, work.queue());
  const Lists rounds = lists_of(work, counts);
  const Array<int32_t> first_nodes = work.scratch<int32_t>(rounds.total);
  const Array<int32_t> shapes = work.scratch<int32_t>(rounds.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        Level level(nodes, index);
        for (Range own = rounds[index]; own.begin < own.end; ++own.begin) {
          first_nodes.set(own.begin, level.first_node);
          shapes.set(own.begin, level.take_round().pack());
        }
      },
      counts.size, work.queue());
  const Table table = direction == kForward ? kForwardRounds : kBackwardRounds;
  draft.tables[table] = nested_lists(work, item_levels, rounds);
  draft.columns[kRoundFirstNode + direction] = {first_nodes, table, kNodes, Draft::Form::kPlain};
  draft.columns[kRoundShape + direction] = {shapes, table, kTableCount, Draft::Form::kPlain};
}

// An arc leads to its edge's head, which is -1 if either end of the edge is kept out.
void plan_direction(Workspace& work, Draft& draft, Direction direction, Ints heads, Ints state_levels,
                    const Lists& item_levels) {
  Workspace passing = work.nested();
  const int32_t states = state_levels.size;
  const Grouping incoming = group_by(passing, indices_of(heads), states);
  const Lists item_states = draft.tables[kStates];
  const Array<int32_t> keys = passing.scratch<int32_t>(states);
  for_each(
      TORCHEXT_LAMBDA(int32_t state) {
        const Range own = item_levels[item_states.find(state)];
        const int32_t rank = state_levels[state] < own.begin ? -1 : state_levels[state] - own.begin;
        const int32_t level = direction == kForward ? own.begin + rank : own.end - 1 - rank;
        const Width width = width_of(incoming.lists[state].size());
        keys.set(state, in_range(rank, own.size()) ? (level * kWidthCount) + width : -1);
      },
      states, work.queue());
  const Grouping sorted = group_by(passing, indices_of(keys), int64_t{item_levels.total} * kWidthCount);

  const Array<int32_t> nodes = work.scratch<int32_t>(states);
  const Array<int32_t> arc_ends = work.scratch<int32_t>(states);
  for_each(
      TORCHEXT_LAMBDA(int32_t node) {
        const int32_t state = sorted.members[node];
        nodes.set(state, keys[state] < 0 ? -1 : node);
        arc_ends.set(node, incoming.lists[state].size());
      },
      states, work.queue());
  scan(work, arc_ends);
  const Array<int32_t> arcs = work.scratch<int32_t>(heads.size);
  for_each(
      TORCHEXT_LAMBDA(int32_t place) {
        const int32_t edge = incoming.members[place];
        const int32_t node = nodes.get(heads[edge], -1);
        arcs.set(edge, node < 0 ? -1 : arc_ends[node] - (incoming.lists.ends[heads[edge]] - place));
      },
      heads.size, work.queue());

  if (direction == kForward) {
    draft.tables[kNodes] = nested_lists(work, item_levels, sorted.lists, kWidthCount);
    draft.tables[kArcs] = nested_lists(work, draft.tables[kNodes], {arc_ends, heads.size});
  }
  draft.set(kStateNode + direction, kStates, nodes, kNodes);
  draft.set(kEdgeArc + direction, kEdges, arcs, kArcs);
  draft.set(kNodeArcEnd + direction, kNodes, arc_ends, kArcs);
  plan_rounds(work, draft, direction, sorted.lists, item_levels);
}

constexpr unsigned kPdfBits = 31;

// The claims in order of frame, pdf and phone, with the first two as their keys. Those of no cell come last.
Sorted<uint64_t> sort_claims(Workspace& work, const Claims& claims, int32_t frames) {
  Workspace passing = work.nested();
  const int32_t count = claims.frames.size;
  Ints order;
  if (claims.phones.size > 0) {
    const Array<uint32_t> phones = passing.scratch<uint32_t>(count);
    for_each(
        TORCHEXT_LAMBDA(int32_t claim) {
          phones.set(claim, static_cast<uint32_t>(claims.phones[claim]) - claims.least_phone);
        },
        count, work.queue());
    order = stable_sort(passing, Array<const uint32_t>(phones), 32).values;
  }
  const Array<uint64_t> keys = passing.scratch<uint64_t>(count);
  for_each(
      TORCHEXT_LAMBDA(int32_t place) {
        const int32_t claim = order.get(place, place);
        const int32_t frame = claims.frames[claim];
        const uint64_t pdf = larger(claims.pdfs[claim], 0);
        keys.set(place, (static_cast<uint64_t>(in_range(frame, frames) ? frame : frames) << kPdfBits) | pdf);
      },
      count, work.queue());
  return stable_sort(work, Array<const uint64_t>(keys), kPdfBits + bits_for(int64_t{frames} + 1), order);
}

}  // namespace

Lists nested_lists(Workspace& work, const Lists& outer, const Lists& inner, int32_t each) {
  const Array<int32_t> ends = work.scratch<int32_t>(outer.ends.size);
  for_each(
      TORCHEXT_LAMBDA(int32_t list) { ends.set(list, inner.ends[(outer[list].end * each) - 1]); }, ends.size,
      work.queue());
  return {ends, inner.total};
}

void plan_sweeps(Workspace& work, Draft& draft, Ints state_levels, const Lists& item_levels) {
  Workspace passing = work.nested();
  const Lists item_states = draft.tables[kStates];
  const Lists item_edges = draft.tables[kEdges];
  const Ints sources = draft[kSource];
  const Ints targets = draft[kTarget];
  const Array<int32_t> from = passing.scratch<int32_t>(item_edges.total);
  const Array<int32_t> to = passing.scratch<int32_t>(item_edges.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const Range own = item_states[item_edges.find(edge)];
        const auto is_swept = [&](int32_t state) {
          return in_range(state, own.size()) && state_levels[own.begin + state] >= 0;
        };
        const bool swept = is_swept(sources[edge]) && is_swept(targets[edge]);
        from.set(edge, swept ? own.begin + sources[edge] : -1);
        to.set(edge, swept ? own.begin + targets[edge] : -1);
      },
      from.size, work.queue());
  plan_direction(work, draft, kForward, to, state_levels, item_levels);
  plan_direction(work, draft, kBackward, from, state_levels, item_levels);
}

Cells list_cells(Workspace& work, Draft& draft, const Claims& claims) {
  const Lists item_frames = draft.tables[kFrames];
  const Sorted<uint64_t> sorted = sort_claims(work, claims, item_frames.total);
  const int32_t count = sorted.keys.size;
  const uint64_t no_cell = static_cast<uint64_t>(item_frames.total) << kPdfBits;
  // The cells that begin at or before each place.
  Workspace passing = work.nested();
  const Array<int32_t> begun = passing.scratch<int32_t>(count);
  for_each(
      TORCHEXT_LAMBDA(int32_t place) {
        const bool same = sorted.keys[place] == sorted.keys.get(place - 1, no_cell) &&
                          claims.phones[sorted.values[place]] == claims.phones[sorted.values[place - 1]];
        begun.set(place, sorted.keys[place] < no_cell && !same ? 1 : 0);
      },
      count, work.queue());
  const int32_t total = lists_of(work, begun).total;

  const Cells cells{work.scratch<int32_t>(count), sorted.values, work.scratch<int32_t>(total)};
  const Array<int32_t> frames = work.scratch<int32_t>(total);
  const Array<int32_t> pdfs = work.scratch<int32_t>(total);
  const Array<int32_t> phones = work.scratch<int32_t>(total);
  const Array<int32_t> joins = work.scratch<int32_t>(total);
  for_each(
      TORCHEXT_LAMBDA(int32_t place) {
        const uint64_t key = sorted.keys[place];
        const int32_t cell = key < no_cell ? begun[place] - 1 : -1;
        cells.of_claim.set(sorted.values[place], cell);
        if (begun[place + 1] == begun[place] && sorted.keys[place + 1] < no_cell) return;
        cells.ends.set(cell, place + 1);
        frames.set(cell, static_cast<int32_t>(key >> kPdfBits));
        pdfs.set(cell, static_cast<int32_t>(key & ((uint64_t{1} << kPdfBits) - 1)));
        phones.set(cell, claims.phones[sorted.values[place]]);
        joins.set(cell, sorted.keys.get(place + 1, no_cell) == key ? 1 : 0);
      },
      count, work.queue());
  work.release(sorted.keys.data);

  // Read as the ends of lists, the sorted frames tell how many cells come before a frame.
  const Array<int32_t> item_ends = work.scratch<int32_t>(item_frames.ends.size);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const int32_t last = item_frames[item].end - 1;
        item_ends.set(item, frames[total - 1] <= last ? total : Lists{frames, total}.find(last));
      },
      item_ends.size, work.queue());
  draft.tables[kCells] = {item_ends, total};
  draft.set(kCellFrame, kCells, frames, kFrames);
  draft.set(kCellPdf, kCells, pdfs);
  draft.set(kCellPhone, kCells, phones);
  draft.set(kCellJoinsNext, kCells, joins);
  return cells;
}

void link_single_frames(Workspace& work, Draft& draft, const Claims& claims) {
  using enum Draft::Form;
  const Cells cells = list_cells(work, draft, claims);
  Lists* tables = draft.tables;
  tables[kUses] = tables[kEdges];
  tables[kPieces] = tables[kSlots] = tables[kHolders] = tables[kCells];
  tables[kUsers] = nested_lists(work, tables[kCells], {cells.ends, cells.claims.size});
  draft.set(kUsePiece, kUses, cells.of_claim, kPieces);
  draft.set(kPieceUserEnd, kPieces, cells.ends, kUsers);
  draft.set(kUserEdge, kUsers, cells.claims, kEdges);
  draft.columns[kEdgeUseEnd] = {{}, kEdges, kTableCount, kOneEach};
  draft.columns[kPieceSlotEnd] = draft.columns[kCellHolderEnd] = {{}, kCells, kTableCount, kOneEach};
  draft.columns[kSlotCell] = draft.columns[kHolderPiece] = {{}, kCells, kTableCount, kSameRow};
}

}  // namespace torchext::lattice
