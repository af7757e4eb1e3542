// Reads the best paths off the backward tropical sweeps, where each node names its best edge onwards.
#include "parallel/pass.h"

#include "lattice/best_path/best_path.h"

namespace torchext::lattice {

void find_best_paths(Workspace& work, const Batch& batch, const Scoring& scoring, const BestPaths& out) {
  const Array<const Weight> nodes = sweep_batch(work, batch, scoring, {}, SemiringKind::kTropical).nodes;
  for_each_task(
      TORCHEXT_LAMBDA(int32_t item) {
        const Lattice lattice(batch, item);
        const double score = total_of(lattice, kBackward, nodes).score;
        out.scores.set(item, score);
        out.weights.set(item, std::isnan(score) ? kNaN : 1.0);
        if (item == 0) out.weights.set(out.weights.size - 1, 1);

        const Column targets = lattice[kTarget];
        const Column words = lattice[kWord];
        const Column state_frames = lattice[kStateFrame];
        const Column state_nodes = lattice[kStateNode + kBackward];
        const Array<const Weight> onward = share_of(lattice, kBackward, kStates, nodes);
        const Array<double> marks = lattice.part(out.edge_marks, kEdges);
        const uint32_t first_edge = lattice.rows(kEdges).begin;
        int64_t count = 0;
        int32_t state = 0;
        for (int32_t node = score > -kInfinity ? nodes_of(lattice, kBackward).size() - 1 : 0; node > 0;) {
          const auto edge = static_cast<int32_t>(static_cast<int32_t>(onward[node].cost) - first_edge);
          marks.set(edge, 1);
          if (words[edge] != 0 && count < batch.most_words) {
            out.words[(item * batch.most_words) + count] = words[edge];
            out.word_frames[(item * batch.most_words) + count] = state_frames[state];
            ++count;
          }
          state = targets[edge];
          node = state_nodes[state] < node ? state_nodes[state] : 0;
        }
        out.word_lengths[item] = count;
      },
      batch.items, work.queue());

  const CellValues marks = out.cell_marks;
  spread_to_cells(work, batch, out.edge_marks, marks);
  for_each(
      TORCHEXT_LAMBDA(int64_t index) {
        const Range cells =
            marks.cells(marks.frame(static_cast<int32_t>(index / out.frames), index % out.frames));
        int64_t pdf = kPadding;
        for (int32_t cell = cells.begin; cell < cells.end; ++cell) {
          if (marks.values[cell] != 0) pdf = marks.pdfs[cell];
        }
        out.pdfs[index] = pdf;
      },
      batch.items * out.frames, work.queue());
}

}  // namespace torchext::lattice
