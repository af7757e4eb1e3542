#include "structures/graph/host/schedule.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

namespace torchext::graph {
namespace {

using Graph = Tables<int32_t, double>;

// Larger graphs are not worth a look. graph/resident's bound on its values needs the first.
constexpr int32_t kMostStates = 1 << 16;
constexpr int32_t kMostArcs = 1 << 18;

struct Entry {
  int32_t other = 0;
  double score = -kInfinity;
};
using List = std::vector<Entry>;

int32_t whole_tiles(int64_t count) { return static_cast<int32_t>(divide_up(count, kTileLanes) * kTileLanes); }

struct Classes {
  std::vector<int32_t> of_state;
  std::vector<int32_t> first_state;
};

Classes classes_of(const Graph& graph) {
  const Lists leaving{graph.leaving_end, graph.leaving_pdf.size};
  std::map<std::vector<double>, int32_t> known;
  Classes classes;
  for (int32_t state = 0; state < graph.initial.size; ++state) {
    std::vector<double> future{graph.final_sum[state], graph.final_best[state]};
    for (int32_t arc = leaving[state].begin; arc < leaving[state].end; ++arc) {
      future.insert(future.end(), {static_cast<double>(graph.leaving_target[arc]),
                                   static_cast<double>(graph.leaving_pdf[arc]), graph.leaving_score[arc]});
    }
    const auto [found, is_new] = known.try_emplace(std::move(future), std::ssize(known));
    classes.of_state.push_back(found->second);
    if (is_new) classes.first_state.push_back(state);
  }
  return classes;
}

// The lists of one tile.
struct Cut {
  int32_t lanes = 1;
  int32_t rows = 0;
  std::vector<int32_t> lists;
};

// Lists of like size go together, since a warp waits for its longest. A list gets more lanes if it would
// otherwise take more than a warp's share of the rows, and `least_rows`. The longest tiles come first.
std::vector<Cut> cut_into_tiles(const std::vector<List>& lists, int per_row, int64_t least_rows) {
  int64_t entries = 0;
  for (const List& list : lists) entries += std::ssize(list);
  const int64_t share = divide_up(entries + (entries / 8), int64_t{kScheduleWarps} * kTileLanes * per_row);
  std::vector<int32_t> order(lists.size());
  std::iota(order.begin(), order.end(), 0);
  // Those of one size take turns by their banks in shared memory, where their sums go.
  std::map<std::pair<int64_t, int32_t>, int32_t> seen;
  std::vector<std::pair<int64_t, int32_t>> keys;
  for (const int32_t list : order) {
    const int64_t size = std::ssize(lists[list]);
    keys.emplace_back(-size, (seen[{size, list % 8}]++ * 8) + (list % 8));
  }
  std::ranges::sort(order, {}, [&](int32_t list) { return keys[list]; });

  std::vector<Cut> cuts;
  for (const int32_t list : order) {
    const int64_t rows = divide_up(std::ssize(lists[list]), per_row);
    const auto wanted = smaller<uint64_t>(divide_up(rows, larger(share, least_rows)), kTileLanes);
    const auto lanes = static_cast<int32_t>(std::bit_ceil(wanted));
    if (cuts.empty() || std::ssize(cuts.back().lists) * cuts.back().lanes == kTileLanes)
      cuts.push_back({lanes, static_cast<int32_t>(divide_up(rows, lanes)), {}});
    cuts.back().lists.push_back(list);
  }
  std::ranges::stable_sort(cuts, std::greater{}, &Cut::rows);
  return cuts;
}

// What kLanes neighbouring lanes read at once. Shared memory serves them in one turn if they read the same
// values or different banks. Eight lanes go together for two items, and sixteen for one.
template <int kLanes>
class Turns {
 public:
  // Whether this value would add a turn.
  bool clashes(uint32_t value) const { return depths_[value % kLanes] == turns_ && !has(value); }
  bool has(uint32_t value) const { return std::count(values_, values_ + count_, value) > 0; }
  // For a lane that needs none.
  int32_t any_or(int32_t other) const { return count_ > 0 ? static_cast<int32_t>(values_[0]) : other; }

