// Rounds of aligning the open items' paths with their transcripts, and of voting in each slot.
#include "core/errors.h"
#include "lattice/mbr/table.h"

namespace torchext::lattice {
namespace {

// Rows are whole up to so many columns. Longer ones start as windows, which double until they do.
constexpr int32_t kMostWholeColumns = 512;
constexpr int32_t kFirstWindow = 128;
constexpr int64_t kMostCells = int64_t{1} << 32;
// Where Kaldi stops too.
constexpr int32_t kMostRounds = 100;

Array<const double> find_shares(Workspace& work, const Skeleton& skeleton) {
  const Array<double> shares = work.scratch<double>(skeleton.nodes.size);
  Workspace passing = work.nested();
  const Array<double> sums = passing.scratch<double>(skeleton.nodes.size);
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        skeleton.each_level(item, kForward, [&](const Range& nodes) {
          share_among_members(nodes, [&](int32_t index) {
            const Node node = skeleton.nodes.data[index];
            const double first = sums[node.first.node] + node.first.score;
            const double second = sums.get(node.second.node, -kInfinity) + node.second.score;
            const double share = first_share(first, second);
            sums.set(index, log_sum(first, second));
            shares.set(index, std::isnan(share) ? 1 : share);
          });
        });
      },
      skeleton.items(), work.queue());
  return shares;
}

// Gives the open items their rows. Returns false if there are none.
bool plan_rows(Workspace& work, Round& round) {
  const Array<int64_t> ends = work.scratch<int64_t>(round.progress.size);
  const Array<Progress> progress = round.progress;
  const Lists items = round.items;
  const Lists item_nodes = round.skeleton.item_nodes;
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        Progress& own = progress.data[item];
        const int32_t columns = (2 * items[item].size()) + 2;
        const int32_t window = larger(own.width, int32_t{kFirstWindow});
        own.width = columns <= kMostWholeColumns ? columns : smaller(window, columns);
        ends.set(item, own.status == Progress::kDone ? 0 : int64_t{own.width} * item_nodes[item].size());
      },
      ends.size, work.queue());
  scan(work, ends);
  const int64_t cells = ends.size > 0 ? work.read(ends.data + ends.size - 1) : 0;
  require(cells <= kMostCells, "lattices: expected at most 2^32 pairs of a word or merge and a slot, got ",
          cells, ". Use fewer or smaller lattices");
  round.cell_ends = ends;
  round.cells = work.allocate<double>(cells);
  round.marks = work.allocate<uint8_t>(cells);
  return cells > 0;
}

void align(Workspace& work, const Round& round) {
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        if (round.progress[item].status == Progress::kDone) return;
        const Rows rows(round, item);
        round.skeleton.each_level(item, kForward, [&](const Range& nodes) {
          share_among_squads(nodes, [&](int32_t index) { rows.fill_costs(index); });
        });
        share_among_members({0, 1},
                            [&](int32_t) { round.expected_errors.set(item, rows.expected_errors()); });
        for (int64_t cell = round.cell_ends[item - 1] + crew_member(), end = round.cell_ends[item];
             cell < end; cell += int64_t{kSquads} * kLanes) {
          round.cells[cell] = 0;
        }
        sync_crew();
        share_among_members({0, 1}, [&](int32_t) { rows.start_flow(); });
        round.skeleton.each_level(item, kBackward, [&](const Range& nodes) {
          share_cells(nodes, rows.width, [&](int32_t index, int32_t i) { rows.pass_flow(index, i); });
        });
      },
      round.progress.size, work.queue());
}

// Over the whole batch, slots count from 0, item after item.
TORCHEXT_HD int64_t first_slot(const Lists& items, int32_t item) {
  return (2 * int64_t{items[item].begin}) + item;
}

struct Vote {
  double flow = 0;
  double frames = 0;  // times the flow

  TORCHEXT_HD Vote operator+(const Vote& other) const { return {flow + other.flow, frames + other.frames}; }
};

// A key has a slot as its upper half, and a word as its lower. They rise.
struct Ballot {
  Array<uint64_t> keys;
  Array<Vote> votes;

