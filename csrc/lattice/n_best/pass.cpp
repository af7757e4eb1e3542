// A squad makes a node's list. Histories are numbered by a trie, so no two are ever mistaken for each other.
//
// A full list, with its node's best way on, makes n distinct sequences. The worst of those is a floor under
// the answer, and a candidate that cannot reach it is dropped. So most lists are far shorter than n.
#include "core/errors.h"
#include "lattice/n_best/n_best.h"
#include "lattice/skeleton/crew.h"

namespace torchext::lattice {
namespace {

// An item's lists share its room, which starts with so many candidates and grows until they fit.
constexpr int64_t kFirstRoom = 1 << 16;
constexpr int64_t kFirstRoomEach = 4;
constexpr int64_t kGrowth = 4;
constexpr int64_t kMostCandidates = (int64_t{1} << 29) - 1;
// Hash tables have two keys for each candidate. A squad's own serves two lists.
constexpr int32_t kKeysEach = 2;
constexpr int32_t kSquadLists = 2 * kSquads;
// Far more than the rounding by which two sums of one path differ.
constexpr double kAbsoluteMargin = 1e-4;
constexpr double kRelativeMargin = 1e-10;

constexpr uint64_t kNoKey = ~uint64_t{0};
constexpr int32_t kNoWords = std::numeric_limits<int32_t>::max();

TORCHEXT_HD uint64_t key_of(int32_t high, int32_t low) {
  return (uint64_t{static_cast<uint32_t>(high)} << 32U) | static_cast<uint32_t>(low);
}

// The slot that holds a key which is equal but for its lowest `ignored` bits, or else a new one. The table
// must have room.
TORCHEXT_DEVICE int32_t claim_slot(Array<uint64_t> table, uint64_t key, unsigned ignored) {
  constexpr uint64_t kMixer = 0x9e3779b97f4a7c15;
  auto slot = static_cast<int32_t>(((((key >> ignored) * kMixer) >> 32U) * table.size) >> 32U);
  for (;; slot = slot + 1 < table.size ? slot + 1 : 0) {
    const uint64_t held = crew_cas(table.data + slot, kNoKey, key);
    if (held == kNoKey || (held >> ignored) == (key >> ignored)) return slot;
  }
}

// A list at the far end of a link.
struct Arrivals {
  const Candidate* list = nullptr;
  int32_t size = 0;
  double link_score = 0;

  // Of those that reach the floor.
  TORCHEXT_HD Arrivals(const Rankings& rankings, const Link& link, double floor) : link_score(link.score) {
    if (link.score == -kInfinity) return;
    const Range all = rankings.lists[link.node];
    list = rankings.candidates.data + all.begin;
    size = all.size();
    if (size == 0 || score(size - 1) >= floor) return;
    int32_t low = 0;
    for (--size; low < size;) {
      const int32_t middle = (low + size) / 2;
      if (score(middle) >= floor) {
        low = middle + 1;
      } else {
        size = middle;
      }
    }
  }

  TORCHEXT_HD double score(int32_t rank) const { return list[rank].score + link_score; }
  TORCHEXT_HD Candidate take(int32_t rank, int32_t side) const {
    return {score(rank), list[rank].history, (2 * rank) + side};
  }
};

// What comes at `place` when two lists are merged. The first wins a tie.
TORCHEXT_HD Candidate merged(const Arrivals& a, const Arrivals& b, int32_t place) {
  int32_t i = larger(place - b.size, 0);
  for (int32_t high = smaller(place, a.size); i < high;) {
    const int32_t middle = (i + high) / 2;
    if (a.score(middle) >= b.score(place - middle - 1)) {
      i = middle + 1;
    } else {
      high = middle;
    }
  }
  const int32_t j = place - i;
  return j == b.size || (i < a.size && a.score(i) >= b.score(j)) ? a.take(i, 0) : b.take(j, 1);
}

// Keeps the first of each history, and returns how many.
TORCHEXT_DEVICE int32_t merge_lists(const Arrivals& a, const Arrivals& b, uint64_t* keys,
                                    Array<Candidate> out) {
  const int32_t total = a.size + b.size;
  if (total == a.size || total == b.size) {
    for (int32_t rank = own_lane(); rank < total; rank += kLanes) out.set(rank, merged(a, b, rank));
    return total;
  }
  const Array<uint64_t> seen{keys, kKeysEach * total};
  for (int32_t slot = own_lane(); slot < seen.size; slot += kLanes) seen.data[slot] = kNoKey;
  sync_squad();
  int32_t kept = 0;
  for (int32_t base = 0; base < total && kept < out.size; base += kLanes) {
    const int32_t place = base + own_lane();
    Candidate candidate;
    int32_t slot = -1;
    if (place < total) {
      candidate = merged(a, b, place);
      slot = claim_slot(seen, key_of(candidate.history, place), 32);
      if constexpr (kLanes > 1) atomic_min(seen.data + slot, key_of(candidate.history, place));
    }
    sync_squad();
    const bool first = seen.get(slot, uint64_t{kNoKey}) == key_of(candidate.history, place);
    const int32_t rank = count_before(first, kept);
    if (first) out.set(rank, candidate);
    sync_squad();
  }
  return smaller(kept, out.size);
}

// By node: the best score from there to the end.
Array<const double> find_onward_scores(Workspace& work, const Skeleton& skeleton) {
  const Array<double> onward = work.scratch<double>(skeleton.nodes.size);
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const auto offer = [&](const Link& link, double rest) {
          if (link.node >= 0 && link.score + rest > -kInfinity)
            atomic_max(onward.data + link.node, link.score + rest);
        };
        share_among_members(skeleton.item_nodes[item], [&](int32_t index) { onward.set(index, -kInfinity); });
        share_among_members({0, 1}, [&](int32_t) { offer(skeleton.ends[item], 0); });
        skeleton.each_level(item, kBackward, [&](const Range& nodes) {
          share_among_members(nodes, [&](int32_t index) {
            const Node node = skeleton.nodes.data[index];
            const double rest = onward[index];
            offer(node.first, rest);
            offer(node.second, rest);
          });
        });
      },
      skeleton.items(), work.queue());
  return onward;
}

