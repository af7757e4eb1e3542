// What the forward and the backward pass share: a worker's memory, its hash table, and the walk along arcs.
//
// Both devices run this code. A Crew is the kSize threads of one worker, which have:
//
//   member()
//   sync(), any(b), largest(x), scan(n)                      barriers; all members get a reduction's result
//   add(p, n), swap_if(p, old, new), lower(p, x), peek(p)    atomic among the members
//
// All members take the same branches around barriers. The order of the lists depends on timing, and no result
// depends on that order.
#pragma once

#include "core/atomics.h"
#include "decode/search/job.h"
#include "parallel/algorithms.h"

namespace torchext::decode {

// Every score that can be kept reaches this, and -inf does not.
constexpr double kLowest = std::numeric_limits<double>::lowest();
constexpr int32_t kBinBits = 9;
constexpr int32_t kBins = 1 << kBinBits;
// So few that each can be compared with all the others.
constexpr int32_t kFew = 256;
// A state that would have more groups than this is followed by the whole crew, if few others are.
constexpr int32_t kWideGroups = 256;
constexpr int32_t kMostWide = 16;

struct Scanned {
  int32_t before;
  int32_t total;
};

// Never fused with an addition, which would round differently on the two devices.
TORCHEXT_DEVICE double product(double a, double b) {
#ifdef __CUDA_ARCH__
  return __dmul_rn(a, b);
#elif defined(__x86_64__) && !defined(__FMA__)
  return a * b;
#else
  const volatile double stored = a * b;
  return stored;
#endif
}

// What is impossible stays so.
TORCHEXT_DEVICE double times(double value, double scale) {
  return value == -kInfinity ? value : product(value, scale);
}

// An array whose first entries lie in fast memory, which is enough for most frames.
template <class T, bool kHasNear>
struct Tiered {
  Array<T> near;
  T* far;

  TORCHEXT_DEVICE T& operator[](int32_t index) const {
    return (kHasNear && index < near.size ? near.data : far)[index];
  }
};

// Where a running total over the bins reaches some count.
struct Reached {
  int32_t bin;
  int32_t before;
  int32_t inside;
};

struct Contender {
  double score;
  int32_t state;
  int32_t entry;
};

// What a crew's members have in common. On the GPU it lies in shared memory, as `near` does. So does whatever
// changes seldom, since each of a thousand threads would otherwise hold it in a register.
struct Common {
  Buffers near, far;
  int32_t task_index;
  Task task;
  Outcome outcome;

  // Of the history: its size, where its checkpoints end, the first frame after them, and the largest frame.
  int32_t history_size, floor, first_frame, widest;

  // Lengths of lists. Those of the groups are used in turn, so that one can always be zeroed safely.
  int32_t listed, kept, gathered, emitted;
  int32_t groups[3], wides[3];
  Group wide[kMostWide];

  // Of candidates: those that lost, that reach the beam, that did both, and that frameless arcs made active.
  int32_t lost, within, lost_within, revived;
  int32_t bins[kBins];  // zero between uses
  Reached reached[2];
  Contender few[kFew];
  double cutoff;

  // As far back as it has come: the best path's last step, or the number of the lattice's states in `later`
  // and the least of their scores plus slacks.
  Stored step;
  int32_t later;
  double needed;
};

// Open addressing. A slot holds the position in some list of an entry that has a state, or -1.
struct Table {
  int32_t* slots = nullptr;
  int32_t size = 0;

  TORCHEXT_DEVICE int32_t first(int32_t state) const {
    const uint64_t mixed = static_cast<uint32_t>(static_cast<uint32_t>(state) * 0x9e3779b1U);
    return static_cast<int32_t>((mixed * static_cast<uint32_t>(size)) >> 32U);
  }
  TORCHEXT_DEVICE int32_t next(int32_t slot) const { return (slot + 1) & (size - 1); }

  template <class List>
  TORCHEXT_DEVICE int32_t find(const List& list, int32_t state) const {
    for (int32_t slot = first(state);; slot = next(slot)) {
      const int32_t entry = slots[slot];
      if (entry < 0 || list[entry].state == state) return entry;
    }
  }
};

template <class Crew>
class Worker {
 protected:
  static constexpr bool kAlone = Crew::kSize == 1;

  TORCHEXT_DEVICE Worker(Crew crew, Common& common, const Job& job)
      : crew_(crew), common_(common), job_(job) {}

  template <class Body>
  TORCHEXT_DEVICE void share(int32_t begin, int32_t end, const Body& body) const {
    TORCHEXT_NO_UNROLL
    for (int32_t index = begin + crew_.member(); index < end; index += Crew::kSize) body(index);
  }