  void add(uint32_t value) {
    if (has(value)) return;
    values_[count_++] = value;
    turns_ = larger(turns_, ++depths_[value % kLanes]);
  }

 private:
  uint32_t values_[kLanes] = {};
  int depths_[kLanes] = {};
  int count_ = 0;
  int turns_ = 1;
};

// Takes the arc that adds the fewest turns. Among those, one from the list's fullest bank keeps later choices
// open. Unless it `must`, it takes none that adds a turn.
std::optional<Entry> take_arc(List& left, const Turns<8>& quarter, const Turns<16>& half, bool must) {
  constexpr int kMostChoices = 32;
  const auto choices = std::span(left).last(smaller<size_t>(left.size(), kMostChoices));
  int fills[8] = {};
  for (const Entry& entry : choices) ++fills[entry.other % 8];
  Entry* best = nullptr;
  int least = must ? 4 * kMostChoices : kMostChoices;
  for (Entry& entry : choices) {
    const int clashes = (quarter.clashes(entry.other) ? 2 : 0) + (half.clashes(entry.other) ? 1 : 0);
    const int cost = ((clashes + 1) * kMostChoices) - fills[entry.other % 8];
    if (cost < least) std::tie(least, best) = std::pair(cost, &entry);
  }
  if (best == nullptr) return {};
  const Entry chosen = std::exchange(*best, left.back());
  left.pop_back();
  return chosen;
}

// Deals a tile's arcs to its lanes. `idle` is a value that the stage does not write.
void deal(const Cut& cut, std::vector<List>& lists, int32_t idle, ArcRow* rows) {
  for (int64_t step = 0; step < 2 * int64_t{cut.rows}; ++step) {
    Turns<8> quarters[4];
    Turns<16> halves[2];
    std::optional<Entry> arcs[kTileLanes];
    for (int lane = 0; lane < std::ssize(cut.lists) * cut.lanes; ++lane) {
      List& left = lists[cut.lists[lane / cut.lanes]];
      const int64_t later = (((2 * int64_t{cut.rows}) - step) * cut.lanes) - (lane % cut.lanes) - 1;
      arcs[lane] = take_arc(left, quarters[lane / 8], halves[lane / 16], std::ssize(left) > later);
      if (const auto& arc = arcs[lane]) {
        quarters[lane / 8].add(arc->other);
        halves[lane / 16].add(arc->other);
      }
    }
    for (int lane = 0; lane < kTileLanes; ++lane) {
      const Entry arc = arcs[lane].value_or(Entry{quarters[lane / 8].any_or(idle)});
      rows[step / 2].weights[lane].of[step % 2] = arc.score;
      rows[step / 2].others[lane] |= static_cast<uint32_t>(arc.other) << (16 * (step % 2));
    }
  }
}

// Gives each tile of a stage to the warp that has least to do so far. List i works for `first_list` + i.
class TileTable {
 public:
  // The last warp prepares the next stage meanwhile.
  TileTable() {
    loads_[kLeaving][kScheduleWarps - 1] = loads_[kEntering][kScheduleWarps - 1] = kRowsToPrepare;
  }

  void add(Stage stage, const Cut& cut, int32_t first_row, int32_t first_list) {
    const int64_t warp = std::ranges::min_element(loads_[stage]) - loads_[stage];
    const auto number = static_cast<int32_t>(tiles.size());
    int32_t& first = firsts[(int64_t{stage} * kScheduleWarps) + warp];
    (first < 0 ? first : tiles[lasts_[stage][warp]].next) = number;
    lasts_[stage][warp] = number;
    loads_[stage][warp] += cut.rows + kRowsToFinish;
    Tile& tile = tiles.emplace_back(Tile{first_row, cut.rows, cut.lanes});
    for (int lane = 0; lane < kTileLanes; ++lane) {
      const int list = lane / cut.lanes;
      tile.lists[lane] = list < std::ssize(cut.lists) ? first_list + cut.lists[list] : kNowhere;
    }
  }

