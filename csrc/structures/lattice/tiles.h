// Runs a step of a pass over one table of a batch, in tiles that each lie within one lattice.
//
//   for_tiles(batch, kEdges, queue, TORCHEXT_LAMBDA(const Lattice& lattice, const Tile& edges) {
//     const Column words = lattice[kWord];
//     const Array<bool> own = lattice.part(has_word, kEdges);
//     edges.each([&](int32_t edge) { own.set(edge, words[edge] != 0); });
//   });
//
// Rows count within the lattice. On the GPU a block takes a few tiles in turn, and a thread a row of each.
#pragma once

#include <array>
#include <utility>

#include "parallel/pass.h"
#include "structures/lattice/layout.h"
#include "structures/lattice/shifts.h"
#ifdef __CUDACC__
#include "structures/lattice/list_sums.cuh"
#endif

namespace torchext::lattice {

struct ColumnRow {
  Name column;
  int32_t row;
};

// The entries' values. Read one by one, each would wait on the GPU for the one before.
template <size_t kCount>
TORCHEXT_DEVICE std::array<int32_t, kCount> read_together(const Lattice& lattice,
                                                          const ColumnRow (&entries)[kCount]) {
  std::array<int32_t, kCount> values{};
#ifdef __CUDACC__
  uint64_t fields[kCount] = {};
#pragma unroll
  for (size_t i = 0; i < kCount; ++i) {
    const Column column = lattice[entries[i].column];
    if (column.has(entries[i].row)) fields[i] = column.fetch(entries[i].row);
  }
  asm volatile("" ::: "memory");
#pragma unroll
  for (size_t i = 0; i < kCount; ++i) {
    const Column column = lattice[entries[i].column];
    values[i] = column.has(entries[i].row) ? column.decode(fields[i], entries[i].row) : 0;
  }
#else
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) values[i] = lattice[entries[i].column][entries[i].row];
#endif
  return values;
}

struct Tile {
#ifdef __CUDACC__
  static constexpr int32_t kRows = kStepThreads;
#else
  static constexpr int32_t kRows = kStepGrain;
#endif
  Range rows;

  // On the GPU each warp asks for one of these columns' rows, of this tile and the next.
  template <Name... kNames>
  TORCHEXT_DEVICE void expect([[maybe_unused]] const Lattice& lattice) const {
#ifdef __CUDACC__
    static_assert(sizeof...(kNames) <= kRows / kWarpSize);
    uint64_t names = 0;
    ((names = (names << 8U) | static_cast<uint8_t>(kNames)), ...);
    const uint32_t warp = threadIdx.x / kWarpSize;
    if (warp >= sizeof...(kNames)) return;
    const Column column = lattice[static_cast<Name>((names >> (8 * warp)) & 0xffU)];
#pragma unroll
    for (uint32_t ahead = 0; ahead < 2 * kRows; ahead += kRows) {
      const uint32_t row = rows.begin + ahead + (lane_index() * (kRows / kWarpSize));
      if (row < static_cast<uint32_t>(column.size))
        asm volatile("prefetch.global.L1 [%0];" ::"l"(column.word_of(row)));
    }
#endif
  }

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
    const auto row = static_cast<int32_t>(rows.begin + threadIdx.x);
    const auto sum = sum_skewed_lists(row < rows.end ? entries(row) : Range{}, rows.size(), load);
    if (row < rows.end) finish(row, sum);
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
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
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

// A task is 2^bits rows of one item. Item b's are numbered from (its first row >> bits) + b on, which leaves
// each item enough of them.
struct Tasks {
  Table table;
  uint32_t bits;

  TORCHEXT_HD int64_t count(const Batch& batch) const {
    return int64_t{static_cast<uint32_t>(batch.totals[table]) >> bits} + batch.items;
  }

  // On the GPU a whole warp calls it, and each lane tries an item.
  TORCHEXT_DEVICE int32_t item(const Batch& batch, int64_t task) const {
    const int32_t* ends = batch.rows(table).ends.data;
    const auto has_begun = [&](int64_t item) {
      return (static_cast<uint32_t>(ends[item - 1]) >> bits) + item <= task;
    };
    int32_t low = 0;
    for (int32_t count = batch.items; count > 1;) {
#ifdef __CUDACC__
      const auto step = static_cast<int32_t>(divide_up(count, kWarpSize));
      const int32_t offset = (lane_index() + 1) * step;
      const int32_t passed =
          step * __popc(__ballot_sync(kAllLanes, offset < count && has_begun(low + offset)));
      low += passed;
      count = smaller(count - passed, step);
#else
      const int32_t half = count / 2;
      if (has_begun(low + half)) low += half;
      count -= half;
#endif
    }
    return low;
  }

