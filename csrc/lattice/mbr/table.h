// One round's alignment of an item's paths with its transcript.
//
// Slots count from 1. Slot 2k holds the transcript's k-th word, and the odd ones are empty. In column q of a
// node's row is the expected edit distance from the paths that lead there to the first q slots, minus the
// words in those slots. Skipping a slot then costs nothing, which makes it a prefix minimum.
//
// A row may be only a window of the columns, around where the distance is least. Outside it upper bounds
// stand in, and the round is void if probability then flows near a window's edge.
#pragma once

#include "lattice/mbr/mbr.h"
#include "lattice/skeleton/crew.h"

namespace torchext::lattice {

// Costs, and posteriors, that are no further apart than this are equal.
constexpr double kTie = 1e-9;
constexpr double kSlotlessCost = 1 + 1e-5;

struct Progress {
  enum Status : int8_t { kOpen, kTooNarrow, kDone };

  int32_t status = kOpen;
  int32_t width = 0;  // of its rows
  int32_t rounds = 0;
};

struct Window {
  int32_t first = 0;
  int32_t centre = 0;  // for the nodes that follow
};

struct Round {
  Skeleton skeleton;
  Array<const double> shares;  // by merge: of its first link
  Lists items;
  Array<const RatedWord> words;
  Array<Progress> progress;
  Array<double> expected_errors;
  Array<const int64_t> cell_ends;  // by item
  Array<Window> windows;           // by node
  double* cells = nullptr;         // costs, and then flows
  uint8_t* marks = nullptr;
};

class Rows {
 public:
  TORCHEXT_HD Rows(const Round& round, int32_t item)
      : width(round.progress[item].width),
        round_(&round),
        item_(item),
        words_{round.words.data + round.items[item].begin, round.items[item].size()},
        last_((2 * words_.size) + 1),
        origin_(round.cell_ends[item - 1] - (int64_t{round.skeleton.item_nodes[item].begin} * width)) {}

  // By a squad.
  TORCHEXT_DEVICE void fill_costs(int32_t index) const {
    const Node& node = round_->skeleton.nodes.data[index];
    const int32_t first_node = node.first.node;
    const int32_t second_node = node.second.node;
    const int32_t word = node.first.word;
    const double share = round_->shares[index];
    const int32_t centre = window_of(second_node >= 0 && share < 0.5 ? second_node : first_node).centre;
    Window window{clamped(centre - (width / 2), 0, last_ + 1 - width), centre};
    const Costs first = costs(first_node);
    double before = kInfinity;
    const auto put = [&](int32_t i, double cost, bool own, uint8_t mark = 0) {
      if (value_before(cost, before) <= cost + kTie) mark |= kLevel;
      if (!own) return;
      round_->cells[cell(index, i)] = cost;
      round_->marks[cell(index, i)] = mark;
    };
    if (first_node < 0) {
      walk_row({0, width}, [](int32_t) { return 0.0; }, put);
    } else if (second_node >= 0) {
      const Costs second = costs(second_node);
      const auto mean = [&](int32_t i) {
        const double other = second(window.first + i);
        return other + (share * (first(window.first + i) - other));
      };
      walk_row({0, width}, mean, put);
    } else {
      window.centre = fill_word(first, word, window.first, put);
    }
    if (own_lane() == 0 && is_windowed()) round_->windows.set(index, window);
  }

  TORCHEXT_DEVICE double expected_errors() const {
    return costs(round_->skeleton.ends[item_].node)(last_) + words_.size;
  }

  TORCHEXT_DEVICE void start_flow() const { send(round_->skeleton.ends[item_], last_, kWholeFlow); }

  TORCHEXT_DEVICE void pass_flow(int32_t index, int32_t i) const {
    const double flow = round_->cells[cell(index, i)];
    if (flow == 0) return;
    const Node node = round_->skeleton.nodes.data[index];
    const int32_t first = window_of(index).first;
    if (node.is_merge()) {
      const double part = std::rint(flow * round_->shares[index]);
      send(node.first, first + i, part);
      send(node.second, first + i, flow - part);
    } else if (!node.is_start()) {
      i = after_skips(index, i);
      send(node.first, first + i - (has(index, i, kFills) ? 1 : 0), flow);
    }
  }

