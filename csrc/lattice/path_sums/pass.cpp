// A cell is a node, a sequence, and how many of its words lie behind. Few of those are on any path, so two
// cheap sweeps first bound the positions of each node and sequence, and only that span gets cells.
#include "lattice/path_sums/path_sums.h"
#include "lattice/skeleton/crew.h"

namespace torchext::lattice {
namespace {

// A word trims at most so many positions off each end of a span. More would only be slower.
constexpr int32_t kMostTrimmed = 16;

struct Trellis : Sequences {
  Skeleton skeleton;
  Array<int32_t> counts;     // of each item's sequences
  Array<int32_t> item_ends;  // of its pairs of a node and a sequence
  Array<Range> spans;        // by pair
  Array<int32_t> cell_ends;  // likewise
  Array<double> sums;        // by cell: over the paths from the start
};

// One item's part of it.
class Pairs {
 public:
  TORCHEXT_HD Pairs(const Trellis& trellis, int32_t item)
      : count(trellis.counts[item]),
        end(trellis.skeleton.ends[item]),
        trellis_(&trellis),
        item_(item),
        first_pair_(trellis.item_ends[item - 1]),
        first_node_(trellis.skeleton.item_nodes[item].begin) {}

  TORCHEXT_HD int32_t operator()(int32_t node, int32_t sequence) const {
    return node < 0 ? -1 : first_pair_ + ((node - first_node_) * count) + sequence;
  }
  TORCHEXT_HD int32_t length(int32_t sequence) const {
    return static_cast<int32_t>(trellis_->lengths(item_, sequence));
  }
  // Whether this word can lead to the position.
  TORCHEXT_HD bool fits(int32_t sequence, int32_t position, int32_t word) const {
    return trellis_->words(item_, sequence, position - 1) == word;
  }
  TORCHEXT_HD Range trimmed(Range span, int32_t sequence, int32_t word) const {
    for (int32_t step = 0; step < kMostTrimmed && span.size() > 0; ++step) {
      const bool low = fits(sequence, span.begin, word);
      const bool high = fits(sequence, span.end - 1, word);
      if (low && high) break;
      span = {span.begin + (low ? 0 : 1), span.end - (high ? 0 : 1)};
    }
    return span.size() > 0 ? span : Range{};
  }
  // -1 outside the span.
  TORCHEXT_HD int32_t cell(int32_t node, int32_t sequence, int32_t position) const {
    const int32_t pair = (*this)(node, sequence);
    const Range span = trellis_->spans[pair];
    return position >= span.begin && position < span.end ? trellis_->cell_ends[pair] - (span.end - position)
                                                         : -1;
  }
  TORCHEXT_HD double sum_over(const Link& link, int32_t sequence, int32_t position) const {
    return trellis_->sums.get(cell(link.node, sequence, position), -kInfinity) + link.score;
  }
  TORCHEXT_HD double total(int32_t sequence) const {
    return sequence < count ? resolved(sum_over(end, sequence, length(sequence))) : -kInfinity;
  }

  // visit(node's number, node, sequence), by the whole crew.
  template <class Visit>
  TORCHEXT_DEVICE void sweep(Direction direction, const Visit& visit) const {
    const Skeleton& skeleton = trellis_->skeleton;
    if (count == 0) return;
    skeleton.each_level(item_, direction, [&](const Range& nodes) {
      share_among_members({0, nodes.size() * count}, [&](int32_t pair) {
        const int32_t index = nodes.begin + (pair / count);
        visit(index, skeleton.nodes.data[index], pair % count);
      });
    });
  }

  int32_t count;
  Link end;

