#include "lattice/projection/projection.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

void list_cells(Workspace& work, const Batch& batch, int64_t frames, int part, int32_t first_entry,
                const Entries& entries) {
  for_tiles<kEveryThread>(
      batch, kCells, work.queue(), TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const Column times = lattice[kCellFrame];
        const Column pdfs = lattice[kCellPdf];
        const int32_t first = first_entry + lattice.rows(kCells).begin;
        tile.each([&](int32_t cell) {
          const int32_t t = times[cell];
          const auto row = static_cast<int32_t>(in_range(t, frames) ? (lattice.item() * frames) + t : -1);
          entries.rows.set(first + cell, row);
          entries.pdfs.set(first + cell, pdfs[cell]);
          if (row < 0) return;
          Range& span = entries.spans.data[(row * Entries::kParts) + part];
          if (times.get(cell - 1, -1) != t) span.begin = first + cell;
          if (times.get(cell + 1, -1) != t) span.end = first + cell + 1;
        });
      });
}

}  // namespace

void list_entries(Workspace& work, const Batch& batch, const Batch& numerators, const Indices& targets,
                  int64_t frames, const Entries& entries) {
  const int32_t cells = batch.totals[kCells];
  list_cells(work, batch, frames, 0, 0, entries);
  list_cells(work, numerators, frames, 1, cells, entries);
  if (!targets.given) return;
  const Lists item_frames = batch.rows(kFrames);
  for_each(
      TORCHEXT_LAMBDA(int32_t frame) {
        const int32_t item = item_frames.find(frame);
        const int32_t t = frame - item_frames[item].begin;
        const bool inside = in_range(t, smaller(frames, targets.sizes[1]));
        const auto row = static_cast<int32_t>(inside ? (item * frames) + t : -1);
        const int64_t pdf = inside ? targets(item, t) : -1;
        entries.rows.set(cells + frame, row);
        entries.pdfs.set(cells + frame, static_cast<int32_t>(in_range(pdf, int64_t{1} << 31) ? pdf : -1));
        entries.spans.set((row * Entries::kParts) + 1, {cells + frame, cells + frame + 1});
      },
      item_frames.total, work.queue());
}

}  // namespace torchext::lattice
