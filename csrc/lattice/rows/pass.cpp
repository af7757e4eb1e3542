// The sparse layers of rows.h alone, entry by entry.
#include "lattice/rows/rows.h"
#include "structures/lattice/tiles.h"

namespace torchext::lattice {
namespace {

struct EntryWriter : RowsParams {
  // `value` is cells - numerator cells. Of the entries that name one (frame, pdf), only one is `first`.
  TORCHEXT_HD void write(int32_t item, int32_t t, int64_t pdf, int64_t entry, bool first,
                         double value) const {
    const int32_t frame = t < 0 ? -1 : cells.frame(item, t);
    const double factor = factors(item);
    const bool counts = first && frame >= 0 && factor != 0 && notes[frame].dropped == 0;
    const bool is_target = counts && target_weight != 0 && targets.pdfs.given && targets.pdf(item, t) == pdf;
    const double whole = counts ? factor * scale * (value - (is_target ? target_weight : 0.0)) : 0.0;
    if (in_range(entry, result.sizes[0])) Reals{result}.set(entry, whole);
  }

  TORCHEXT_HD bool is_cell(int32_t item, int32_t t, int64_t pdf) const {
    return t >= 0 && cells.position(cells.cells(cells.frame(item, t)), pdf) >= 0;
  }
};

// `first_entry` is negative for the lattices' own cells.
void write_by_cell(const EntryWriter& writer, const Batch& batch, int32_t first_entry, Queue queue) {
  for_tiles<kEveryThread>(
      batch, kCells, queue, TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& tile) {
        const int32_t item = lattice.item();
        const Column frames = lattice[kCellFrame];
        const Column joins = lattice[kCellJoinsNext];
        const int32_t first_cell = lattice.rows(kCells).begin;
        const CellValues& numerator = writer.numerator;
        tile.each([&](int32_t cell) {
          const int32_t t = frames[cell];
          const int32_t index = first_cell + cell;
          const bool first = joins[cell - 1] == 0;
          if (first_entry < 0) {
            const int32_t pdf = writer.cells.pdfs[index];
            const double other = t < 0 ? 0.0 : numerator.find(numerator.cells(numerator.frame(item, t)), pdf);
            writer.write(item, t, pdf, index, first, writer.cells.values[index] - other);
          } else {
            const int32_t pdf = numerator.pdfs[index];
            writer.write(item, t, pdf, int64_t{first_entry} + index, first && !writer.is_cell(item, t, pdf),
                         -numerator.values[index]);
          }
        });
      });
}

}  // namespace

void write_entries(const RowsParams& params, const Batch& batch, const Batch& numerators, Queue queue) {
  const EntryWriter writer{params};
  const int32_t cells = batch.totals[kCells];
  write_by_cell(writer, batch, -1, queue);
  write_by_cell(writer, numerators, cells, queue);
  if (params.target_weight == 0 || !params.targets.pdfs.given) return;
  const Lists item_frames = batch.rows(kFrames);
  for_each(
      TORCHEXT_LAMBDA(int32_t frame) {
        const int32_t item = item_frames.find(frame);
        const int32_t t = frame - item_frames[item].begin;
        const int64_t pdf = writer.targets.pdf(item, t);
        writer.write(item, t, pdf, int64_t{cells} + frame, pdf >= 0 && !writer.is_cell(item, t, pdf), 0);
      },
      item_frames.total, queue);
}

}  // namespace torchext::lattice