  // The last member has the least other work.
  TORCHEXT_DEVICE bool leads() const { return crew_.member() == Crew::kSize - 1; }

  template <class T>
  TORCHEXT_DEVICE Tiered<T, !kAlone> tiered(Array<T> Buffers::* buffer) const {
    return {common_.near.*buffer, (common_.far.*buffer).data};
  }
  TORCHEXT_DEVICE auto candidates() const { return tiered(&Buffers::candidates); }
  TORCHEXT_DEVICE auto active() const { return tiered(&Buffers::active); }

  // Always false. Members agree on the arguments.
  TORCHEXT_DEVICE bool stop(Status status, int32_t count = 0) {
    if (leads()) {
      common_.outcome.status = status;
      common_.outcome.count = count;
    }
    return false;
  }

  // Scales a frame's scores into the row, and gives the largest that is finite, or kLowest. It is a barrier.
  TORCHEXT_DEVICE double load_row(int32_t frame) {
    double top = kLowest;
    TORCHEXT_NO_UNROLL
    for (int32_t pdf = Crew::kSize - 1 - crew_.member(); pdf < common_.far.row.size; pdf += Crew::kSize) {
      const double score = times(job_.acoustics(common_.task.item, frame, pdf), job_.options.acoustic_scale);
      common_.far.row.data[pdf] = score;
      if (score < kInfinity) top = larger(top, score);
    }
    return crew_.largest(top);
  }

  // An empty table, at most half full with so many entries. It needs a barrier before it and after it.
  TORCHEXT_DEVICE void clear_table(int32_t entries) {
    table_.size = table_slots(smaller(entries, common_.far.candidates.size));
    table_.slots = table_.size <= common_.near.slots.size ? common_.near.slots.data : common_.far.slots.data;
    share(0, table_.size, [&](int32_t slot) { table_.slots[slot] = -1; });
  }

  // Enters the first entries of a list, whose states differ.
  template <class List>
  TORCHEXT_DEVICE void fill_table(const List& list, int32_t count) {
    share(0, count, [&](int32_t entry) {
      int32_t slot = table_.first(list[entry].state);
      while (crew_.swap_if(&table_.slots[slot], -1, entry) >= 0) slot = table_.next(slot);
    });
  }

  // A walk along arcs of one kind takes three steps: `plan` for each entry of a list that is to be left, a
  // barrier and `end_plan`, and `walk` any number of times. Groups share the work evenly, whatever the
  // degrees.
  template <bool kFrameless>
  TORCHEXT_DEVICE void plan(int32_t entry, int32_t state) {
    constexpr int32_t kEach = kGroupArcs<kFrameless>;
    const Range arcs = job_.graph.leaving(state, kFrameless);
    if (arcs.size() == 0) return;
    const int32_t count = groups_in<kFrameless>(arcs.size());
    if (count > kWideGroups) [[unlikely]] {
      const int32_t place = crew_.add(&common_.wides[turn_], 1);
      if (place < kMostWide) {
        common_.wide[place] = {entry, state, arcs.begin, arcs.end};
        return;
      }
    }
    const int32_t first = crew_.add(&common_.groups[turn_], count);
    if (first < 0 || count > common_.far.groups.size - first) return;
    const auto groups = tiered(&Buffers::groups);
    TORCHEXT_NO_UNROLL
    for (int32_t i = 0, begin = arcs.begin; i < count; ++i) {
      const int32_t end = begin + smaller(kEach, arcs.end - begin);
      groups[first + i] = {entry, state, begin, end};
      begin = end;
    }
  }

  TORCHEXT_DEVICE bool end_plan() {
    groups_ = common_.groups[turn_];
    wides_ = smaller(common_.wides[turn_], kMostWide);
    const int32_t previous = turn_ == 0 ? 2 : turn_ - 1;
    if (leads()) common_.groups[previous] = common_.wides[previous] = 0;
    turn_ = turn_ == 2 ? 0 : turn_ + 1;
    return fits(groups_);
  }

  TORCHEXT_DEVICE bool planned_any() const { return groups_ + wides_ > 0; }

  TORCHEXT_DEVICE bool fits(int32_t count) {
    return static_cast<uint32_t>(count) <= static_cast<uint32_t>(common_.far.candidates.size) ||
           stop(Status::kCandidatesFull, count);
  }

