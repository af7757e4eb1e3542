// A state's level comes from its frame, and from its depth: the longest chain of frameless edges that leads
// to it. So no topological sort is needed, and every step takes all states or edges at once.
#include "core/errors.h"
#include "lattice/build/build.h"
#include "lattice/passes.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

// The place of an edge's two ends among the batch's states, or -1.
TORCHEXT_HD Range ends_of(const FrameLattices& given, int32_t edge) {
  const Range own = given.item_states[given.item_edges.find(edge)];
  const auto place = [&](int32_t state) { return in_range(state, own.size()) ? own.begin + state : -1; };
  return {place(given.sources[edge]), place(given.targets[edge])};
}

// Lengthens chains until none grows, and looks at that only now and then.
Array<int32_t> find_depths(Workspace& work, const FrameLattices& given) {
  const Array<int32_t> depths = work.filled<int32_t>(given.item_states.total, 0);
  Workspace passing = work.nested();
  const Array<bool> frameless = passing.scratch<bool>(given.item_edges.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) { frameless.set(edge, given.pdfs[edge] < 0); }, frameless.size,
      work.queue());
  const Ints edges = compact(passing, frameless).old_of_new;
  const Array<Range> links = passing.scratch<Range>(edges.size);
  for_each(TORCHEXT_LAMBDA(int32_t i) { links.set(i, ends_of(given, edges[i])); }, links.size, work.queue());

  enum Progress : int8_t { kSettled, kGrown, kEndless };
  constexpr int kMostUnwatched = 64;
  for (int passes = kOnGpu ? 6 : 2; links.size > 0; passes = smaller(2 * passes, kMostUnwatched)) {
    int32_t* progress = passing.filled<int32_t>(passes, 0).data;
    for (int pass = 0; pass < passes; ++pass) {
      for_each(
          TORCHEXT_LAMBDA(int32_t i) {
            const auto [from, to] = links[i];
            if (from < 0 || to < 0) return;
            const int32_t depth = atomic_max(depths.data + from, 0) + 1;
            if (depth > links.size) {
              atomic_max(progress + pass, kEndless);
            } else if (atomic_max(depths.data + to, depth) < depth) {
              atomic_max(progress + pass, kGrown);
            }
          },
          links.size, work.queue());
    }
    const int32_t last = work.read(progress + passes - 1);
    require(last != kEndless, "the lattice has a cycle of frameless edges");
    if (last == kSettled) break;
    passing.release(progress);
  }
  return depths;
}

// An item has a stage for its start, one for each frame boundary, and one for its end.
constexpr int32_t kExtraStages = 3;

void plan_levels(Workspace& work, Draft& draft, const FrameLattices& given) {
  Workspace passing = work.nested();
  const Lists item_frames = draft.tables[kFrames];
  const int32_t items = item_frames.ends.size;
  const Array<int32_t> levels = find_depths(passing, given);
  const Array<int32_t> stages = passing.scratch<int32_t>(levels.size);
  const Array<int32_t> heights =
      passing.filled<int32_t>(item_frames.total + (int64_t{kExtraStages} * items), 0);
  for_each(
      TORCHEXT_LAMBDA(int32_t state) {
        const int32_t item = given.item_states.find(state);
        const Range own = given.item_states[item];
        const Range frames = item_frames[item];
        int32_t stage = 1 + clamped(given.state_frames[state], 0, frames.size());
        if (state == own.begin || state == own.end - 1) {
          stage = state == own.begin ? 0 : frames.size() + kExtraStages - 1;
          levels.set(state, 0);
        }
        stage += frames.begin + (kExtraStages * item);
        stages.set(state, own.size() < 2 ? -1 : stage);
        if (heights.has(stages[state])) atomic_max(heights.data + stage, levels[state] + 1);
      },
      levels.size, work.queue());
  const Lists stage_levels = lists_of(passing, heights);
  for_each(
      TORCHEXT_LAMBDA(int32_t state) {
        levels.set(state, stages[state] < 0 ? -1 : stage_levels[stages[state]].begin + levels[state]);
      },
      levels.size, work.queue());
  const Array<int32_t> item_ends = passing.scratch<int32_t>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        item_ends.set(item, heights[item_frames[item].end + (kExtraStages * (item + 1)) - 1]);
      },
      items, work.queue());
  plan_sweeps(work, draft, levels, {item_ends, stage_levels.total});
}

