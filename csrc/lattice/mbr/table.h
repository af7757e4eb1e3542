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
    const Node node = round_->skeleton.nodes.data[index];
    const double share = round_->shares[index];
    const bool is_word = !node.is_start() && !node.is_merge();
    const Costs first = costs(node.first.node);
    const Costs second = costs(node.second.node);
    const Window guide = round_->windows[node.is_merge() && share < 0.5 ? node.second.node : node.first.node];
    Window window{clamped(guide.centre - (width / 2), 0, last_ + 1 - width), guide.centre};
    double least = kInfinity;
    double carried = kInfinity;
    double lowest = kInfinity;
    for (int32_t base = 0; base < width; base += kLanes) {
      const int32_t i = smaller(base + own_lane(), width - 1);
      const int32_t q = window.first + i;
      double cost = 0;
      uint8_t mark = 0;
      if (is_word) {
        const double filling = q == 0 ? kInfinity : first(q - 1) + filling_cost(q, node.first.word);
        const double slotless = first(q) + kSlotlessCost;
        cost = least_so_far(smaller(filling, slotless), least);
        if (filling <= cost + kTie) {
          mark = kFills;
        } else if (slotless > cost + kTie) {
          mark = kSkips;
        }
        // The distance's whole part orders these, and then the column.
        if (width <= last_) lowest = smaller(lowest, (std::floor(cost + (q >> 1)) * width) + i);
      } else if (node.is_merge()) {
        const double other = second(q);
        cost = other + (share * (first(q) - other));
      }
      if (value_before(cost, carried) <= cost + kTie) mark |= kLevel;
      if (base + own_lane() >= width) continue;
      round_->cells[cell(index, i)] = cost;
      round_->marks[cell(index, i)] = mark;
    }
    if (is_word && width <= last_) {
      double all = kInfinity;
      least_so_far(lowest, all);
      window.centre =
          window.first + (all >= 0 && all < kInfinity ? static_cast<int32_t>(std::fmod(all, width)) : 0);
    }
    if (own_lane() == 0) round_->windows.set(index, window);
  }

  TORCHEXT_DEVICE double expected_errors() const {
    return costs(round_->skeleton.ends[item_].node)(last_) + words_.size;
  }

  TORCHEXT_DEVICE void start_flow() const { send(round_->skeleton.ends[item_], last_, kWholeFlow); }

  TORCHEXT_DEVICE void pass_flow(int32_t index, int32_t i) const {
    const double flow = round_->cells[cell(index, i)];
    if (flow == 0) return;
    const Node node = round_->skeleton.nodes.data[index];
    const int32_t first = round_->windows[index].first;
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
      if (has(index, at, kFills)) visit(round_->windows[index].first + at, flow);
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

  struct Costs {
    const double* row;
    int32_t first;
    int32_t width;

    TORCHEXT_HD double operator()(int32_t q) const {
      return row[clamped(q - first, 0, width - 1)] + (2 * larger(first - q, 0));
    }
  };

  TORCHEXT_HD int64_t cell(int32_t node, int32_t i) const { return origin_ + (int64_t{node} * width) + i; }
  TORCHEXT_HD bool has(int32_t node, int32_t i, Mark mark) const {
    return (round_->marks[cell(node, i)] & mark) != 0;
  }
  TORCHEXT_HD Costs costs(int32_t node) const {
    return {node < 0 ? nullptr : round_->cells + cell(node, 0), round_->windows[node].first, width};
  }
  TORCHEXT_HD double filling_cost(int32_t q, int32_t word) const {
    if (q % 2 == 1) return 1;
    return words_[(q / 2) - 1].word == word ? -1 : 0;
  }
  TORCHEXT_HD int32_t after_skips(int32_t node, int32_t i) const {
    while (i > 0 && has(node, i, kSkips)) --i;
    return i;
  }

  // Back along a link's wordless edges, from column q.
  TORCHEXT_DEVICE void send(const Link& link, int32_t q, double flow) const {
    if (flow == 0) return;
    const int32_t first = round_->windows[link.node].first;
    int32_t i = q - first;
    const bool near_edge = (first > 0 && i < kMargin) || (first + width <= last_ && i >= width - kMargin);
    if (near_edge && flow > kNegligibleFlow) {
      atomic_max(&round_->progress.data[item_].status, Progress::kTooNarrow);
    }
    if (!in_range(i, width)) return;
    for (int32_t left = link.wordless_edges(); left > 0 && i > 0 && has(link.node, i, kLevel); --left) --i;
    atomic_add(round_->cells + cell(link.node, i), flow);
  }

  const Round* round_;
  int32_t item_;
  Array<const RatedWord> words_;
  int32_t last_;
  int64_t origin_;
};

}  // namespace torchext::lattice
