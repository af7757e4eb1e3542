// Viterbi inside each distinct unit of a word batch. With a the HMM's log transitions and x the scores,
//
//   best[0][q] = a[entry, q] + x[0][q]        best[t][q] = max over r of (best[t - 1][r] + a[r, q]) + x[t][q]
//
// and the unit scores the most of best[last][q] + a[q, exit]. A thread owns a unit. Walking back repeats one
// maximum a frame, so no back-pointers are stored and nothing limits the states or the frames.
#include "lattice/align_edges/align_edges.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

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

// State -1 is the entry, and state `states` the exit.
struct Trellis {
  const double* matrix;
  const double* scores;
  double* best;
  int32_t states;
  int32_t frames;

  TORCHEXT_HD double move(int32_t from, int32_t to) const {
    return matrix[((from + 1) * (states + 2)) + to + 1];
  }
  TORCHEXT_HD int64_t row(int32_t t) const { return int64_t{t} * states; }
};

// Each of the two searches has fill(), which completes `best` from its first row, and before(t, to), the
// state at frame t that leads best to `to`. Its calls go from the last frame to the first.
struct AnySearch {
  Trellis unit;

  TORCHEXT_HD Choice before(int32_t t, int32_t to) const {
    Choice choice;
    for (int32_t from = 0; from < unit.states; ++from) {
      choice.offer(extended(unit.best[unit.row(t) + from], unit.move(from, to)), from);
    }
    return choice;
  }

  TORCHEXT_HD void fill() const {
    for (int32_t t = 1; t < unit.frames; ++t) {
      for (int32_t to = 0; to < unit.states; ++to) {
        unit.best[unit.row(t) + to] = extended(before(t - 1, to).score, unit.scores[unit.row(t) + to]);
      }
    }
  }
};

// Phone models have three states, so for them the recursion stays in registers. Each row is loaded a frame
// before it is needed.
struct UsualSearch {
  static constexpr int kCount = 3;
  Trellis unit;
  double current[kCount] = {};

  TORCHEXT_HD void load(const double* table, int32_t t, double (&values)[kCount]) const {
    for (int state = 0; state < kCount; ++state)
      values[state] = table[unit.row(clamped(t, 0, unit.frames - 1)) + state];
  }

  TORCHEXT_HD Choice before(int32_t t, int32_t to) {
    Choice choice;
    for (int from = 0; from < kCount; ++from)
      choice.offer(extended(current[from], unit.move(from, to)), from);
    load(unit.best, t - 1, current);
    return choice;
  }

  TORCHEXT_HD void fill() {
    double moves[kCount][kCount];
    for (int from = 0; from < kCount; ++from) {
      for (int to = 0; to < kCount; ++to) moves[from][to] = unit.move(from, to);
    }
    double scores[kCount];
    load(unit.best, 0, current);
    load(unit.scores, 1, scores);
    for (int32_t t = 1; t < unit.frames; ++t) {
      double upcoming[kCount];
      load(unit.scores, t + 1, upcoming);
      for (int to = 0; to < kCount; ++to) {
        Choice choice;
        for (int from = 0; from < kCount; ++from)
          choice.offer(extended(current[from], moves[from][to]), from);
        scores[to] = extended(choice.score, scores[to]);
      }
      for (int to = 0; to < kCount; ++to) {
        unit.best[unit.row(t) + to] = current[to] = scores[to];
        scores[to] = upcoming[to];
      }
    }
  }
};

// Calls pick(t, state) along the best state sequence, and returns its transition score.
template <class Search, class Note>
TORCHEXT_HD double walk(Search search, const Note& pick) {
  const Trellis& unit = search.unit;
  search.fill();
  double score = 0;
  int32_t next = unit.states;
  for (int32_t t = unit.frames - 1; t >= 0; --t) {
    const Choice choice = search.before(t, next);
    if (!(choice.score > -kInfinity)) return choice.score;  // only ever at the exit
    // Beside a huge mask, float64 no longer tells the other frames' states apart.
    if (next == unit.states && choice.score < -kLargestTotal) return -kInfinity;
    pick(t, choice.state);
    score += unit.move(choice.state, next);
    next = choice.state;
  }
  return score + unit.move(-1, next);
}

