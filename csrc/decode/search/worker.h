// What the forward and the backward pass share: a worker's memory, its hash table, and the walk along arcs.
//
// Both devices run this code. A Crew is the threads of one worker:
//
//   kAlone, kCandidates, kTokens   whether it is one thread; how much it keeps in fast memory
//   member(), size()
//   sync(), any(b), largest(x), scan(n)   barriers; all members get a reduction's result
//   add(p, n), swap_if(p, old, new), lower(p, x), peek(p)   atomic among its members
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
constexpr int32_t kFew = 32;
// A thread takes this many of a state's arcs at once, so that their loads overlap.
constexpr int32_t kArcsAtOnce = 4;

struct Scanned {
  int32_t before;
  int32_t total;
};

// Never fused with an addition, which would round differently on the two devices. -inf stays impossible.
TORCHEXT_DEVICE double times(double value, double scale) {
#ifdef __CUDA_ARCH__
  const double product = __dmul_rn(value, scale);
#elif defined(__x86_64__) && !defined(__FMA__)
  const double product = value * scale;
#else
  const volatile double product = value * scale;
#endif
  return value == -kInfinity ? value : product;
}

// An array whose first entries lie in shared memory, which is enough for most frames.
template <class T, int32_t kNear>
struct Tiered {
  T near[kNear > 0 ? kNear : 1];
  T* far;

  TORCHEXT_DEVICE T& operator[](int32_t index) { return (kNear > 0 && index < kNear ? near : far)[index]; }
};

// What a crew's members have in common. On the GPU it lies in shared memory.
template <class Crew>
struct Common {
  Tiered<Candidate, Crew::kCandidates> candidates;
  Tiered<Token, Crew::kTokens> active;
  Tiered<Token, Crew::kTokens / 4> later;
  Buffers buffers;
  Task task;
  Array<int32_t> near_slots;
  int32_t bins[kBins];
  // The lengths of lists that members append to.
  int32_t listed, kept, gathered, emitted;
  int32_t few[kFew];
  int32_t chosen;
  Stored step;
  // Each member's arcs in `follow`, and where its share of the work begins.
  int32_t arc_begins[Crew::kMostMembers], arc_ends[Crew::kMostMembers], first_groups[Crew::kMostMembers];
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
  TORCHEXT_DEVICE int32_t find(List& list, int32_t state) const {
    for (int32_t slot = first(state);; slot = next(slot)) {
      const int32_t entry = slots[slot];
      if (entry < 0 || list[entry].state == state) return entry;
    }
  }
};

template <class Crew>
class Worker {
 protected:
  TORCHEXT_DEVICE Worker(Crew crew, Common<Crew>& common, const Job& job)
      : crew_(crew), common_(common), job_(job) {}

  template <class Body>
  TORCHEXT_DEVICE void share(int32_t begin, int32_t end, const Body& body) const {
    TORCHEXT_NO_UNROLL
    for (int32_t index = begin + crew_.member(); index < end; index += crew_.size()) body(index);
  }

  TORCHEXT_DEVICE bool leads() const { return crew_.member() == 0; }
  TORCHEXT_DEVICE int32_t sum(int32_t count) { return crew_.scan(count).total; }

  // Always false. Members agree on the arguments.
  TORCHEXT_DEVICE bool stop(Status status, int32_t count = 0) {
    status_ = status;
    count_ = count;
    return false;
  }

  // Scales a frame's scores into the row, and gives the largest that is finite, or kLowest.
  TORCHEXT_DEVICE double load_row(int32_t frame) {
    double top = kLowest;
    double* row = common_.buffers.row;
    const int32_t item = common_.task.item;
    share(0, width(), [&](int32_t pdf) {
      const double score = times(job_.acoustics(item, frame, pdf), job_.options.acoustic_scale);
      row[pdf] = score;
      if (score < kInfinity) top = larger(top, score);
    });
    return crew_.largest(top);
  }

  // No arc adds more than this, besides its frame's score.
  TORCHEXT_DEVICE double heaviest_arc() const {
    const double scale = job_.options.graph_scale;
    return times(job_.graph.score_range[scale < 0 ? 0 : 1], scale) + larger(job_.options.word_penalty, 0.0);
  }

  // An empty table, at most half full with so many entries. It needs a barrier before it and after it.
  TORCHEXT_DEVICE void clear_table(int32_t entries) {
    table_.size = table_slots(smaller(entries, common_.buffers.candidates.size));
    table_.slots = table_.size <= common_.near_slots.size ? common_.near_slots.data : common_.buffers.slots;
    share(0, table_.size, [&](int32_t slot) { table_.slots[slot] = -1; });
  }

