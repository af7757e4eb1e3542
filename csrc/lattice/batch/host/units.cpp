// Finds the units that a word lattice's edges share, and the cells that aligning them could use.
#include <algorithm>

#include "core/errors.h"
#include "lattice/batch/tables.h"

namespace torchext::lattice {
namespace {

// Options take 24 bytes each while they are listed.
constexpr int64_t kMostOptions = int64_t{1} << 28;

struct Unit {
  int32_t frames;
  int32_t start;
  int32_t model;
  int32_t phone;

  auto operator<=>(const Unit&) const = default;
};

Ints senones_of(const Units& units, int32_t model) {
  require(in_range(model, std::ssize(units.state_ends)) && model < std::ssize(units.matrix_starts),
          "there is no model number ", model);
  const int32_t begin = model == 0 ? 0 : units.state_ends[model - 1];
  const int32_t end = units.state_ends[model];
  require(0 <= begin && begin <= end && end <= std::ssize(units.senones), "the HMMs' tables are damaged");
  return units.senones.subspan(begin, end - begin);
}

// Lists each edge's pieces, and returns their units. These come longest first, so that the GPU threads of
// a warp have about the same work.
std::vector<Unit> share_units(const Topology& graph, Ints state_frames, const Units& units, Tables& tables) {
  std::vector<std::pair<Unit, int32_t>> uses;
  for (size_t edge = 0; edge < graph.sources.size(); ++edge) {
    // An unreachable edge has no place in time, and a dead end may run past the last frame.
    int32_t frame = state_frames[graph.sources[edge]];
    for (int32_t i = edge == 0 ? 0 : units.ends[edge - 1]; frame >= 0 && i < units.ends[edge]; ++i) {
      if (frame + units.frames[i] > tables.frames) break;
      uses.emplace_back(Unit{units.frames[i], frame, units.models[i], units.phones[i]}, uses.size());
      frame += units.frames[i];
    }
    tables[kEdgeUseEnd].push_back(static_cast<int32_t>(uses.size()));
  }
  std::ranges::sort(uses, std::greater());
  std::vector<Unit> distinct;
  tables[kUsePiece].resize(uses.size());
  for (const auto& [unit, use] : uses) {
    if (distinct.empty() || distinct.back() != unit) distinct.push_back(unit);
    tables[kUsePiece][use] = static_cast<int32_t>(distinct.size()) - 1;
  }
  return distinct;
}

}  // namespace

std::vector<int32_t> Units::frame_ends() const {
  require(phones.size() == models.size() && frames.size() == models.size() && std::ranges::is_sorted(ends) &&
              (ends.empty() || (ends.front() >= 0 && ends.back() == std::ssize(models))),
          "the lattice's lists of units are damaged");
  std::vector<int32_t> result;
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

void list_units(const Topology& graph, Ints state_frames, const Units& units, Tables& tables) {
  const std::vector<Unit> distinct = share_units(graph, state_frames, units, tables);
  int32_t slots = 0;
  int64_t options = 0;
  for (const Unit& unit : distinct) {
    const int64_t states = std::ssize(senones_of(units, unit.model));
    options += unit.frames * states;
    require(options <= kMostOptions, "the lattice's distinct units have more than ", kMostOptions,
            " pairs of a frame and an HMM state, which is the limit");
    tables[kPieceSlotEnd].push_back(slots += unit.frames);
    tables[kUnitOptionEnd].push_back(static_cast<int32_t>(options));
    tables[kUnitMatrix].push_back(units.matrix_starts[unit.model]);
    tables[kUnitStates].push_back(static_cast<int32_t>(states));
  }

  std::vector<Claim> claims;
  claims.reserve(options);
  for (const Unit& unit : distinct) {
    const Ints senones = senones_of(units, unit.model);
    for (int32_t frame = unit.start; frame < unit.start + unit.frames; ++frame) {
      for (const int32_t senone : senones) claims.push_back({frame, senone, unit.phone});
    }
  }
  tables[kOptionCell].resize(options);
  tables[kOptionHolder].resize(options);
  list_cells(claims, tables[kOptionCell], tables[kOptionHolder], tables);
  list_users(tables);
}

}  // namespace torchext::lattice