  std::vector<Tile> tiles;
  std::vector<int32_t> firsts = std::vector<int32_t>(size_t{kStages} * kScheduleWarps, -1);

 private:
  // Other work, as the rows that take as long.
  static constexpr int32_t kRowsToFinish = 3;
  static constexpr int32_t kRowsToPrepare = 8;

  int32_t loads_[kStages][kScheduleWarps] = {};
  int32_t lasts_[kStages][kScheduleWarps] = {};
};

// Numbers the ports by their places in the tiles of kPdfs.
class Ports {
 public:
  Ports(const Graph& graph, const Classes& classes, TileTable& table) : graph_(graph), classes_(classes) {
    for (int32_t arc = 0; arc < graph.leaving_pdf.size; ++arc) numbers_[key_of(arc)];
    std::vector<List> lists(graph.segment_pdf.size);
    for (const auto& [key, number] : numbers_) lists[key.first].push_back({key.second});
    constexpr int64_t kRowsInFlight = 6;
    for (const Cut& cut : cut_into_tiles(lists, 1, kRowsInFlight)) {
      const auto first = static_cast<int32_t>(owners.size());
      table.add(kPdfs, cut, first / kTileLanes, 0);
      owners.resize(first + (int64_t{cut.rows} * kTileLanes), -1);
      for (int32_t i = 0; i < std::ssize(cut.lists); ++i) {
        const List& list = lists[cut.lists[i]];
        for (int32_t k = 0; k < std::ssize(list); ++k) {
          const int32_t port = first + (k / cut.lanes * kTileLanes) + (i * cut.lanes) + (k % cut.lanes);
          numbers_[{cut.lists[i], list[k].other}] = port;
          owners[port] = list[k].other;
        }
      }
    }
  }

  int32_t of_arc(int32_t arc) const { return numbers_.at(key_of(arc)); }

  std::vector<int32_t> owners;  // each port's class, or -1

 private:
  std::pair<int32_t, int32_t> key_of(int32_t arc) const {
    return {Lists{graph_.segment_pdf}.find(graph_.leaving_pdf[arc] - 1),
            classes_.of_state[graph_.leaving_target[arc]]};
  }