  // Calls body(entry, arc, score) for the arcs of one kind that leave the wanted entries of a list. The score
  // is (the entry's + the arc's) + the frame's. It does not end with a barrier.
  template <bool kFrameless, class List, class Wanted, class Body>
  TORCHEXT_DEVICE void follow(List& list, Range entries, const Wanted& wanted, const Body& body) {
    const double* row = common_.buffers.row;
    const auto arcs_of = [&](int32_t entry) {
      return wanted(list[entry]) ? job_.graph.leaving(list[entry].state, kFrameless) : Range{};
    };
    if constexpr (Crew::kAlone) {
      // Copies, which the body's stores cannot be thought to change.
      const Graph graph = job_.graph;
      const Options options = job_.options;
      const int32_t pdfs = width();
      for (int32_t entry = entries.begin; entry < entries.end; ++entry) {
        const Range arcs = arcs_of(entry);
        const double from = list[entry].score;
        for (int32_t arc = arcs.begin; arc < arcs.end; ++arc) {
          body(entry, arc, along<kFrameless>(graph, options, {row, pdfs}, from, arc));
        }
      }
    } else {
      const auto visit = [&](int32_t entry, int32_t first, int32_t end) {
        const double from = list[entry].score;
        double scores[kArcsAtOnce];
        TORCHEXT_UNROLL
        for (int32_t i = 0; i < kArcsAtOnce; ++i) {
          scores[i] = along<kFrameless>(job_.graph, job_.options, {row, width()}, from, smaller(first + i, end - 1));
        }
        TORCHEXT_UNROLL
        for (int32_t i = 0; i < kArcsAtOnce; ++i) {
          if (first + i < end) body(entry, first + i, scores[i]);
        }
      };
      for (int32_t tile = entries.begin; tile < entries.end; tile += crew_.size()) {
        const int32_t count = smaller(crew_.size(), entries.end - tile);
        share_arcs(tile, count, crew_.member() < count ? arcs_of(tile + crew_.member()) : Range{}, visit);
      }
    }
  }

  // Appends to the item's outputs. Beyond their end it only counts.
  TORCHEXT_DEVICE void emit(const Output& output) { common_.task.outputs.set(crew_.add(&common_.emitted, 1), output); }

  TORCHEXT_DEVICE int32_t width() const { return static_cast<int32_t>(job_.acoustics.scores.sizes[2]); }
  TORCHEXT_DEVICE Range& span_of(int32_t frame) const { return common_.task.spans[frame]; }

  Crew crew_;
  Common<Crew>& common_;
  const Job& job_;
  Table table_;
  int32_t active_ = 0;
  Status status_ = Status::kDone;
  int32_t count_ = 0;

 private:
  template <bool kFrameless>
  TORCHEXT_DEVICE static double along(const Graph& graph, const Options& options, Array<const double> row,
                                      double from, int32_t arc) {
    double weight = times(graph.scores[arc], options.graph_scale);
    if (options.word_penalty != 0 && graph.words[arc] != 0) weight += options.word_penalty;
    if constexpr (kFrameless) return from + weight;
    // The row is never empty, and only a damaged graph has a pdf beyond it.
    return (from + weight) + row.data[smaller<uint32_t>(graph.pdfs[arc], row.size - 1)];
  }

  // The first `count` members each bring the arcs of an entry, and all members visit equally many groups.
  template <class Visit>
  TORCHEXT_DEVICE void share_arcs(int32_t tile, int32_t count, Range own, const Visit& visit) {
    const int32_t member = crew_.member();
    const bool spread = crew_.any(own.size() > kArcsAtOnce);
    int32_t groups = own.size() > 0 ? member + 1 : 0;
    if (spread) {
      const Scanned scanned = crew_.scan((own.size() + kArcsAtOnce - 1) / kArcsAtOnce);
      common_.arc_begins[member] = own.begin;
      common_.arc_ends[member] = own.end;
      common_.first_groups[member] = scanned.before;
      groups = smaller<int32_t>(scanned.total, kMostArcs);
      crew_.sync();
    }
    share(0, groups, [&](int32_t group) {
      int32_t owner = member;
      if (spread) {
        owner = 0;
        for (int32_t left = count; left > 1;) {
          const int32_t half = left / 2;
          if (common_.first_groups[owner + half] <= group) owner += half;
          left -= half;
        }
        own = {common_.arc_begins[owner], common_.arc_ends[owner]};
        const uint32_t passed = static_cast<uint32_t>(group - common_.first_groups[owner]) * kArcsAtOnce;
        own.begin += static_cast<int32_t>(smaller<uint32_t>(passed, own.size()));
      }
      if (own.size() > 0) visit(tile + owner, own.begin, own.end);
    });
  }
};

}  // namespace torchext::decode