// What the squads of an item share.
struct Tally {
  double floor = -kInfinity;
  int64_t room = 0;
  int64_t used = 0;  // more than the room once a list did not fit
};

class ListMaker {
 public:
  // `keys` has 2 * kKeysEach for each candidate: the trie, and then the squads' tables.
  TORCHEXT_DEVICE ListMaker(const Rankings& rankings, Tally* tally, int32_t first, uint64_t* keys)
      : rankings_(&rankings),
        tally_(tally),
        first_(first),
        room_(static_cast<int32_t>(tally->room)),
        longest_(smaller(rankings.n, room_ / kSquadLists)),
        trie_{keys + (int64_t{first} * 2 * kKeysEach), kKeysEach * room_},
        squad_keys_(trie_.data + trie_.size + (int64_t{own_squad()} * 2 * kKeysEach * longest_)) {}

  // By a squad.
  TORCHEXT_DEVICE void fill(int32_t index, double onward) const {
    const Node node = rankings_->skeleton.nodes.data[index];
    const double floor = of_first_lane(tally_->floor);
    const double margin = kAbsoluteMargin + (kRelativeMargin * (std::fabs(floor) + std::fabs(onward)));
    const double least = onward == -kInfinity ? kInfinity : floor - onward - margin;
    const Arrivals a(*rankings_, node.first, least);
    const Arrivals b(*rankings_, node.second, least);
    const Range own = reserve(node.is_start() ? 1 : smaller(a.size + b.size, rankings_->n));
    const Array<Candidate> out{rankings_->candidates.data + own.begin, own.size()};
    int32_t size = out.size;
    if (node.is_start()) {
      if (own_lane() == 0) out.set(0, {0, kNoWords, 0});
    } else if (node.is_merge() && size > 0) {
      size = merge_lists(a, b, squad_keys_, out);
    } else {
      for (int32_t rank = own_lane(); rank < size; rank += kLanes) {
        Candidate candidate = a.take(rank, 0);
        candidate.history = claim_slot(trie_, key_of(candidate.history, node.first.word), 0);
        out.set(rank, candidate);
      }
    }
    sync_squad();
    if (own_lane() != 0) return;
    rankings_->lists.set(index, {own.begin, own.begin + size});
    if (size < rankings_->n) return;
    if (const double worst = out[size - 1].score + onward; worst > floor) atomic_max(&tally_->floor, worst);
  }

 private:
  // Empty if there is no room.
  TORCHEXT_DEVICE Range reserve(int32_t size) const {
    if (size == 0) return {};
    const int64_t wanted = size <= longest_ ? size : int64_t{room_} + 1;
    const int64_t used = of_first_lane(own_lane() == 0 ? crew_add(&tally_->used, wanted) : 0);
    if (used + wanted > room_) return {};
    const auto begin = static_cast<int32_t>(first_ + used);
    return {begin, begin + size};
  }

  const Rankings* rankings_;
  Tally* tally_;
  int32_t first_;
  int32_t room_;
  int32_t longest_;  // that the squads' tables allow
  Array<uint64_t> trie_;
  uint64_t* squad_keys_;
};

// Returns whether all items had room. `ends` are those of their rooms.
bool fill_lists(Workspace& work, const Rankings& rankings, Array<const double> onward, Array<Tally> tallies,
                Array<const int64_t> ends) {
  Workspace passing = work.nested();
  uint64_t* keys = passing.filled<uint64_t>(int64_t{2} * kKeysEach * rankings.candidates.size, 0xff).data;
  int32_t* cramped = passing.filled<int32_t>(1, 0).data;
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const ListMaker maker(rankings, tallies.data + item, static_cast<int32_t>(ends[item - 1]), keys);
        rankings.skeleton.each_level(item, kForward, [&](const Range& nodes) {
          share_among_squads(nodes, [&](int32_t index) { maker.fill(index, onward[index]); });
        });
        if (crew_member() == 0 && tallies[item].used > tallies[item].room) atomic_max(cramped, 1);
      },
      tallies.size, work.queue());
  return work.read(cramped) == 0;
}