  const Graph& graph_;
  const Classes& classes_;
  std::map<std::pair<int32_t, int32_t>, int32_t> numbers_;
};

bool has_moderate_scores(const Graph& graph) {
  const auto moderate = [](const Array<double>& scores) {
    return std::all_of(scores.data, scores.data + scores.size,
                       [](double score) { return score <= kLargestScheduledScore; });
  };
  return moderate(graph.leaving_score) && moderate(graph.initial) && moderate(graph.final_sum);
}

void write_starts(const Graph& graph, const Classes& classes, const Ports& ports, const Schedule& out) {
  const Lists leaving{graph.leaving_end, graph.leaving_pdf.size};
  for (int32_t state = 0; state < graph.initial.size; ++state) {
    const double initial = graph.initial[state];
    out.classes_of[state] = classes.of_state[state];
    out.best_finals[classes.of_state[state]] = graph.final_best[state];
    out.masses[kBackward] += std::exp(initial + graph.final_sum[state]);
    out.masses[kForward] += std::exp(initial);
    for (int32_t arc = leaving[state].begin; initial > -kInfinity && arc < leaving[state].end; ++arc)
      out.starts[out.ports + ports.of_arc(arc)] += std::exp(initial + graph.leaving_score[arc]);
  }
  out.best_finals[classes.first_state.size()] = -kInfinity;
  for (int32_t port = 0; port < out.ports; ++port) {
    const int32_t owner = ports.owners[port];
    out.owners[port] = out.ports + (owner < 0 ? std::ssize(classes.first_state) : owner);
    if (owner >= 0) out.starts[port] = std::exp(graph.final_sum[classes.first_state[owner]]);
  }
}

}  // namespace

NewSchedule schedule_of(const Graph& graph, int64_t most_arcs) {
  const Lists leaving{graph.leaving_end, graph.leaving_pdf.size};
  if (graph.initial.size > kMostStates || leaving.total > kMostArcs || !has_moderate_scores(graph)) return {};
  const Classes classes = classes_of(graph);
  const auto count = static_cast<int32_t>(classes.first_state.size());
  int64_t arcs = 0;
  for (const int32_t state : classes.first_state) arcs += leaving[state].size();
  Schedule out{{.classes = whole_tiles(count + 1)}};
  if (arcs > most_arcs || out.packed() == 0) return {};
  TileTable table;
  const Ports ports(graph, classes, table);
  out.ports = static_cast<int32_t>(ports.owners.size());
  if (out.packed() == 0) return {};

  std::vector<List> lists[kStages];
  lists[kLeaving].resize(count + 1);
  lists[kEntering].resize(out.ports);
  lists[kMembers].resize(count);
  for (int32_t source = 0; source < count; ++source) {
    const Range own = leaving[classes.first_state[source]];
    for (int32_t arc = own.begin; arc < own.end; ++arc) {
      const int32_t port = ports.of_arc(arc);
      lists[kLeaving][source].push_back({port, graph.leaving_score[arc]});
      lists[kEntering][port].push_back({out.ports + source, graph.leaving_score[arc]});
    }
  }
  for (int32_t port = 0; port < out.ports; ++port) {
    if (ports.owners[port] >= 0) lists[kMembers][ports.owners[port]].push_back({port, 0});
  }

  std::vector<ArcRow> rows;
  int64_t leaving_rows = 0;
  size_t backward_tiles = 0;
  for (const Stage stage : {kLeaving, kEntering, kMembers}) {
    constexpr int64_t kRowsInFlight = 4;
    const std::vector<Cut> cuts = cut_into_tiles(lists[stage], 2, kRowsInFlight);
    int32_t total = 0;
    for (const Cut& cut : cuts) total += cut.rows;
    const auto begin = static_cast<int32_t>(rows.size());
    rows.resize(begin + total);
    int32_t done = 0;
    for (const Cut& cut : cuts) {
      const int32_t first = stage == kLeaving ? total - done - cut.rows : begin + done;
      table.add(stage, cut, first, stage == kEntering ? 0 : out.ports);
      deal(cut, lists[stage], stage == kEntering ? out.ports : 0, rows.data() + first);
      done += cut.rows;
    }
    if (stage == kLeaving) std::tie(leaving_rows, backward_tiles) = std::pair(total, table.tiles.size());
  }
  out.rows = whole_tiles(std::ssize(rows));
  out.tiles = whole_tiles(std::ssize(table.tiles));
  if (out.packed() == 0) return {};

  // The allocator aligns to 16 bytes.
  std::vector<std::byte> memory(out.place(nullptr, graph.initial.size));
  out.place(reinterpret_cast<char*>(memory.data()), graph.initial.size);
  // The padding goes between the two directions' rows.
  const int32_t padding = out.rows - static_cast<int32_t>(rows.size());
  rows.insert(rows.begin() + leaving_rows, padding, ArcRow{});
  for (Tile& tile : std::span(table.tiles).subspan(backward_tiles)) tile.first_row += padding;
  std::ranges::copy(rows, out.arcs);
  std::ranges::copy(table.tiles, out.tile_list);
  std::ranges::copy(table.firsts, out.first_tiles);
  write_starts(graph, classes, ports, out);
  NewSchedule made{out, std::vector<int32_t>(memory.size() / sizeof(int32_t))};
  std::memcpy(made.words.data(), memory.data(), memory.size());
  return made;
}

}  // namespace torchext::graph
