// Packs a draft's columns into records. A run of values fills whole words, so runs are written
// independently.
#include "parallel/pass.h"
#include "structures/lattice/draft.h"
#include "structures/lattice/shifts.h"

namespace torchext::lattice {
namespace {

constexpr int32_t kRun = kOnGpu ? 32 : 1024;

struct Extent {
  int32_t least = std::numeric_limits<int32_t>::max();
  int32_t most = std::numeric_limits<int32_t>::min();

  TORCHEXT_HD friend Extent operator+(const Extent& a, const Extent& b) {
    return {smaller(a.least, b.least), larger(a.most, b.most)};
  }
};

// One column of one item. Part p is column p % kNameCount of item p / kNameCount.
struct Part {
  Ints values;
  int32_t rows = 0;
  int32_t first_index = 0;  // the item's first row in the table that the values count

  TORCHEXT_HD Part(const Draft& draft, int32_t part) {
    const Draft::Source& source = draft.columns[part % kNameCount];
    if (source.table == kTableCount) return;
    const Range own = draft.tables[source.table][part / kNameCount];
    rows = own.size();
    if (own.end <= source.values.size) values = {source.values.data + own.begin, rows};
    if (source.counts != kTableCount) first_index = draft.tables[source.counts][part / kNameCount].begin;
  }

