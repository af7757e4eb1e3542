// Viterbi inside each distinct unit of a word batch. With a the HMM's log transitions and x the scores,
//
//   best[0][q] = a[entry, q] + x[0][q]        best[t][q] = max over r of (best[t - 1][r] + a[r, q]) + x[t][q]
//
// and the unit scores the most of best[last][q] + a[q, exit]. An option is a pair (t, q). A thread owns a
// unit, and turns its options' x into `best` in place. Walking back repeats one maximum a frame, so no
// back-pointers are stored and nothing limits the states or the frames.
#pragma once

#include "lattice/batch/layout.h"
#include "math/semiring.h"

namespace torchext::lattice {

struct ReadOptions {
  Array<const int32_t> option_cell;
  Array<const Weight> cells;
  Array<double> values;

  TORCHEXT_HD void operator()(int64_t index) const {
    const auto option = static_cast<int32_t>(index);
    values.set(option, cells[option_cell[option]].score);
  }
};

// The lowest-numbered state wins a tie, and NaN beats everything.
struct Choice {
  double score = -kInfinity;
  int32_t state = 0;

  TORCHEXT_HD void offer(double other, int32_t other_state) {
    if (other > score || std::isnan(other)) *this = {other, other_state};
  }
};

// What the alignment chose for a slot.
struct alignas(8) Pick {
  int32_t option = -1;
  int32_t piece = -1;
};

// Makes the picks the links between pieces and cells.
struct LinkPicks {
  Array<const Pick> picks;
  Array<const int32_t> option_cell;
  Array<const int32_t> option_holder;
  Array<int32_t> slot_cell;
  Array<int32_t> holder_piece;  // starts as -1

  TORCHEXT_HD void operator()(int64_t index) const {
    const auto slot = static_cast<int32_t>(index);
    const Pick pick = picks[slot];
    const int32_t holder = option_holder.get(pick.option, -1);
    slot_cell.set(slot, option_cell.get(pick.option, -1));
    holder_piece.set(holder, pick.piece);
  }
};

struct AlignUnits {
  Lists slots;
  Lists options;
  Array<const int32_t> unit_matrix;
  Array<const int32_t> unit_states;
  Array<const double> transitions;
  Array<double> values;
  Array<Pick> picks;  // start as -1
  Array<double> piece_scores;

  TORCHEXT_HD void operator()(int64_t index) const {
    const auto piece = static_cast<int32_t>(index);
    const int64_t states = unit_states[piece];
    const int64_t matrix = unit_matrix[piece];
    const Unit unit{transitions.data + matrix, values.data + options[piece].begin,
                    static_cast<int32_t>(states), slots[piece].size()};
    const bool intact = states >= 0 && matrix >= 0 &&
                        matrix + ((states + 2) * (states + 2)) <= transitions.size &&
                        unit.frames * states == options[piece].size();
    piece_scores.set(piece, intact ? align(piece, unit) : kNaN);
  }

 private:
  // Phone models have this many states, so for them the recursion stays in registers.
  static constexpr int kUsualStates = 3;

  // State -1 is the entry, and state `states` the exit.
  struct Unit {
    const double* matrix;
    double* best;
    int32_t states;
    int32_t frames;

    TORCHEXT_HD double move(int32_t from, int32_t to) const {
      return matrix[((from + 1) * (states + 2)) + to + 1];
    }
    TORCHEXT_HD double* row(int32_t t) const { return best + (int64_t{t} * states); }
  };

  // Each of the two searches has fill(), which completes `best` from its first row, and before(t, to), the
  // state at frame t that leads best to `to`. Its calls go from the last frame to the first.
  struct AnySearch {
    Unit unit;

    TORCHEXT_HD Choice before(int32_t t, int32_t to) const {
      Choice choice;
      for (int32_t from = 0; from < unit.states; ++from) {
        choice.offer(extended(unit.row(t)[from], unit.move(from, to)), from);
      }
      return choice;
    }

    TORCHEXT_HD void fill() const {
      for (int32_t t = 1; t < unit.frames; ++t) {
        for (int32_t to = 0; to < unit.states; ++to)
          unit.row(t)[to] = extended(before(t - 1, to).score, unit.row(t)[to]);
      }
    }
  };

  // Loads each row a frame before it is needed.
  struct UsualSearch {
    Unit unit;
    double current[kUsualStates] = {};

    TORCHEXT_HD void load(int32_t t, double (&values)[kUsualStates]) const {
      for (int state = 0; state < kUsualStates; ++state)
        values[state] = unit.row(clamped(t, 0, unit.frames - 1))[state];
    }

    TORCHEXT_HD Choice before(int32_t t, int32_t to) {
      Choice choice;
      for (int from = 0; from < kUsualStates; ++from)
        choice.offer(extended(current[from], unit.move(from, to)), from);
      load(t - 1, current);
      return choice;
    }

    TORCHEXT_HD void fill() {
      double moves[kUsualStates][kUsualStates];
      for (int from = 0; from < kUsualStates; ++from) {
        for (int to = 0; to < kUsualStates; ++to) moves[from][to] = unit.move(from, to);
      }
      double scores[kUsualStates];
      load(0, current);
      load(1, scores);
      for (int32_t t = 1; t < unit.frames; ++t) {
        double upcoming[kUsualStates];
        load(t + 1, upcoming);
        for (int to = 0; to < kUsualStates; ++to) {
          Choice choice;
          for (int from = 0; from < kUsualStates; ++from)
            choice.offer(extended(current[from], moves[from][to]), from);
          scores[to] = extended(choice.score, scores[to]);
        }
        for (int to = 0; to < kUsualStates; ++to) {
          unit.row(t)[to] = current[to] = scores[to];
          scores[to] = upcoming[to];
        }
      }
    }
  };

  // Returns the transition score of the best state sequence.
  TORCHEXT_HD double align(int32_t piece, const Unit& unit) const {
    if (unit.frames == 0) return unit.move(-1, unit.states);
    for (int32_t state = 0; state < unit.states; ++state) {
      unit.row(0)[state] = extended(unit.move(-1, state), unit.row(0)[state]);
    }
    return unit.states == kUsualStates ? search(piece, UsualSearch{unit}) : search(piece, AnySearch{unit});
  }

  template <class Search>
  TORCHEXT_HD double search(int32_t piece, Search search) const {
    const Unit& unit = search.unit;
    const int32_t first_slot = slots[piece].begin;
    const int32_t first_option = options[piece].begin;
    search.fill();
    double score = 0;
    int32_t next = unit.states;
    for (int32_t t = unit.frames - 1; t >= 0; --t) {
      const Choice choice = search.before(t, next);
      if (!(choice.score > -kInfinity)) return choice.score;  // only ever at the exit
      picks.set(first_slot + t, {first_option + (t * unit.states) + choice.state, piece});
      score += unit.move(choice.state, next);
      next = choice.state;
    }
    return score + unit.move(-1, next);
  }
};

}  // namespace torchext::lattice