Draft make_draft(Workspace& work, const FrameLattices& given) {
  const int32_t items = given.item_states.ends.size;
  const Array<Facts> facts = work.scratch<Facts>(items);
  const Array<int32_t> lengths = work.scratch<int32_t>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const Range own = given.item_states[item];
        facts.set(item, {.flags = given.flags});
        // Every frame ends in a state.
        lengths.set(item, own.size() < 2 ? 0 : clamped(given.state_frames[own.end - 1], 0, own.size() - 1));
      },
      items, work.queue());
  Draft draft;
  draft.facts = facts;
  draft.tables[kStates] = given.item_states;
  draft.tables[kEdges] = given.item_edges;
  const Lists item_frames = draft.tables[kFrames] = lists_of(work, lengths);
  draft.set(kStateFrame, kStates, given.state_frames);
  draft.set(kSource, kEdges, given.sources);
  draft.set(kTarget, kEdges, given.targets);
  draft.set(kWord, kEdges, given.words);
  draft.set(kEdgeLabel, kEdges, given.labels);
  plan_levels(work, draft, given);

  const Array<int32_t> frames = work.scratch<int32_t>(given.item_edges.total);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const Range own = item_frames[given.item_edges.find(edge)];
        const int32_t t = given.state_frames.get(ends_of(given, edge).begin, -1);
        frames.set(edge, given.pdfs[edge] >= 0 && in_range(t, own.size()) ? own.begin + t : -1);
      },
      frames.size, work.queue());
  link_single_frames(work, draft, {frames, given.pdfs, given.phones});
  work.release(frames.data);
  set_scores(work, draft, kGraphScore, given.graph_scores);
  set_scores(work, draft, kStoredScore, given.acoustic_scores);
  return draft;
}

// The most words on a path are the best path's score, when a word scores 1 and nothing else scores.
Array<Weight> count_words(Workspace& work, const Batch& batch) {
  const Array<Arc> arcs = work.scratch<Arc>(2 * int64_t{batch.totals[kEdges]});
  for_tiles(
      batch, kEdges, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const ArcWriter backward(lattice, kBackward, arcs);
        const Column words = lattice[kWord];
        tile.each([&](int32_t edge) { backward.write(backward.place(edge), words[edge] != 0 ? 1 : 0, 0); });
      });
  const Array<Weight> nodes = work.scratch<Weight>(2 * int64_t{batch.totals[kStates]});
  sweep({batch, {arcs, {}}, nodes, SemiringKind::kTropical}, work.queue());
  return nodes;
}

}  // namespace

std::vector<Summary> build_records(Workspace& work, const FrameLattices& given,
                                   const std::function<uint32_t*(int64_t)>& allocate) {
  const int32_t items = given.item_states.ends.size;
  uint32_t* records = nullptr;
  const Array<int32_t> ends = work.filled<int32_t>(int64_t{kBatchTables} * items, 0);
  Batch batch{.ends = ends, .items = items, .slot_cells = {}, .holder_pieces = {}, .piece_scores = {}};
  {
    Workspace passing = work.nested();
    Draft draft = make_draft(passing, given);
    pack(passing, draft, [&](int64_t words) { return records = allocate(words); });
    for (const Table table : {kEdges, kStates, kBlocks}) {
      batch.totals[table] = draft.tables[table].total;
      backend::copy_bytes(ends.data + (int64_t{table} * items), draft.tables[table].ends.data,
                          items * sizeof(int32_t), work.queue());
    }
    batch.records = records;
  }
  const Array<const Weight> nodes = count_words(work, batch);
  const Array<Summary> summaries = work.scratch<Summary>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        const Lattice lattice(batch, item);
        Header& header = *reinterpret_cast<Header*>(records + (lattice.rows(kBlocks).begin * kBlockWords));
        const double words = total_of(lattice, kBackward, nodes).score;
        header.facts.most_words = words > 0 && words <= header.rows[kEdges] ? static_cast<int32_t>(words) : 0;
        summaries.set(item, Summary::of(header));
      },
      items, work.queue());
  return work.read(summaries);
}

}  // namespace torchext::lattice