  TORCHEXT_HD int32_t first_of(uint64_t slot) const {
    int32_t low = 0;
    for (int32_t high = keys.size; low < high;) {
      const int32_t middle = low + ((high - low) / 2);
      if (keys[middle] >> 32U < slot) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // The slot's likeliest word or none, if that is likelier than what it `holds`, and `may_change`.
  TORCHEXT_HD RatedWord count(uint64_t slot, int32_t holds, bool may_change) const {
    RatedWord held{.word = holds};
    RatedWord best;
    double none = 1;
    for (int32_t at = first_of(slot), end = first_of(slot + 1); at < end; ++at) {
      const auto [flow, frames] = votes[at];
      const RatedWord rated{flow / kWholeFlow, static_cast<int32_t>(keys[at]),
                            static_cast<int32_t>(std::floor((frames / flow) + 0.5))};
      none -= rated.confidence;
      if (rated.word == holds) held = rated;
      if (rated.confidence >= best.confidence - kTie) best = rated;
    }
    if (holds == 0) held.confidence = none;
    if (none > best.confidence + kTie) best = {.confidence = none};
    return may_change && best.confidence > held.confidence + kTie ? best : held;
  }
};

// visit(item, slot, flow), if the node is a word of an item whose round counts.
template <class Visit>
TORCHEXT_DEVICE void each_vote(const Round& round, int32_t index, const Visit& visit) {
  const Node& node = round.skeleton.nodes.data[index];
  if (node.is_start() || node.is_merge()) return;
  const int32_t item = round.skeleton.item_nodes.find(index);
  if (round.progress[item].status != Progress::kOpen) return;
  Rows(round, item).each_filling(index, [&](int32_t slot, double flow) {
    visit(item, first_slot(round.items, item) + slot - 1, flow);
  });
}

// The sum of the votes for each distinct key.
Ballot add_up(Workspace& work, const Sorted<uint64_t>& sorted, Array<const Vote> votes) {
  const Array<bool> is_last = work.scratch<bool>(votes.size);
  for_each(
      TORCHEXT_LAMBDA(int32_t at) {
        is_last.set(at, at + 1 == votes.size || sorted.keys[at] != sorted.keys[at + 1]);
      },
      votes.size, work.queue());
  const Array<const int32_t> lasts = compact(work, is_last).old_of_new;
  const Ballot ballot{work.scratch<uint64_t>(lasts.size), work.scratch<Vote>(lasts.size)};
  sum_lists(
      TORCHEXT_LAMBDA(int32_t run) { return Range{lasts.get(run - 1, -1) + 1, lasts[run] + 1}; },
      TORCHEXT_LAMBDA(int32_t at) { return votes[sorted.values.get(at, -1)]; },
      TORCHEXT_LAMBDA(int32_t run, const Vote& sum) {
        ballot.keys.set(run, sorted.keys[lasts[run]]);
        ballot.votes.set(run, sum);
      },
      lasts.size, work.queue());
  return ballot;
}

Ballot collect_votes(Workspace& work, const Batch& batch, const Round& round, int32_t slots) {
  const Array<int32_t> counts = work.scratch<int32_t>(round.skeleton.nodes.size);
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        int32_t count = 0;
        each_vote(round, index, [&](int32_t, int64_t, double) { ++count; });
        counts.set(index, count);
      },
      counts.size, work.queue());
  const Lists lists = lists_of(work, counts);
  const Array<uint64_t> keys = work.scratch<uint64_t>(lists.total);
  const Array<Vote> votes = work.scratch<Vote>(lists.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        if (lists[index].size() == 0) return;
        int32_t at = lists[index].begin;
        const Link link = round.skeleton.nodes.data[index].first;
        each_vote(round, index, [&](int32_t item, int64_t slot, double flow) {
          const Lattice lattice(batch, item);
          const auto edge =
              static_cast<int32_t>(static_cast<uint32_t>(link.edge) - lattice.rows(kEdges).begin);
          keys.set(at, (static_cast<uint64_t>(slot) << 32U) | static_cast<uint32_t>(link.word));
          const int32_t frame = clamped(lattice[kStateFrame][lattice[kSource][edge]], 0, INT32_MAX - 1);
          votes.set(at++, {flow, flow * frame});
        });
      },
      counts.size, work.queue());
  return add_up(work, stable_sort(work, Array<const uint64_t>(keys), 32 + bits_for(slots)), votes);
}