  TORCHEXT_DEVICE Range rows(const Lattice& lattice, int64_t task) const {
    const Range own = lattice.rows(table);
    const int64_t size = int64_t{1} << bits;
    const int64_t first = (task - (static_cast<uint32_t>(own.begin) >> bits) - lattice.item()) * size;
    if (!in_range(first, own.size())) return {};
    return {static_cast<int32_t>(first), static_cast<int32_t>(smaller<int64_t>(first + size, own.size()))};
  }
};

constexpr int kDirectoryEntries = int{kNameCount} + int{kBatchTables};

TORCHEXT_DEVICE void look_up(const Batch& batch, int32_t item, int entry, Directory& directory) {
  if (entry < kNameCount) {
    directory.columns[entry] = Lattice(batch, item)[static_cast<Name>(entry)];
  } else if (entry < kDirectoryEntries) {
    directory.rows[entry - kNameCount] = batch.rows(static_cast<Table>(entry - kNameCount))[item];
  }
}

#ifdef __CUDACC__
template <int kBlocks, class Step>
__global__ void __launch_bounds__(Tile::kRows, resident_at_most(kBlocks, Tile::kRows))
    tiles_kernel(const __grid_constant__ Batch batch, Tasks tasks, const __grid_constant__ Step step) {
  __shared__ Uninitialized<Directory> directory;
  __shared__ int32_t item;
  if (const auto entry = static_cast<int>(threadIdx.x); entry - lane_index() < kDirectoryEntries) {
    const int32_t found = tasks.item(batch, blockIdx.x);
    look_up(batch, found, entry, directory.get());
    if (entry == 0) item = found;
  }
  __syncthreads();
  const Range rows = tasks.rows(Lattice(batch, item, directory.get()), blockIdx.x);
#pragma unroll 1
  for (int32_t left = rows.size(); left > 0; left -= Tile::kRows) {
    asm volatile("" ::: "memory");  // or the columns would be kept in registers, at a third of the blocks
    const int32_t begin = rows.end - left;
    step(Lattice(batch, item, directory.get()), Tile{{begin, begin + smaller(left, int32_t{Tile::kRows})}});
  }
}
#endif

// As kBlocks, for a short step that mostly waits for memory. It gives up registers, so that the GPU holds
// all the threads that it can.
constexpr int kEveryThread = 8;

template <int kBlocks = 0, class Step>
void for_tiles(const Batch& batch, Table table, [[maybe_unused]] Queue queue, const Step& step) {
  const int32_t rows = batch.totals[table];
  if (rows == 0 || batch.items == 0) return;
  Tasks tasks{table, bits_for(Tile::kRows)};
#ifdef __CUDACC__
  // Finding the directory takes as long as a tile, so blocks take more tiles while there are plenty of both.
  // With fewer blocks than this, the last ones run on a nearly empty GPU.
  const uint32_t enough = 24 * current_device().multiprocessors;
  while (tasks.bits < bits_for(8 * Tile::kRows) && static_cast<uint32_t>(rows) >> (tasks.bits + 1) >= enough)
    ++tasks.bits;
  launch(tiles_kernel<kBlocks, Step>, {all_blocks(tasks.count(batch)), Tile::kRows}, queue, batch, tasks,
         step);
#else
  parallel_for(tasks.count(batch), rows <= Tile::kRows ? tasks.count(batch) : 1,
               [&](int64_t begin, int64_t end) {
                 with_fast_shifts([&] {
                   const Step own = step;  // which no store can alias
                   Directory directory;
                   for (int64_t task = begin; task < end; ++task) {
                     const int32_t item = tasks.item(batch, task);
                     for (int entry = 0; entry < kDirectoryEntries; ++entry)
                       look_up(batch, item, entry, directory);
                     const Lattice lattice(batch, item, directory);
                     if (const Tile tile{tasks.rows(lattice, task)}; tile.rows.size() > 0) own(lattice, tile);
                   }
                 });
               });
#endif
}

}  // namespace torchext::lattice
