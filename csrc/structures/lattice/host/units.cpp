// Finds the units that a word lattice's edges share, and the cells that aligning them could use.
//
// Units of one HMM and phone overlap in time, and share their options. Those are listed by HMM, frame and
// state, so that a unit's options are consecutive.
#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "parallel/algorithms.h"
#include "structures/lattice/host/prepare.h"

namespace torchext::lattice {
namespace {

// Each takes 12 bytes while a batch is aligned.
constexpr int64_t kMostTrellis = int64_t{1} << 28;

struct Unit {
  int32_t start;
  int32_t frames;
  int32_t model;
  int32_t phone;

  bool operator==(const Unit&) const = default;
};

Span senones_of(const Units& units, int32_t model) {
  require(in_range(model, std::ssize(units.state_ends)) && model < std::ssize(units.matrix_starts),
          "there is no model number ", model);
  const int32_t begin = model == 0 ? 0 : units.state_ends[model - 1];
  const int32_t end = units.state_ends[model];
  require(0 <= begin && begin < end && end <= std::ssize(units.senones), "the HMMs' tables are damaged");
  return units.senones.subspan(begin, end - begin);
}

// Lists each edge's uses, and returns the distinct units that they name.
std::vector<Unit> share_units(HostDraft& draft, const Topology& graph, const Units& units,
                              Array<int32_t>& uses) {
  Numbering<Unit> distinct(units.names.size());
  const Array<int32_t> use_ends = draft.add(kEdgeUseEnd, kEdges, std::ssize(graph.sources));
  const Ints state_frames = draft[kStateFrame];
  const int32_t length = draft.rows(kFrames);
  int32_t count = 0;
  for (int32_t edge = 0, first = 0; edge < use_ends.size; first = units.ends[edge++]) {
    // An unreachable edge has no place in time, and a dead end may run past the last frame.
    int32_t frame = state_frames[graph.sources[edge]];
    const int32_t last = units.ends[edge];
    for (int32_t i = first; frame >= 0 && i < last && units.frames[i] <= length - frame; ++i) {
      const int32_t name = units.names[i];
      const bool wrong = last - first == 1 && units.silent[name] != 0;
      const Unit unit{frame, units.frames[i], units.models[name], units.phones[name] ^ (wrong ? -1 : 0)};
      const uint64_t hash =
          (static_cast<uint64_t>(unit.model) << 24U) + (uint64_t{4099} * frame) + unit.frames;
      uses.data[count++] = distinct.add(unit, hash, std::equal_to());
      frame += unit.frames;
    }
    use_ends.data[edge] = count;
  }
  uses.size = count;
  return distinct.values();
}

// Sorts the numbers of units, stably. An empty order stands for all of them.
template <class Key>
Ints sort_units(Workspace& work, const std::vector<Unit>& units, Ints order, const Key& key) {
  const Array<uint32_t> keys = work.scratch<uint32_t>(std::ssize(units));
  for (int32_t i = 0; i < keys.size; ++i) keys.data[i] = std::invoke(key, units[order.get(i, i)]);
  return stable_sort(work, Array<const uint32_t>(keys), 32, order).values;
}

struct Options {
  std::vector<int32_t> frames;
  std::vector<int32_t> senones;
  std::vector<int32_t> phones;
  std::vector<int32_t> first_of_unit;
};

// `order` has the units of each HMM and phone together, by their start.
Options list_options(const std::vector<Unit>& distinct, Ints order, const Units& units) {
  Options options{
      .frames = {}, .senones = {}, .phones = {}, .first_of_unit = std::vector<int32_t>(order.size)};
  Unit run{0, 0, -1, 0};
  int32_t first = 0;
  for (int32_t i = 0; i < order.size; ++i) {
    const Unit& unit = distinct[order[i]];
    const Span senones = senones_of(units, unit.model);
    if (unit.model != run.model || unit.phone != run.phone || unit.start > run.start + run.frames) {
      run = {unit.start, 0, unit.model, unit.phone};
      first = static_cast<int32_t>(options.frames.size());
    }
    options.first_of_unit[order[i]] =
        first + ((unit.start - run.start) * static_cast<int32_t>(senones.size()));
    for (; run.start + run.frames < unit.start + unit.frames; ++run.frames) {
      for (const int32_t senone : senones) {
        options.frames.push_back(run.start + run.frames);
        options.senones.push_back(senone);
        options.phones.push_back(unit.phone);
      }
    }
  }
  return options;
}

Ints ints_of(const std::vector<int32_t>& values) {
  return {values.data(), static_cast<int32_t>(values.size())};
}

// A cell has a holder for each piece that could use one of its options. `sharers` counts those by option.
void link_options(HostDraft& draft, const Options& options, int32_t least_phone, Array<int32_t> sharers) {
  const Cells cells =
      list_cells(draft.work, draft,
                 {ints_of(options.frames), ints_of(options.senones), ints_of(options.phones), least_phone});
  int32_t holders = 0;
  for (int32_t place = 0; place < sharers.size; ++place) {
    const int32_t option = cells.claims.data[place];
    holders += std::exchange(sharers.data[option], holders);
    cells.ends.set(cells.of_claim.data[option], holders);
  }
  draft.set_rows(kHolders, holders);
  draft.set(kCellHolderEnd, kCells, cells.ends);
  draft.put(kOptionCell, kOptions, cells.of_claim);
  draft.put(kOptionFirstHolder, kOptions, sharers);
}

}  // namespace

std::vector<int32_t> Units::frame_ends() const {
  const auto is_name = [&](int32_t name) { return in_range(name, std::ssize(models)); };
  require(frames.size() == names.size() && phones.size() == models.size() && silent.size() == models.size() &&
              std::ranges::is_sorted(ends) && std::ranges::all_of(names, is_name) &&
              (ends.empty() || (ends.front() >= 0 && ends.back() == std::ssize(names))),
          "the lattice's lists of units are damaged");
  std::vector<int32_t> result;
  result.reserve(ends.size());
  int64_t total = 0;
  for (int32_t unit = 0; const int32_t end : ends) {
    for (; unit < end; ++unit) {
      require(frames[unit] >= 0, "expected a unit of 0 or more frames, got ", frames[unit]);
      total += frames[unit];
    }
    require(total <= kMostEdgeFrames, "the lattice's edges cover more than ", kMostEdgeFrames,
            " frames in all, which is the limit");
    result.push_back(static_cast<int32_t>(total));
  }
  return result;
}

void list_units(HostDraft& draft, const Topology& graph, const Units& units) {
  Workspace& work = draft.work;
  Array<int32_t> uses = work.scratch<int32_t>(std::ssize(units.names));
  const std::vector<Unit> distinct = share_units(draft, graph, units, uses);
  const auto pieces = static_cast<int32_t>(distinct.size());
  int32_t least_phone = 0;
  int64_t slots = 0;
  int64_t trellis = 0;
  for (const Unit& unit : distinct) {
    least_phone = std::min(least_phone, unit.phone);
    slots += unit.frames;
    trellis += unit.frames * std::ssize(senones_of(units, unit.model));
    require(trellis <= kMostTrellis, "the lattice's distinct units have more than ", kMostTrellis,
            " pairs of a frame and an HMM state, which is the limit");
  }
  Ints order = sort_units(work, distinct, {}, &Unit::start);
  order =
      sort_units(work, distinct, order, [&](const Unit& unit) { return int64_t{unit.phone} - least_phone; });
  order = sort_units(work, distinct, order, &Unit::model);
  const Options options = list_options(distinct, order, units);

  // The longest units become the first pieces, so that the GPU threads of a warp have about the same work.
  order = sort_units(work, distinct, order, &Unit::frames);
  const Array<int32_t> piece_of_unit = work.scratch<int32_t>(pieces);
  const Array<int32_t> slot_ends = draft.add(kPieceSlotEnd, kPieces, pieces);
  const Array<int32_t> trellis_ends = draft.add(kPieceTrellisEnd, kPieces, pieces);
  const Array<int32_t> matrices = draft.add(kPieceMatrix, kPieces, pieces);
  const Array<int32_t> state_counts = draft.add(kPieceStates, kPieces, pieces);
  const Array<int32_t> first_options = draft.add(kPieceFirstOption, kPieces, pieces);
  int32_t* rank = draft.add(kSlotRank, kSlots, slots).data;
  const Array<int32_t> sharers = work.filled<int32_t>(std::ssize(options.frames), 0);
  for (int32_t piece = 0; piece < pieces; ++piece) {
    const int32_t number = order[pieces - 1 - piece];
    const Unit unit = distinct[number];
    const auto states = static_cast<int32_t>(senones_of(units, unit.model).size());
    piece_of_unit.set(number, piece);
    slot_ends.set(piece, slot_ends[piece - 1] + unit.frames);
    trellis_ends.set(piece, trellis_ends[piece - 1] + (unit.frames * states));
    matrices.set(piece, units.matrix_starts[unit.model]);
    state_counts.set(piece, states);
    first_options.set(piece, options.first_of_unit[number]);
    int32_t* own = sharers.data + options.first_of_unit[number];
    for (int32_t t = 0; t < unit.frames; ++t) *rank++ = own[int64_t{t} * states];
    for (int32_t option = 0; option < unit.frames * states; ++option) ++own[option];
  }
  for (int32_t use = 0; use < uses.size; ++use) uses.data[use] = piece_of_unit.data[uses.data[use]];
  draft.put(kUsePiece, kUses, uses);
  link_options(draft, options, least_phone, sharers);
  list_users(draft);

  draft.put(kEdgeUnitEnd, kEdges, units.ends);
  draft.put(kUnitName, kUnits, units.names);
  draft.put(kUnitFrames, kUnits, units.frames);
}

}  // namespace torchext::lattice