 private:
  const Trellis* trellis_;
  int32_t item_;
  int32_t first_pair_;
  int32_t first_node_;
};

TORCHEXT_HD Range hull(const Range& a, const Range& b) {
  if (a.size() == 0 || b.size() == 0) return a.size() == 0 ? b : a;
  return {smaller(a.begin, b.begin), larger(a.end, b.end)};
}

// Sets the spans, and their sizes in place of the cells' ends.
void find_spans(Workspace& work, const Trellis& trellis) {
  Workspace passing = work.nested();
  // The positions from which the end can be reached. As unsigned numbers, they begin late and end at 0.
  uint32_t* onward_begins = passing.filled<uint32_t>(trellis.spans.size, 0xff).data;
  int32_t* onward_ends = passing.filled<int32_t>(trellis.spans.size, 0).data;
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const Pairs pairs(trellis, item);
        pairs.sweep(kForward, [&](int32_t index, const Node& node, int32_t sequence) {
          Range span = node.is_start() ? Range{0, 1} : trellis.spans[pairs(node.first.node, sequence)];
          if (node.is_merge()) {
            span = hull(span, trellis.spans[pairs(node.second.node, sequence)]);
          } else if (!node.is_start()) {
            span = {span.begin + 1, smaller(span.end, pairs.length(sequence)) + 1};
            span = pairs.trimmed(span, sequence, node.first.word);
          }
          trellis.spans.set(pairs(index, sequence), span);
        });
        const auto lead_on = [&](const Link& link, int32_t sequence, const Range& span) {
          if (link.node < 0) return;
          atomic_min(onward_begins + pairs(link.node, sequence), span.begin);
          atomic_max(onward_ends + pairs(link.node, sequence), span.end);
        };
        share_among_members({0, pairs.count}, [&](int32_t sequence) {
          lead_on(pairs.end, sequence, {pairs.length(sequence), pairs.length(sequence) + 1});
        });
        pairs.sweep(kBackward, [&](int32_t index, const Node& node, int32_t sequence) {
          const int32_t pair = pairs(index, sequence);
          Range span{larger(trellis.spans[pair].begin, static_cast<int32_t>(onward_begins[pair])),
                     smaller(trellis.spans[pair].end, onward_ends[pair])};
          const int32_t words = node.is_start() || node.is_merge() ? 0 : 1;
          if (words > 0) span = pairs.trimmed(span, sequence, node.first.word);
          if (span.size() <= 0) span = {};
          trellis.spans.set(pair, span);
          trellis.cell_ends.set(pair, span.size());
          if (span.size() == 0) return;
          lead_on(node.first, sequence, {span.begin - words, span.end - words});
          lead_on(node.second, sequence, span);
        });
      },
      trellis.counts.size, work.queue());
}

void fill_sums(Workspace& work, const Trellis& trellis) {
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const Pairs pairs(trellis, item);
        pairs.sweep(kForward, [&](int32_t index, const Node& node, int32_t sequence) {
          const Range span = trellis.spans[pairs(index, sequence)];
          for (int32_t position = span.begin; position < span.end; ++position) {
            double sum = 0;
            if (node.is_merge()) {
              sum = log_sum(pairs.sum_over(node.first, sequence, position),
                            pairs.sum_over(node.second, sequence, position));
            } else if (!node.is_start()) {
              const bool fits = pairs.fits(sequence, position, node.first.word);
              sum = fits ? pairs.sum_over(node.first, sequence, position - 1) : -kInfinity;
            }
            trellis.sums.set(pairs.cell(index, sequence, position), sum);
          }
        });
      },
      trellis.counts.size, work.queue());
}

Trellis make_trellis(Workspace& work, const Skeleton& skeleton, const Sequences& sequences) {
  const Array<int32_t> counts = work.scratch<int32_t>(skeleton.items());
  const Array<int32_t> item_ends = work.scratch<int32_t>(skeleton.items());
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        int32_t count = 0;
        while (skeleton.has_path(item) && count < sequences.words.sizes[1] &&
               in_range(sequences.lengths(item, count), sequences.words.sizes[2] + 1)) {
          ++count;
        }
        counts.set(item, count);
        const int64_t pairs = int64_t{count} * skeleton.item_nodes[item].size();
        item_ends.set(item, static_cast<int32_t>(smaller<int64_t>(pairs, INT32_MAX)));
      },
      counts.size, work.queue());
  const int32_t pairs = lists_of(work, item_ends).total;
  Trellis trellis{
      sequences, skeleton, counts, item_ends, work.scratch<Range>(pairs), work.scratch<int32_t>(pairs), {}};
  find_spans(work, trellis);
  trellis.sums = work.scratch<double>(lists_of(work, trellis.cell_ends).total);
  fill_sums(work, trellis);
  return trellis;
}

}  // namespace