  // visit(slot, flow) for the flows with which a word's node fills slots.
  template <class Visit>
  TORCHEXT_DEVICE void each_filling(int32_t index, const Visit& visit) const {
    for (int32_t i = 0; i < width; ++i) {
      const double flow = round_->cells[cell(index, i)];
      if (flow == 0) continue;
      const int32_t at = after_skips(index, i);
      if (has(index, at, kFills)) visit(window_of(index).first + at, flow);
    }
  }

  int32_t width;

 private:
  enum Mark : uint8_t {
    kFills = 1,  // what a word's node does in this column. With neither, its word has no slot
    kSkips = 2,
    kLevel = 4,  // the column before costs the same, so that an edge without a word fills this slot
  };
  // So little flow may leave a window, or come this near its edge.
  static constexpr double kNegligibleFlow = kWholeFlow * 0x1p-40;
  static constexpr int32_t kMargin = 16;

  struct Choices {
    double filling;
    double slotless;
  };

  struct Costs {
    const double* row;
    int32_t first;
    int32_t width;

    TORCHEXT_HD double operator()(int32_t q) const {
      return row[clamped(q - first, 0, width - 1)] + (2 * larger(first - q, 0));
    }
  };

  TORCHEXT_HD bool is_windowed() const { return width <= last_; }
  TORCHEXT_HD Window window_of(int32_t node) const {
    return is_windowed() ? round_->windows[node] : Window{};
  }
  TORCHEXT_HD int64_t cell(int32_t node, int32_t i) const { return origin_ + (int64_t{node} * width) + i; }
  TORCHEXT_HD bool has(int32_t node, int32_t i, Mark mark) const {
    return (round_->marks[cell(node, i)] & mark) != 0;
  }
  TORCHEXT_HD Costs costs(int32_t node) const {
    return {node < 0 ? nullptr : round_->cells + cell(node, 0), window_of(node).first, width};
  }
  TORCHEXT_HD double filling_cost(int32_t q, int32_t word) const {
    if (q % 2 == 1) return 1;
    return words_[(q / 2) - 1].word == word ? -1 : 0;
  }
  TORCHEXT_HD int32_t after_skips(int32_t node, int32_t i) const {
    while (i > 0 && has(node, i, kSkips)) --i;
    return i;
  }

  // put(i, cost, own, mark) for a word's row, which begins at column `begin`. Returns its window's centre.
  template <class Put>
  TORCHEXT_DEVICE int32_t fill_word(const Costs& from, int32_t word, int32_t begin, const Put& put) const {
    const auto choices = [&](int32_t i) {
      const int32_t q = begin + i;
      return Choices{q == 0 ? kInfinity : from(q - 1) + filling_cost(q, word), from(q) + kSlotlessCost};
    };
    double least = kInfinity;
    double lowest = kInfinity;
    walk_row({0, width}, choices, [&](int32_t i, const Choices& ways, bool own) {
      const double cost = least_so_far(smaller(ways.filling, ways.slotless), least);
      const uint8_t otherwise = ways.slotless <= cost + kTie ? 0 : kSkips;
      put(i, cost, own, ways.filling <= cost + kTie ? uint8_t{kFills} : otherwise);
      // The distance's whole part orders these, and then the column.
      if (is_windowed()) lowest = smaller(lowest, (std::floor(cost + ((begin + i) >> 1)) * width) + i);
    });
    if (!is_windowed()) return 0;
    double all = kInfinity;
    least_so_far(lowest, all);
    return begin +
           (all >= 0 && all < kInfinity ? static_cast<int32_t>(static_cast<int64_t>(all) % width) : 0);
  }

  // Back along a link's wordless edges, from column q.
  TORCHEXT_DEVICE void send(const Link& link, int32_t q, double flow) const {
    if (flow == 0) return;
    const int32_t first = window_of(link.node).first;
    int32_t i = q - first;
    const bool near_edge = (first > 0 && i < kMargin) || (first + width <= last_ && i >= width - kMargin);
    if (near_edge && flow > kNegligibleFlow) {
      atomic_max(&round_->progress.data[item_].status, Progress::kTooNarrow);
    }
    if (!in_range(i, width)) return;
    for (int32_t left = link.wordless_edges(); left > 0 && i > 0 && has(link.node, i, kLevel); --left) --i;
    crew_add(round_->cells + cell(link.node, i), flow);
  }

  const Round* round_;
  int32_t item_;
  Array<const RatedWord> words_;
  int32_t last_;
  int64_t origin_;
};

}  // namespace torchext::lattice