  // Calls body(group, arc, target, score), where the score is (the entry's + the arc's) + the frame's. It
  // does not end with a barrier.
  template <bool kFrameless, class List, class Body>
  TORCHEXT_DEVICE void walk(const List& list, const Body& body) {
    constexpr int32_t kEach = kGroupArcs<kFrameless>;
    const auto groups = tiered(&Buffers::groups);
    const Arcs arcs{job_.graph, job_.options.graph_scale, job_.options.word_penalty, common_.far.row};
    TORCHEXT_NO_UNROLL
    for (int32_t wide = -1; wide < wides_; ++wide) {
      const int32_t count =
          wide < 0 ? groups_ : groups_in<kFrameless>(common_.wide[wide].end - common_.wide[wide].begin);
      share(0, count, [&](int32_t index) {
        Group group = wide < 0 ? groups[index] : common_.wide[wide];
        if (wide >= 0) group.begin += index * kEach;
        const double from = list[group.entry].score;
        if constexpr (kAlone) {
          for (int32_t arc = group.begin; arc < group.end; ++arc) {
            const double score = from + arcs.weight(arc);
            body(group, arc, arcs.graph.targets[arc],
                 kFrameless ? score : score + arcs.frame_score(arcs.graph.pdfs[arc]));
          }
        } else if constexpr (kFrameless) {
          const int32_t target = arcs.graph.targets[group.begin];
          body(group, group.begin, target, from + arcs.weight(group.begin));
        } else {
          arcs.follow_at_once(group, from, body);
        }
      });
    }
  }

  // Appends to the item's outputs. Beyond their end it only counts.
  TORCHEXT_DEVICE void emit(const Output& output) {
    common_.task.outputs.set(crew_.add(&common_.emitted, 1), output);
  }

  Crew crew_;
  Common& common_;
  const Job& job_;
  Table table_;
  int32_t active_ = 0;

 private:
  // A GPU thread takes four arcs at once, so that their loads overlap. Few states have two frameless ones.
  template <bool kFrameless>
  static constexpr int32_t kGroupArcs = kAlone       ? kMostArcs
                                        : kFrameless ? 1
                                                     : 4;

  template <bool kFrameless>
  TORCHEXT_DEVICE static int32_t groups_in(uint32_t arcs) {
    return static_cast<int32_t>((arcs + kGroupArcs<kFrameless> - 1) / kGroupArcs<kFrameless>);
  }

  // Copies, which the stores of a walk's body cannot be thought to change.
  struct Arcs {
    std::conditional_t<kAlone, Graph, const Graph&> graph;
    double scale;
    double word_penalty;
    Array<double> row;

    TORCHEXT_DEVICE double weight(int32_t arc) const {
      const double scaled = times(graph.scores[arc], scale);
      return word_penalty != 0 && graph.words[arc] != 0 ? scaled + word_penalty : scaled;
    }

    // The row is never empty, and only a damaged graph has a pdf beyond it.
    TORCHEXT_DEVICE double frame_score(int32_t pdf) const {
      return row.data[smaller<uint32_t>(pdf, row.size - 1)];
    }

    template <class Body>
    TORCHEXT_DEVICE void follow_at_once(const Group& group, double from, const Body& body) const {
      constexpr int32_t kEach = kGroupArcs<false>;
      const int32_t count = group.end - group.begin;
      int32_t pdfs[kEach];
      int32_t targets[kEach];
      double scores[kEach];
      const auto each = [](const auto& step) {
        TORCHEXT_UNROLL
        for (int32_t i = 0; i < kEach; ++i) step(i);
      };
      const auto at = [&](const auto* values, int32_t i) {
        return i == 0 || i < count ? (values + group.begin)[i] : 0;
      };
      each([&](int32_t i) { pdfs[i] = at(graph.pdfs, i); });
      each([&](int32_t i) { targets[i] = at(graph.targets, i); });
      if (!graph.scores.wide && scale > 0) {
        each([&](int32_t i) {
          scores[i] = product(at(static_cast<const float*>(graph.scores.data), i), scale);
        });
      } else {
        each([&](int32_t i) { scores[i] = times(graph.scores[group.begin + smaller(i, count - 1)], scale); });
      }
      if (word_penalty != 0)
        each([&](int32_t i) { scores[i] += at(graph.words, i) != 0 ? word_penalty : 0; });
      each([&](int32_t i) { scores[i] = (from + scores[i]) + frame_score(pdfs[i]); });
      each([&](int32_t i) {
        if (i == 0 || i < count) body(group, group.begin + i, targets[i], scores[i]);
      });
    }
  };

  int32_t groups_ = 0;
  int32_t wides_ = 0;
  int32_t turn_ = 0;
};

}  // namespace torchext::decode
