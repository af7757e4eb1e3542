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
#include "decode/search/arcs.h"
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
  int32_t listed, kept, gathered, emitted, unsure;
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
  TORCHEXT_DEVICE int32_t next(int32_t slot) const { return slot + 1 == size ? 0 : slot + 1; }
  // Many of the entries share a state, so a table is seldom so full.
  TORCHEXT_DEVICE bool holds(int32_t entries) const { return entries <= size - (size / 8); }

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

  // An empty table that holds so many entries, and many more if there is room. It needs a barrier before it
  // and after it.
  TORCHEXT_DEVICE void clear_table(int32_t entries) {
    const bool near = Table{nullptr, kQuad * common_.near.slots.size}.holds(entries + 1);
    const Array<Quad<int32_t>> room = near ? common_.near.slots : common_.far.slots;
    const int32_t quads = smaller(entries + 1, room.size);
    table_ = {reinterpret_cast<int32_t*>(room.data), kQuad * quads};
    share(0, quads, [&](int32_t quad) { room.data[quad] = {{-1, -1, -1, -1}}; });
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
    plan<kFrameless>(entry, state, job_.graph.leaving(state, kFrameless));
  }

  template <bool kFrameless>
  TORCHEXT_DEVICE void plan(int32_t entry, int32_t state, Range arcs) {
    if (arcs.size() == 0) return;
    const int32_t count = groups_in<kFrameless>(arcs.begin, arcs.end);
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
    for (int32_t i = 0; i < count; ++i) {
      groups[first + i] = {entry, state, group_begin<kFrameless>(arcs.begin, i), arcs.end};
    }
  }

  TORCHEXT_DEVICE bool end_plan() {
    groups_ = common_.groups[turn_];
    wides_ = smaller(common_.wides[turn_], kMostWide);
    const int32_t previous = turn_ == 0 ? 2 : turn_ - 1;
    if (leads()) common_.groups[previous] = common_.wides[previous] = 0;
    turn_ = turn_ == 2 ? 0 : turn_ + 1;
    return static_cast<uint32_t>(groups_) <= static_cast<uint32_t>(common_.far.groups.size) ||
           stop(Status::kCandidatesFull, groups_);
  }

  TORCHEXT_DEVICE bool planned_any() const { return groups_ + wides_ > 0; }

  TORCHEXT_DEVICE bool fits(int32_t count) {
    return static_cast<uint32_t>(count) <= static_cast<uint32_t>(common_.far.candidates.size) ||
           stop(Status::kCandidatesFull, count);
  }

  // Calls body(arcs, group, the entry's score). Like the next, it does not end with a barrier.
  template <bool kFrameless, class List, class Body>
  TORCHEXT_DEVICE void walk_groups(const List& list, const Body& body) {
    const auto groups = tiered(&Buffers::groups);
    const Arcs<std::conditional_t<kAlone, Graph, const Graph&>> arcs{
        job_.graph, job_.options.graph_scale, job_.options.word_penalty, common_.far.row};
    int32_t count = groups_;
    TORCHEXT_NO_UNROLL
    for (int32_t wide = -1;;) {
      share(0, count, [&](int32_t index) {
        Group group = wide < 0 ? groups[index] : common_.wide[wide];
        if (wide >= 0) group.begin = group_begin<kFrameless>(group.begin, index);
        body(arcs, group, list[group.entry].score);
      });
      if (++wide == wides_) return;
      count = groups_in<kFrameless>(common_.wide[wide].begin, common_.wide[wide].end);
    }
  }

  // Calls body(group, arc, target, score), where the score is (the entry's + the arc's) + the frame's. It may
  // add other arcs, with the score -inf.
  template <bool kFrameless, class List, class Body>
  TORCHEXT_DEVICE void walk(const List& list, const Body& body) {
    walk_groups<kFrameless>(list, [&](const auto& arcs, const Group& group, double from) {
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
        const Steps steps = arcs.follow(group, from);
        for_quad(
            [&](int32_t i) { body(group, quad_of(group.begin) + i, steps.targets[i], steps.scores[i]); });
      }
    });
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
  // Few states have two frameless arcs.
  template <bool kFrameless>
  TORCHEXT_DEVICE static int32_t groups_in(int32_t begin, int32_t end) {
    return kAlone       ? 1
           : kFrameless ? end - begin
                        : static_cast<int32_t>(static_cast<uint32_t>(end - 1 - quad_of(begin)) / kQuad) + 1;
  }

  template <bool kFrameless>
  TORCHEXT_DEVICE static int32_t group_begin(int32_t begin, int32_t index) {
    return kFrameless ? begin + index : larger(begin, quad_of(begin) + (index * kQuad));
  }

  int32_t groups_ = 0;
  int32_t wides_ = 0;
  int32_t turn_ = 0;
};

}  // namespace torchext::decode