void sum_paths(Workspace& work, const Skeleton& skeleton, const Sequences& sequences, Array<double> sums) {
  const Trellis trellis = make_trellis(work, skeleton, sequences);
  const auto n = static_cast<int32_t>(sequences.words.sizes[1]);
  for_each(
      TORCHEXT_LAMBDA(int32_t index) {
        sums.set(index,
                 trellis.skeleton.is_nan(index / n) ? kNaN : Pairs(trellis, index / n).total(index % n));
      },
      sums.size, work.queue());
}

// The incoming gradients flow back, as shares of the sum of their sizes.
void differentiate_sums(Workspace& work, const Skeleton& skeleton, const Sequences& sequences,
                        const Reals& grad, const Lists& item_edges, Array<double> by_edge) {
  const Trellis trellis = make_trellis(work, skeleton, sequences);
  const Array<double> flows = work.filled<double>(trellis.sums.size, 0);
  const Array<double> link_flows = work.filled<double>(2 * int64_t{skeleton.nodes.size}, 0);
  for_each_crew(
      TORCHEXT_LAMBDA(int32_t item) {
        const Pairs pairs(trellis, item);
        const auto incoming = [&](int32_t sequence) {
          return pairs.total(sequence) > -kInfinity ? grad(item, sequence) : 0.0;
        };
        double whole = trellis.skeleton.is_nan(item) ? kNaN : 0.0;
        for (int32_t sequence = 0; sequence < pairs.count; ++sequence) whole += std::fabs(incoming(sequence));
        if (whole == 0 || !std::isfinite(whole)) {
          if (whole != 0)
            share_among_members(item_edges[item], [&](int32_t edge) { by_edge.set(edge, double{kNaN}); });
          return;
        }
        const auto send = [&](const Link& link, int32_t sequence, int32_t position, double flow) {
          const int32_t cell = pairs.cell(link.node, sequence, position);
          if (flow != 0 && cell >= 0) crew_add(flows.data + cell, flow);
        };
        const auto cover = [&](const Link& link, double flow) {
          if (flow == 0) return;
          trellis.skeleton.each_edge(link, [&](int32_t edge) {
            if (by_edge.has(edge)) atomic_add(by_edge.data + edge, flow);
          });
        };
        share_among_members({0, pairs.count}, [&](int32_t sequence) {
          const double flow = std::rint(incoming(sequence) / whole * kWholeFlow);
          send(pairs.end, sequence, pairs.length(sequence), flow);
          cover(pairs.end, flow);
        });
        pairs.sweep(kBackward, [&](int32_t index, const Node& node, int32_t sequence) {
          const Range span = trellis.spans[pairs(index, sequence)];
          for (int32_t position = span.begin; position < span.end; ++position) {
            const double flow = flows[pairs.cell(index, sequence, position)];
            if (flow == 0) continue;
            double first = flow;
            if (node.is_merge()) {
              first = std::rint(flow * first_share(pairs.sum_over(node.first, sequence, position),
                                                   pairs.sum_over(node.second, sequence, position)));
              send(node.second, sequence, position, flow - first);
              crew_add(link_flows.data + (2 * int64_t{index}) + 1, flow - first);
            }
            send(node.first, sequence, node.is_merge() ? position : position - 1, first);
            crew_add(link_flows.data + (2 * int64_t{index}), first);
          }
        });
        share_among_members(trellis.skeleton.item_nodes[item], [&](int32_t index) {
          cover(trellis.skeleton.nodes.data[index].first, link_flows[2 * index]);
          cover(trellis.skeleton.nodes.data[index].second, link_flows[(2 * index) + 1]);
        });
        share_among_members(item_edges[item],
                            [&](int32_t edge) { by_edge.set(edge, by_edge[edge] / kWholeFlow * whole); });
      },
      skeleton.items(), work.queue());
}

}  // namespace torchext::lattice
