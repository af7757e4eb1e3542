// A thread takes one item.
#include "graph/ctc_align/ctc_align.h"
#include "parallel/lines_cpu.h"

namespace torchext::graph::ctc {
namespace {

// Some columns of an item, on their way through one leg.
class Window {
 public:
  Window(const Alignments& p, const Aligner& aligner, int32_t leg, int32_t first, int32_t last)
      : p_(p), aligner_(aligner), leg_(leg) {
    for (int32_t column = first; column <= last; ++column) {
      columns.push_back(aligner.at_start(leg, column));
      labels_.push_back({aligner.label(column), aligner.may_skip(column)});
    }
  }

  std::vector<BestColumn> columns;

  // Returns whether it met NaN or +inf.
  template <bool kNotesMoves>
  bool cross() {
    bool is_spoilt = false;
    dispatch_floating(p_.scores.dtype, [&]<class T>() {
      for (int32_t step = 0; step < aligner_.frames_of(leg_); ++step)
        is_spoilt |= advance<T, kNotesMoves>(step);
    });
    return is_spoilt;
  }

 private:
  template <class T, bool kNotesMoves>
  bool advance(int32_t step) {
    const T* row = p_.scores.at<const T>(aligner_.index, (leg_ * kLeg) + step);
    const int64_t stride = p_.scores.strides[2];
    const double of_blank = static_cast<Wide<T>>(row[p_.blank * stride]);
    uint32_t* moves = kNotesMoves ? &aligner_.moves(step, 0) : nullptr;
    const int shift = kMoveBits * (step % kMovesPerWord);
    bool is_sound = of_blank < kInfinity;
    double left = -kInfinity;
    for (size_t i = 0; i < columns.size(); ++i) {
      const double of_label = static_cast<Wide<T>>(row[labels_[i].id * stride]);
      const double before = columns[i].label;
      const uint32_t move = columns[i].advance(left, labels_[i].may_skip, of_blank, of_label);
      if constexpr (kNotesMoves) moves[i] = (shift == 0 ? 0 : moves[i]) | (move << shift);
      is_sound &= of_label < kInfinity;
      left = before;
    }
    return !is_sound;
  }

  struct Label {
    int32_t id;
    bool may_skip;
  };

  const Alignments& p_;
  const Aligner& aligner_;
  int32_t leg_;
  std::vector<Label> labels_;
};

void align_item(const Alignments& p, int32_t index) {
  Workspace work;
  const Aligner aligner(p, index, work.allocate<BestColumn>(p.kept_columns()),
                        work.allocate<uint32_t>(p.move_words()));
  const int32_t last = aligner.item.labels;
  bool is_spoilt = false;
  for (int32_t leg = 0; leg <= aligner.last_leg(); ++leg) {
    // The last leg is only searched for NaN, and its cone does that where it holds every column.
    if (leg == aligner.last_leg() && last < kCone) break;
    Window all(p, aligner, leg, 0, last);
    is_spoilt |= all.cross<false>();
    for (int32_t column = 0; leg < aligner.last_leg() && column <= last; ++column)
      aligner.kept(leg + 1, column) = all.columns[column];
  }

  Place place{last};
  bool has_path = true;
  for (int32_t leg = aligner.last_leg(); leg >= 0 && has_path; --leg) {
    const int32_t first = Aligner::window_of(place);
    Window cone(p, aligner, leg, first, place.column);
    is_spoilt |= cone.cross<true>();
    if (leg == aligner.last_leg()) {
      const double last_label = last > 0 ? cone.columns[last - 1 - first].label : -kInfinity;
      has_path = std::isfinite(aligner.finish(cone.columns.back().blank, last_label, is_spoilt, place));
    }
    if (has_path) place = aligner.walk(leg, first, place);
  }
  for (int32_t t = 0; t < p.frames(); ++t) aligner.pad_frame(t, has_path);
  for (int32_t u = 0; u < p.most_labels; ++u) aligner.score_token(u, has_path);
}

}  // namespace

void align(Workspace& /*work*/, const Alignments& p) {
  parallel_tasks(p.items.size, [&](int64_t index) { align_item(p, static_cast<int32_t>(index)); });
}

}  // namespace torchext::graph::ctc
