// CTC's best path, by the recursion of ctc/problem.h in float64 logs, with little memory.
//
// The frames are cut into legs. Going forward, only the columns at the start of each leg are kept. A path
// passes at most one label a frame, so a cone of kLeg + 1 columns, up to the one where it leaves a leg,
// decides all its moves there. Going back, each leg is swept again over its cone, with the moves noted.
#pragma once

#include "graph/ctc/problem.h"
#include "math/semiring.h"

namespace torchext::graph::ctc {

// The cone has one column more, since the last leg may end in either of two.
constexpr int32_t kCone = 512;
constexpr int32_t kLeg = kCone - 2;

// A move has a bit that says that the label on the left beat the blank, and one that says that entering the
// label beat staying in it.
constexpr int kMoveBits = 2;
constexpr int kMovesPerWord = 32 / kMoveBits;

struct alignas(16) BestColumn {
  double blank = -kInfinity;
  double label = -kInfinity;

  // Returns the move. Among equals, a path stays, or else comes from the nearer state.
  TORCHEXT_HD uint32_t advance(double left, bool may_skip, double of_blank, double of_label) {
    const bool from_left = left > blank;
    const double either = from_left ? left : blank;
    const double entering = may_skip ? either : blank;
    const bool enters = entering > label;
    blank = either + of_blank;
    label = (enters ? entering : label) + of_label;
    return (from_left ? 1U : 0U) | (enters ? 2U : 0U);
  }
};

// Where a path is.
struct Place {
  int32_t column = 0;
  bool in_label = false;
};

struct Alignments : Problem {
  Reals score;                // [B]
  int64_t* path = nullptr;    // [B, T]
  int64_t* starts = nullptr;  // [B, L], like the next two
  int64_t* ends = nullptr;
  Reals token_scores;  // seen as flat

  TORCHEXT_HD static int32_t legs(int32_t frames) { return larger((frames + kLeg - 1) / kLeg, 1); }

  // The scratch memory of one item: the columns at the start of each leg but the first, and a leg's moves.
  TORCHEXT_HD int64_t kept_columns() const { return (legs(frames()) - 1) * (int64_t{most_labels} + 1); }
  TORCHEXT_HD int32_t window() const { return smaller(most_labels + 1, int32_t{kCone}); }
  TORCHEXT_HD int64_t move_words() const {
    return divide_up(smaller(frames(), kLeg), kMovesPerWord) * window();
  }
};

class Aligner {
 public:
  TORCHEXT_HD Aligner(const Alignments& p, int32_t own, BestColumn* kept, uint32_t* moves)
      : index(own), item(p.items[own]), p_(p), kept_(kept), moves_(moves) {}

  int32_t index;
  Utterance item;

  TORCHEXT_HD int32_t last_leg() const { return Alignments::legs(item.frames) - 1; }
  TORCHEXT_HD int32_t frames_of(int32_t leg) const { return smaller(item.frames - (leg * kLeg), kLeg); }
  TORCHEXT_HD int32_t label(int32_t column) const { return p_.label(item, column); }
  TORCHEXT_HD bool may_skip(int32_t column) const { return label(column) != label(column - 1); }
  // The first column of the window that ends at a place.
  TORCHEXT_HD static int32_t window_of(const Place& place) { return larger(place.column + 1 - kCone, 0); }

  TORCHEXT_HD BestColumn& kept(int32_t leg, int32_t column) const {
    return kept_[((leg - 1) * (int64_t{p_.most_labels} + 1)) + column];
  }
  TORCHEXT_HD BestColumn at_start(int32_t leg, int32_t column) const {
    if (leg > 0 && column <= item.labels) return kept(leg, column);
    return {column == 0 ? 0.0 : -kInfinity};
  }
  TORCHEXT_HD uint32_t& moves(int32_t step, int32_t in_window) const {
    return moves_[((step / kMovesPerWord) * p_.window()) + in_window];
  }

  // Writes the score, from the last two states. Returns it, and sets where the path ends.
  TORCHEXT_HD double finish(double last_blank, double last_label, bool is_spoilt, Place& place) const {
    const bool in_label = item.labels > 0 && last_label > last_blank;
    const double score =
        is_spoilt || item.is_bad ? double{kNaN} : resolved(in_label ? last_label : last_blank);
    place = {item.labels - (in_label ? 1 : 0), in_label};
    if (in_label && std::isfinite(score)) p_.ends[token(place.column)] = item.frames;
    p_.score.set(index, score);
    return score;
  }

  // Follows a leg's moves back, from where the path is at its last frame.
  TORCHEXT_HD Place walk(int32_t leg, int32_t window, Place place) const {
    int32_t own = label(place.column);
    for (int32_t step = frames_of(leg) - 1; step >= 0; --step) {
      const int32_t t = (leg * kLeg) + step;
      const uint32_t move = moves(step, place.column - window) >> (kMoveBits * (step % kMovesPerWord));
      p_.path[(int64_t{index} * p_.frames()) + t] = place.in_label ? own : p_.blank;
      if (place.in_label && (move & 2U) == 0) continue;
      if (place.in_label) p_.starts[token(place.column)] = t;
      place.in_label = (move & 1U) != 0 && (!place.in_label || may_skip(place.column));
      if (!place.in_label) continue;
      own = label(--place.column);
      p_.ends[token(place.column)] = t;
    }
    return place;
  }

  // These two write the rest, entry by entry, once the walks are done.
  TORCHEXT_HD void pad_frame(int32_t t, bool has_path) const {
    if (has_path && t < item.frames) return;
    p_.path[(int64_t{index} * p_.frames()) + t] = item.is_bad ? int64_t{kInvalidInteger} : int64_t{kPadding};
  }
  TORCHEXT_HD void score_token(int32_t u, bool has_path) const {
    int64_t& start = p_.starts[token(u)];
    int64_t& end = p_.ends[token(u)];
    if (!has_path || u >= item.labels) start = end = 0;
    double sum = 0;
    for (int64_t t = start; t < end; ++t) sum += p_.scores(index, t, label(u));
    p_.token_scores.set(token(u), sum / larger<int64_t>(end - start, 1));
  }

 private:
  TORCHEXT_HD int64_t token(int32_t u) const { return (int64_t{index} * p_.most_labels) + u; }

  const Alignments& p_;
  BestColumn* kept_;
  uint32_t* moves_;
};

void align(Workspace& work, const Alignments& p);

}  // namespace torchext::graph::ctc
