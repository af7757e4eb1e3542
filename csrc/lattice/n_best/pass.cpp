// A squad makes a node's list. Histories are numbered by a trie, so no two are ever mistaken for each other.
#include "core/errors.h"
#include "lattice/n_best/n_best.h"
#include "lattice/skeleton/crew.h"

namespace torchext::lattice {
namespace {

// Lists start this short, and grow only for an item that has more sequences.
constexpr int32_t kFirstRoom = 128;
constexpr int32_t kGrowth = 4;
constexpr int64_t kMostCandidates = (int64_t{1} << 30) - 1;
// Hash tables have two keys for each candidate. A squad's own serves two lists.
constexpr int32_t kKeysEach = 2;
constexpr int32_t kSquadLists = 2 * kSquads;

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
    const uint64_t held = atomic_cas(table.data + slot, kNoKey, key);
    if (held == kNoKey || (held >> ignored) == (key >> ignored)) return slot;
  }
}

// A list at the far end of a link.
struct Arrivals {
  const Candidate* list = nullptr;
  int32_t size = 0;
  double link_score = 0;

  TORCHEXT_HD Arrivals(const Rankings& rankings, int32_t item, const Link& link) : link_score(link.score) {
    if (link.node < 0 || link.score == -kInfinity) return;
    list = rankings.list(item, link.node);
    size = rankings.sizes[link.node];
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

// Returns whether an item needs more room, which it then has for the next time.
bool fill_lists(Workspace& work, const Rankings& rankings) {
  Workspace passing = work.nested();
  uint64_t* keys = passing.filled<uint64_t>(int64_t{kKeysEach} * rankings.candidates.size, 0xff).data;
  int32_t* again = passing.filled<int32_t>(1, 0).data;
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const Skeleton& skeleton = rankings.skeleton;
        if (!skeleton.has_path(item)) return;
        const int32_t room = rankings.rooms[item];
        const Array<uint64_t> trie{keys + (kKeysEach * rankings.item_ends[item - 1]),
                                   kKeysEach * room * skeleton.item_nodes[item].size()};
        uint64_t* squad_keys = trie.data + trie.size + (int64_t{own_squad()} * 2 * kKeysEach * room);
        const auto fill = [&](int32_t index) {
          const Node node = skeleton.nodes.data[index];
          const Array<Candidate> out{rankings.list(item, index), room};
          const Arrivals first(rankings, item, node.first);
          int32_t size = node.is_start() ? 1 : first.size;
          if (node.is_merge()) {
            size = merge_lists(first, Arrivals(rankings, item, node.second), squad_keys, out);
          } else {
            for (int32_t rank = own_lane(); rank < first.size; rank += kLanes) {
              Candidate candidate = first.take(rank, 0);
              candidate.history = claim_slot(trie, key_of(candidate.history, node.first.word), 0);
              out.set(rank, candidate);
            }
          }
          if (own_lane() != 0) return;
          if (node.is_start()) out.set(0, {0, kNoWords, 0});
          rankings.sizes.set(index, size);
        };
        skeleton.each_level(item, kForward, [&](const Range& nodes) { share_among_squads(nodes, fill); });
        if (crew_member() == 0 && room < rankings.n && rankings.sizes[skeleton.ends[item].node] == room) {
          rankings.rooms.set(item,
                             static_cast<int32_t>(smaller<int64_t>(int64_t{room} * kGrowth, rankings.n)));
          atomic_max(again, 1);
        }
      },
      rankings.rooms.size, work.queue());
  return rankings.n > kFirstRoom && work.read(again) != 0;
}

// visit(link) along a hypothesis, from the end back. Returns its score.
template <class Visit>
TORCHEXT_DEVICE double walk_back(const Rankings& rankings, int32_t hypothesis, const Visit& visit) {
  const int32_t item = hypothesis / rankings.n;
  int32_t rank = hypothesis % rankings.n;
  if (rankings.skeleton.is_nan(item)) return kNaN;
  Link link = rankings.skeleton.ends[item];
  const Arrivals last(rankings, item, link);
  const double score = rank < last.size ? resolved(last.score(rank)) : -kInfinity;
  while (score > -kInfinity && link.node >= 0) {
    visit(link);
    const int32_t origin = rankings.list(item, link.node)[rank].origin;
    const Node& node = rankings.skeleton.nodes.data[link.node];
    link = origin % 2 == 0 ? node.first : node.second;
    rank = origin / 2;
  }
  return score;
}

}  // namespace

Rankings rank_sequences(Workspace& work, const Skeleton& skeleton, int32_t n) {
  const int32_t items = skeleton.items();
  const Array<int32_t> rooms = work.scratch<int32_t>(items);
  const Array<int64_t> ends = work.scratch<int64_t>(items);
  Rankings rankings{skeleton, n, rooms, ends, {}, work.scratch<int32_t>(skeleton.nodes.size)};
  if (items == 0) return rankings;
  const int32_t first_room = smaller(n, kFirstRoom);
  for_each(TORCHEXT_LAMBDA(int32_t item) { rooms.set(item, first_room); }, items, work.queue());
  const Lists item_nodes = skeleton.item_nodes;
  do {
    work.release(rankings.candidates.data);
    for_each(
        TORCHEXT_LAMBDA(int32_t item) {
          ends.set(item, (int64_t{item_nodes[item].size()} + kSquadLists) * rooms[item]);
        },
        items, work.queue());
    scan(work, ends);
    const int64_t total = work.read(ends.data + items - 1);
    require(total <= kMostCandidates, "n: expected lists of fewer than 2^30 entries over all states, got ",
            total, ". Use a smaller n, or fewer lattices in a batch");
    rankings.candidates = work.scratch<Candidate>(total);
  } while (fill_lists(work, rankings));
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