// visit(link) along a hypothesis, from the end back. Returns its score.
template <class Visit>
TORCHEXT_DEVICE double walk_back(const Rankings& rankings, int32_t hypothesis, const Visit& visit) {
  const int32_t item = hypothesis / rankings.n;
  int32_t rank = hypothesis % rankings.n;
  if (rankings.skeleton.is_nan(item)) return kNaN;
  Link link = rankings.skeleton.ends[item];
  const Arrivals last(rankings, link, -kInfinity);
  const double score = rank < last.size ? resolved(last.score(rank)) : -kInfinity;
  while (score > -kInfinity && link.node >= 0) {
    visit(link);
    const int32_t origin = rankings.candidates[rankings.lists[link.node].begin + rank].origin;
    const Node& node = rankings.skeleton.nodes.data[link.node];
    link = origin % 2 == 0 ? node.first : node.second;
    rank = origin / 2;
  }
  return score;
}

}  // namespace

Rankings rank_sequences(Workspace& work, const Skeleton& skeleton, int32_t n) {
  Rankings rankings{skeleton, n, {}, work.scratch<Range>(skeleton.nodes.size)};
  const int32_t items = skeleton.items();
  if (items == 0) return rankings;
  Workspace passing = work.nested();
  const Array<const double> onward = find_onward_scores(passing, skeleton);
  const Array<Tally> tallies = passing.filled<Tally>(items, 0);
  const Array<int64_t> ends = passing.scratch<int64_t>(items);
  const Lists item_nodes = skeleton.item_nodes;
  do {
    work.release(rankings.candidates.data);
    for_each(
        TORCHEXT_LAMBDA(int32_t item) {
          const int64_t nodes = item_nodes[item].size();
          const Tally last = tallies[item];
          const int64_t needed = last.used > last.room ? kGrowth * last.room : last.room;
          const int64_t room = larger(needed, kFirstRoom + (kFirstRoomEach * nodes));
          tallies.set(item, {.room = smaller(room, (nodes + kSquadLists) * n)});
          ends.set(item, tallies[item].room);
        },
        items, work.queue());
    scan(passing, ends);
    const int64_t total = work.read(ends.data + items - 1);
    require(total <= kMostCandidates, "n: expected lists of fewer than 2^29 entries over all states, got ",
            total, ". Use a smaller n, or fewer lattices in a batch");
    rankings.candidates = work.scratch<Candidate>(total);
  } while (!fill_lists(work, rankings, onward, tallies, ends));
  return rankings;
}

HypothesisSizes measure_hypotheses(Workspace& work, const Rankings& rankings, bool want_paths,
                                   const Hypotheses& out) {
  int32_t* most_words = work.filled<int32_t>(1, 0).data;
  for_each_task(
      TORCHEXT_LAMBDA(int32_t hypothesis) {
        int32_t words = 0;
        int32_t edges = 0;
        out.scores.set(hypothesis, walk_back(rankings, hypothesis, [&](const Link& link) {
                         words += link.word != 0 ? 1 : 0;
                         edges = SaturatingAdd{}(edges, link.edges);
                       }));
        out.word_lengths.set(hypothesis, words);
        out.path_ends.set(hypothesis, want_paths ? edges : 0);
        if (words > 0) atomic_max(most_words, words);
      },
      out.scores.size, work.queue());
  return {work.read(most_words), want_paths ? lists_of(work, out.path_ends).total : 0};
}

void trace_hypotheses(Workspace& work, const Rankings& rankings, const Hypotheses& measured, int64_t* words,
                      int32_t most_words, Array<int32_t> path_edges) {
  for_each_task(
      TORCHEXT_LAMBDA(int32_t hypothesis) {
        int64_t word = (int64_t{hypothesis} * most_words) + measured.word_lengths[hypothesis];
        int32_t place = measured.path_ends[hypothesis];
        walk_back(rankings, hypothesis, [&](const Link& link) {
          if (link.word != 0) words[--word] = link.word;
          if (path_edges.size == 0) return;
          rankings.skeleton.each_edge(link, [&](int32_t edge) { path_edges.set(--place, edge); });
        });
      },
      measured.scores.size, work.queue());
}

void spread_to_paths(Workspace& work, const Batch& batch, const Reals& grad, const Reals& scores,
                     const Lists& paths, Array<const int32_t> path_edges, Array<double> sums) {
  const Lists item_edges = batch.rows(kEdges);
  const auto n = static_cast<int32_t>(grad.sizes[1]);
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        if (n > 0 && std::isnan(scores(item, 0))) {
          share_among_members(item_edges[item], [&](int32_t edge) { sums.set(edge, double{kNaN}); });
        }
        for (int32_t rank = 0; rank < n && scores(item, rank) > -kInfinity; ++rank) {
          share_among_members(paths[(item * n) + rank], [&](int32_t place) {
            sums.set(path_edges[place], sums[path_edges[place]] + grad(item, rank));
          });
        }
      },
      batch.items, work.queue());
}

}  // namespace torchext::lattice