template <class Note>
TORCHEXT_HD double align(const Trellis& unit, const Note& pick) {
  if (unit.frames == 0) return unit.move(-1, unit.states);
  for (int32_t state = 0; state < unit.states; ++state) {
    unit.best[state] = extended(unit.move(-1, state), unit.scores[state]);
  }
  return unit.states == UsualSearch::kCount ? walk(UsualSearch{unit}, pick) : walk(AnySearch{unit}, pick);
}

TORCHEXT_HD Range list_in(const Column& ends, int32_t row, int32_t total) {
  return Links{ends, {.size = total}}[row];
}

}  // namespace

void align_units(Workspace& work, const Batch& batch, const Scoring& scoring, Array<const double> transitions,
                 const Aligned& out) {
  const Array<const Weight> cells = gather_cells(work, batch, scoring, {});
  const Array<double> options = work.scratch<double>(batch.totals[kOptions]);
  for_tiles(
      batch, kOptions, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Column option_cells = lattice[kOptionCell];
        const Array<const Weight> from = lattice.part(cells, kCells);
        const Array<double> to = lattice.part(options, kOptions);
        tile.each([&](int32_t option) { to.set(option, from[option_cells[option]].score); });
      });

  const Array<double> trellises = work.scratch<double>(batch.totals[kHolders]);
  const Array<Pick> picks = work.filled<Pick>(batch.totals[kSlots], 0xff);
  for_tiles(
      batch, kPieces, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Array<double> scores = lattice.part(options, kOptions);
        const Array<double> best = lattice.part(trellises, kHolders);
        const Array<Pick> own = lattice.part(picks, kSlots);
        const Array<double> piece_scores = lattice.part(out.piece_scores, kPieces);
        tile.each([&](int32_t piece) {
          const int64_t states = lattice[kPieceStates][piece];
          const int64_t matrix = lattice[kPieceMatrix][piece];
          const int32_t first = lattice[kPieceFirstOption][piece];
          const Range slots = list_in(lattice[kPieceSlotEnd], piece, own.size);
          const Range room = list_in(lattice[kPieceTrellisEnd], piece, best.size);
          const bool intact =
              states >= 0 && matrix >= 0 && matrix + ((states + 2) * (states + 2)) <= transitions.size &&
              slots.size() * states == room.size() && first >= 0 && first <= scores.size - room.size();
          if (!intact) return piece_scores.set(piece, double{kNaN});
          const Trellis unit{transitions.data + matrix, scores.data + first, best.data + room.begin,
                             static_cast<int32_t>(states), slots.size()};
          piece_scores.set(piece, align(unit, [&](int32_t t, int32_t state) {
                             own.set(slots.begin + t, {first + (t * unit.states) + state, piece});
                           }));
        });
      });

  backend::fill_bytes(out.holder_pieces.data, 0, out.holder_pieces.size * sizeof(int32_t), work.queue());
  backend::fill_bytes(out.slot_cells.data, 0, out.slot_cells.size * sizeof(int32_t), work.queue());
  for_tiles(
      batch, kSlots, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Column option_cells = lattice[kOptionCell];
        const Column first_holders = lattice[kOptionFirstHolder];
        const Column ranks = lattice[kSlotRank];
        const Array<Pick> own = lattice.part(picks, kSlots);
        const Array<int32_t> slot_cells = lattice.part(out.slot_cells, kSlots);
        const Array<int32_t> holder_pieces = lattice.part(out.holder_pieces, kHolders);
        tile.each([&](int32_t slot) {
          const Pick pick = own[slot];
          const uint32_t rank = ranks[slot];
          if (pick.option < 0) return;
          slot_cells.set(slot, option_cells[pick.option] + 1U);
          holder_pieces.set(static_cast<int32_t>(first_holders[pick.option] + rank), pick.piece + 1);
        });
      });
}

}  // namespace torchext::lattice