  TORCHEXT_HD int32_t runs() const { return static_cast<int32_t>(divide_up(values.size, kRun)); }
  TORCHEXT_HD Ints run(int32_t index) const {
    return {values.data + (int64_t{index} * kRun), smaller(values.size - (index * kRun), int32_t{kRun})};
  }
  TORCHEXT_HD int32_t within_item(int32_t value) const { return value < 0 ? value : value - first_index; }
  TORCHEXT_HD uint64_t field(int32_t value, const Encoding& code) const {
    return static_cast<uint32_t>(within_item(value)) - static_cast<uint32_t>(code.base);
  }
};

TORCHEXT_HD Encoding encoding_of(const Part& part, Draft::Form form, const Extent& extent) {
  Encoding code{.size = part.rows};
  if (form == Draft::Form::kPlain) {
    code.bits = 32;
  } else if (form != Draft::Form::kPacked) {
    code.base = form == Draft::Form::kOneEach ? 1 : 0;
    code.step = 1;
  } else if (part.values.size > 0) {
    code.base = part.within_item(extent.least);
    const int64_t spread = int64_t{part.within_item(extent.most)} - code.base;
    while ((spread >> code.bits) > 0) ++code.bits;
  }
  return code;
}

#ifdef __CUDACC__
TORCHEXT_DEVICE void pack_run(const Part part, int32_t index, const Encoding code, uint32_t* to) {
  const Ints values = part.run(index);
  uint64_t pending = 0;
  uint32_t filled = 0;
  for (int32_t i = 0; i < values.size; ++i) {
    pending |= part.field(values.data[i], code) << filled;
    filled += code.bits;
    if (filled < 32) continue;
    *to++ = static_cast<uint32_t>(pending);
    pending >>= 32U;
    filled -= 32;
  }
  if (filled > 0) *to = static_cast<uint32_t>(pending);
}
#else
// Joins neighbours in vector loops while they fit seven bytes, which leaves few fields to append one by one.
void pack_run(const Part part, int32_t index, const Encoding code, uint32_t* to) {
  const Ints values = part.run(index);
  uint64_t buffers[2][kRun + 1];
  uint64_t* fields = buffers[0];
  uint64_t* spare = buffers[1];
  int64_t count = values.size;
  for (int64_t i = 0; i < count; ++i) fields[i] = part.field(values.data[i], code);
  uint32_t bits = code.bits;
  for (; 2 * bits <= 56; bits *= 2, std::swap(fields, spare)) {
    fields[count] = 0;
    count = (count + 1) / 2;
    for (int64_t i = 0; i < count; ++i) spare[i] = fields[2 * i] | (fields[(2 * i) + 1] << bits);
  }
  auto* bytes = reinterpret_cast<char*>(spare);
  uint64_t pending = 0;
  for (uint32_t i = 0, filled = 0; i < count; ++i, filled %= 8) {
    pending |= fields[i] << filled;
    std::memcpy(bytes, &pending, sizeof(pending));
    filled += bits;
    bytes += filled / 8;
    pending >>= filled & 56U;
  }
  std::memcpy(to, spare, divide_up(int64_t{values.size} * code.bits, 8));
}
#endif

}  // namespace

void set_scores(Workspace& work, Draft& draft, Name name, const Reals& scores) {
  const Array<int32_t> high = work.scratch<int32_t>(scores.sizes[0]);
  const Array<int32_t> low = work.scratch<int32_t>(scores.sizes[0]);
  for_each(
      TORCHEXT_LAMBDA(int32_t edge) {
        const double score = scores(edge);
        high.set(edge, ScoreColumn::half(score, false));
        low.set(edge, ScoreColumn::half(score, true));
      },
      high.size, work.queue());
  draft.set(name, kEdges, high);
  draft.set(static_cast<Name>(name + 1), kEdges, low);
}

void pack(Workspace& work, Draft& draft, const std::function<uint32_t*(int64_t)>& allocate) {
  const int32_t items = draft.facts.size;
  const Array<Header> headers = work.filled<Header>(items, 0);
  const Array<int32_t> run_counts = work.scratch<int32_t>(int64_t{items} * kNameCount);
  sum_groups(
      TORCHEXT_LAMBDA(int32_t part) { return Part(draft, part).runs(); },
      TORCHEXT_LAMBDA(int32_t part, int32_t index) {
        const Ints values = Part(draft, part).run(index);
        return with_fast_shifts([&] {
          Extent extent;
          for (int32_t i = 0; i < values.size; ++i) extent = extent + Extent{values.data[i], values.data[i]};
          return extent;
        });
      },
      TORCHEXT_LAMBDA(int32_t index, const Extent& extent) {
        const Part part(draft, index);
        const int32_t name = index % kNameCount;
        const Encoding code = encoding_of(part, draft.columns[name].form, extent);
        Header& header = headers.data[index / kNameCount];
        header.columns[name] = code;
        run_counts.set(index, code.bits > 0 ? part.runs() : 0);
        if (name != kCellPdf) return;
        header.facts = draft.facts[index / kNameCount];
        header.facts.pdf_count = clamped(extent.most, -1, std::numeric_limits<int32_t>::max() - 1) + 1;
      },
      run_counts.size, work.queue());

  const Array<int32_t> block_counts = work.scratch<int32_t>(items);
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        Header& header = headers.data[item];
        int64_t words = kHeaderWords;
        for (Encoding& column : header.columns) {
          column.offset = static_cast<uint32_t>(words);
          words += divide_up(int64_t{column.size} * column.bits, 32);
        }
        for (int table = 0; table < kTableCount; ++table)
          header.rows[table] = draft.tables[table][item].size();
        header.rows[kBlocks] = static_cast<int32_t>(divide_up(words + kSpareWords, kBlockWords));
        header.version = kLayoutVersion;
        block_counts.set(item, header.rows[kBlocks]);
      },
      items, work.queue());
  const Lists blocks = lists_of(work, block_counts);
  const Lists runs = lists_of(work, run_counts);

  uint32_t* records = allocate(blocks.total * kBlockWords);
  backend::fill_bytes(records, 0, blocks.total * kBlockWords * sizeof(uint32_t), work.queue());
  for_each(
      TORCHEXT_LAMBDA(int32_t item) {
        *reinterpret_cast<Header*>(records + (blocks[item].begin * kBlockWords)) = headers.data[item];
      },
      items, work.queue());
  for_each(
      TORCHEXT_LAMBDA(int32_t run) {
        const int32_t part = runs.find(run);
        const int32_t item = part / kNameCount;
        const int32_t index = run - runs[part].begin;
        const Encoding code = headers.data[item].columns[part % kNameCount];
        uint32_t* column = records + (blocks[item].begin * kBlockWords) + code.offset;
        with_fast_shifts([&] {
          pack_run(Part(draft, part), index, code, column + (int64_t{index} * (kRun / 32) * code.bits));
        });
      },
      runs.total, work.queue(), 32);
  draft.tables[kBlocks] = blocks;
}

}  // namespace torchext::lattice
