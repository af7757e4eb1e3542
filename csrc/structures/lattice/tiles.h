// Runs a step of a pass over one table of a batch, in tiles that each lie within one lattice.
//
//   for_tiles(batch, kEdges, queue, TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& edges) {
//     const Column words = lattice[kWord];
//     const Array<bool> own = lattice.part(has_word, kEdges);
//     edges.each([&](int32_t edge) { own.set(edge, words[edge] != 0); });
//   });
//
// Rows count within the lattice. On the GPU a block takes a tile, and a thread a row.
#pragma once

#include <utility>

#include "parallel/pass.h"
#include "structures/lattice/layout.h"
#include "structures/lattice/shifts.h"

namespace torchext::lattice {

struct Tile {
#ifdef __CUDACC__
  static constexpr int32_t kRows = kStepThreads;
#else
  static constexpr int32_t kRows = kStepGrain;
#endif
  Range rows;

  template <class Visit>
  TORCHEXT_DEVICE void each(const Visit& visit) const {
#ifdef __CUDACC__
    if (const auto row = static_cast<int32_t>(threadIdx.x); row < rows.size()) visit(rows.begin + row);
#else
    for (int32_t row = rows.begin; row < rows.end; ++row) visit(row);
#endif
  }

  // finish(row, the sum of the values that the row's entries name). entries(row) is a Range of `linked`.
  template <class Entries, class Value, class Finish>
  TORCHEXT_DEVICE void sum(const Entries& entries, const Column& linked, Array<Value> values,
                           const Finish& finish) const {
#ifdef __CUDACC__
    const auto load = [&](int32_t entry) { return values[linked.get(entry, -1)]; };
    sum_some_lists(ListSteps<Entries, decltype(load), Finish>{entries, load, finish}, rows.begin,
                   rows.size());
#else
    // A list's length is often guessed wrongly, and then the next one's is already unpacked.
    static constexpr typename Array<Value>::Value kNothing{};
    Range next = entries(rows.begin);
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const Range own = std::exchange(next, entries(row + 1));
      typename Array<Value>::Value sum{};
      for (int32_t entry = own.begin; entry < own.end; ++entry) {
        // Choosing an address needs no branch, and most of a word lattice's holders are none.
        const int32_t index = linked.decode(linked.fetch(entry), entry);
        const uintptr_t places[2] = {
            reinterpret_cast<uintptr_t>(&kNothing),
            reinterpret_cast<uintptr_t>(values.data) + (static_cast<uint32_t>(index) * sizeof(Value))};
        sum = sum + *reinterpret_cast<const Value*>(places[values.has(index)]);
      }
      finish(row, sum);
    }
#endif
  }
  template <class Value, class Finish>
  TORCHEXT_DEVICE void sum(const Links& links, Array<Value> values, const Finish& finish) const {
    if (links.ends.step == 0)
      return sum([&](int32_t row) { return links[row]; }, links.entries, values, finish);
    // Each row has one entry.
    each([&](int32_t row) {
      finish(row, typename Array<Value>::Value{} + values[links.entries.get(row, -1)]);
    });
  }
};

// Item b's tiles are numbered from (its first row / kRows) + b on, which leaves each item enough of them.
TORCHEXT_DEVICE int32_t item_of_tile(const Batch& batch, Table table, int64_t tile) {
  const Lists rows = batch.rows(table);
  int32_t item = 0;
  for (int32_t count = batch.items; count > 1;) {
    const int32_t half = count / 2;
    if ((static_cast<uint32_t>(rows.ends.data[item + half - 1]) / Tile::kRows) + item + half <= tile) {
      item += half;
    }
    count -= half;
  }
  return item;
}

constexpr int kDirectoryEntries = int{kNameCount} + int{kBatchTables};

TORCHEXT_DEVICE void look_up(const Batch& batch, int32_t item, int entry, Directory& directory) {
  if (entry < kNameCount) {
    directory.columns[entry] = Lattice(batch, item)[static_cast<Name>(entry)];
  } else {
    directory.rows[entry - kNameCount] = batch.rows(static_cast<Table>(entry - kNameCount))[item];
  }
}

template <class Step>
TORCHEXT_DEVICE void run_tile(const Lattice& lattice, Table table, const Step& step, int64_t tile) {
  const int32_t item = lattice.item();
  const Range own = lattice.rows(table);
  const int64_t first = (tile - (own.begin / Tile::kRows) - item) * Tile::kRows;
  if (!in_range(first, own.size())) return;
  const auto begin = static_cast<int32_t>(first);
  step(lattice, Tile{{begin, begin + smaller(own.size() - begin, int32_t{Tile::kRows})}});
}

#ifdef __CUDACC__
template <class Step>
__global__ void __launch_bounds__(Tile::kRows)
    tiles_kernel(const __grid_constant__ Batch batch, Table table, const __grid_constant__ Step step) {
  __shared__ Uninitialized<Directory> directory;
  __shared__ int32_t item;
  if (const auto entry = static_cast<int>(threadIdx.x); entry < kDirectoryEntries) {
    const int32_t found = item_of_tile(batch, table, blockIdx.x);
    look_up(batch, found, entry, directory.get());
    if (entry == 0) item = found;
  }
  __syncthreads();
  run_tile(Lattice(batch, item, directory.get()), table, step, blockIdx.x);
}
#endif

template <class Step>
void for_tiles(const Batch& batch, Table table, [[maybe_unused]] Queue queue, const Step& step) {
  const int32_t rows = batch.totals[table];
  if (rows == 0 || batch.items == 0) return;
  const int64_t tiles = int64_t{rows / Tile::kRows} + batch.items;
#ifdef __CUDACC__
  launch(tiles_kernel<Step>, {all_blocks(tiles), Tile::kRows}, queue, batch, table, step);
#else
  parallel_for(tiles, rows <= Tile::kRows ? tiles : 1, [&](int64_t begin, int64_t end) {
    with_fast_shifts([&] {
      const Step own = step;  // which no store can alias
      Directory directory;
      for (int64_t tile = begin; tile < end; ++tile) {
        const int32_t item = item_of_tile(batch, table, tile);
        for (int entry = 0; entry < kDirectoryEntries; ++entry) look_up(batch, item, entry, directory);
        run_tile(Lattice(batch, item, directory), table, own, tile);
      }
    });
  });
#endif
}

}  // namespace torchext::lattice