// Replaces the transcripts with ones from `work`.
void vote(Workspace& work, const Batch& batch, Round& next, bool improve) {
  const Round round = next;
  Workspace passing = work.nested();
  const int32_t items = round.progress.size;
  const Array<RatedWord> slots = passing.scratch<RatedWord>((2 * int64_t{round.words.size}) + items);
  const Ballot ballot = collect_votes(passing, batch, round, slots.size);
  const Array<int32_t> slot_ends = passing.scratch<int32_t>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) { slot_ends.set(item, (2 * round.items[item].end) + item + 1); }, items,
      work.queue());
  const Lists item_slots{slot_ends, slots.size};
  const Array<int32_t> filled = passing.scratch<int32_t>(slots.size);
  const Array<int32_t> changed = passing.filled<int32_t>(items, 0);
  for_each(
      TORCHEXT_LAMBDA(int32_t slot) {
        const int32_t item = item_slots.find(slot);
        const int32_t own = slot - item_slots[item].begin;
        const RatedWord held = round.words[own % 2 == 1 ? round.items[item].begin + (own / 2) : -1];
        const Progress progress = round.progress[item];
        const RatedWord taken = progress.status == Progress::kOpen
                                    ? ballot.count(slot, held.word, improve && progress.rounds < kMostRounds)
                                    : held;
        if (taken.word != held.word) atomic_max(changed.data + item, 1);
        slots.set(slot, taken);
        filled.set(slot, taken.word != 0 || (!improve && own % 2 == 1) ? 1 : 0);
      },
      slots.size, work.queue());
  const Lists places = lists_of(passing, filled);
  require(places.total <= kMostTranscriptWords,
          "lattices: expected fewer than 2^26 words in all transcripts");
  const Array<RatedWord> words = work.scratch<RatedWord>(places.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t slot) {
        if (places[slot].size() > 0) words.set(places[slot].begin, slots[slot]);
      },
      slots.size, work.queue());
  const Array<int32_t> ends = work.scratch<int32_t>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        ends.set(item, filled[item_slots[item].end - 1]);
        Progress& own = round.progress.data[item];
        if (own.status == Progress::kTooNarrow) {
          own = {Progress::kOpen, 2 * own.width, own.rounds};
        } else if (changed[item] != 0) {
          ++own.rounds;
        } else {
          own.status = Progress::kDone;
        }
      },
      items, work.queue());
  work.release(round.words.data);
  work.release(round.items.ends.data);
  next.items = {ends, words.size};
  next.words = words;
}

Round first_round(Workspace& work, const Skeleton& skeleton, const Indices& given, const Indices& lengths) {
  const int32_t items = skeleton.items();
  const Array<Progress> progress = work.scratch<Progress>(items);
  const Array<double> errors = work.scratch<double>(items);
  const Array<int32_t> ends = work.scratch<int32_t>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const int64_t most = smaller<int64_t>(given.sizes[1], int64_t{kMostTranscriptWords} + 1);
        ends.set(item, static_cast<int32_t>(clamped<int64_t>(lengths(item), 0, most)));
        progress.set(item, {skeleton.has_path(item) ? Progress::kOpen : Progress::kDone});
        errors.set(item, skeleton.is_nan(item) ? kNaN : ends[item]);
      },
      items, work.queue());
  const Lists lists = lists_of(work, ends);
  require(lists.total <= kMostTranscriptWords, "lattices: expected fewer than 2^26 words in all transcripts");
  const Array<RatedWord> words = work.scratch<RatedWord>(lists.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t at) {
        const int32_t item = lists.find(at);
        words.set(at, {skeleton.is_nan(item) ? kNaN : 0.0,
                       static_cast<int32_t>(given(item, at - lists[item].begin))});
      },
      words.size, work.queue());
  return {skeleton, find_shares(work, skeleton),
          lists,    words,
          progress, errors,
          {},       work.scratch<Window>(skeleton.nodes.size)};
}

}  // namespace

Transcripts minimize_risk(Workspace& work, const Batch& batch, const Skeleton& skeleton, const Indices& words,
                          const Indices& lengths, bool improve) {
  Round round = first_round(work, skeleton, words, lengths);
  for (;;) {
    Workspace passing = work.nested();
    if (!plan_rows(passing, round)) break;
    align(passing, round);
    vote(work, batch, round, improve);
  }
  int32_t longest = 0;
  int32_t begin = 0;
  for (const int32_t end : work.read(round.items.ends)) {
    longest = larger(longest, end - begin);
    begin = end;
  }
  return {round.items, round.words, round.expected_errors, longest};
}

void write_transcripts(Workspace& work, const Transcripts& found, const TranscriptResults& out) {
  const int32_t items = found.expected_errors.size;
  for_each(
      TORCHEXT_LAMBDA(int64_t index) {
        const auto item = static_cast<int32_t>(index / (out.width + 1));
        const int64_t place = index % (out.width + 1);
        const Range own = found.items[item];
        if (place == out.width) {
          out.word_lengths[item] = own.size();
          out.expected_errors.set(item, found.expected_errors[item]);
          return;
        }
        const RatedWord word = found.words[place < own.size() ? own.begin + static_cast<int32_t>(place) : -1];
        out.words[index - item] = word.word;
        out.confidences.set(index - item, word.confidence);
        out.word_frames[index - item] = word.frame;
      },
      items * (out.width + 1), work.queue());
}

}  // namespace torchext::lattice
