#include "lattice/batch/packed.h"

#include <algorithm>

#include "parallel/threads.h"

namespace torchext::lattice {
namespace {

// A packed lattice is this header, its columns in order, then its two float64 scores for each edge.
struct Header {
  std::array<int32_t, kTableCount> rows;
  int32_t most_words;
  int32_t pdf_count;
  Kind kind;
};
constexpr int64_t kHeaderInts = sizeof(Header) / sizeof(int32_t);
constexpr int64_t kScoreInts = sizeof(double) / sizeof(int32_t);

bool is_stored(Table table, bool words) { return !words || (table != kSlots && table != kHolders); }

int64_t stored_rows(const Header& header, Table table) {
  return is_stored(table, header.kind == Kind::kWords) ? header.rows[table] : 0;
}

int64_t packed_size(const Header& header) {
  int64_t size = kHeaderInts + (2 * kScoreInts * header.rows[kEdges]);
  for (const ColumnSpec& column : kColumns) size += stored_rows(header, column.table);
  return size;
}

struct Item {
  Header header{};
  const int32_t* data = nullptr;
  std::array<int64_t, kTableCount> rows_before{};
};

Item open_item(const Call& call, const Tensor& packed, bool words) {
  const Ints values = ints(call, packed, "lattices");
  Item item;
  require(values.size() >= kHeaderInts, "lattices: an item's tables are damaged");
  backend::copy_to_host(&item.header, values.data(), sizeof(Header), {});
  require(std::ranges::min(item.header.rows) >= 0 && item.header.rows[kItems] == 1 &&
              (item.header.kind == Kind::kWords) == words && packed_size(item.header) == std::ssize(values),
          "lattices: an item's tables are damaged");
  item.data = values.data() + kHeaderInts;
  return item;
}

// Where the batch's tensors lie.
struct Destination {
  std::array<int64_t, kTableCount> rows{};
  std::array<int32_t*, kTableCount> tables{};
  double* scores = nullptr;
};

void copy_item(const Item& item, const Destination& batch) {
  const int32_t* from = item.data;
  for (int column = 0; column < kColumnCount; ++column) {
    const auto [table, points_into] = kColumns[column];
    const int64_t count = stored_rows(item.header, table);
    if (count == 0) continue;
    const auto shift = static_cast<uint32_t>(points_into == kNoTable ? 0 : item.rows_before[points_into]);
    int32_t* to =
        batch.tables[table] + (columns_in(table, column) * batch.rows[table]) + item.rows_before[table];
    std::transform(from, from + count, to, [shift](int32_t value) {
      return value < 0 ? value : static_cast<int32_t>(value + shift);
    });
    from += count;
  }
  const int64_t edges = item.header.rows[kEdges];
  for (int64_t row = 0; row < 2; ++row) {
    backend::copy_to_host(batch.scores + (row * batch.rows[kEdges]) + item.rows_before[kEdges],
                          from + (row * edges * kScoreInts), edges * sizeof(double), {});
  }
}

}  // namespace

Tensor pack(const Call& call, const Tables& tables, Kind kind, const Tensor& graph_scores,
            const Tensor& acoustic_scores) {
  Header header{.rows = {}, .most_words = tables.most_words, .pdf_count = tables.pdf_count, .kind = kind};
  for (int column = 0; column < kColumnCount; ++column) {
    header.rows[kColumns[column].table] = static_cast<int32_t>(tables.columns[column].size());
  }
  header.rows[kArcs] = tables.arcs;
  header.rows[kSlots] = tables[kPieceSlotEnd].empty() ? 0 : tables[kPieceSlotEnd].back();
  header.rows[kHolders] = tables[kCellHolderEnd].empty() ? 0 : tables[kCellHolderEnd].back();

  const Tensor packed = call.empty({packed_size(header)}, DType::kInt32);
  auto* to = static_cast<int32_t*>(packed.data_ptr());
  backend::copy_to_host(to, &header, sizeof(Header), {});
  to += kHeaderInts;
  for (const auto& column : tables.columns) to = std::ranges::copy(column, to).out;
  for (const Tensor* scores : {&graph_scores, &acoustic_scores}) {
    Call::require_shape(*scores, "the edges' scores", {header.rows[kEdges]});
    const auto values = call.array<const double>(*scores, "the edges' scores");
    backend::copy_to_host(to, values.data, values.size * sizeof(double), {});
    to += values.size * kScoreInts;
  }
  return packed;
}

TensorList concatenate(const Call& call, const TensorList& packed, bool words) {
  std::vector<Item> items;
  Destination batch;
  int32_t longest = 0;
  int32_t most_words = 0;
  int32_t pdf_count = 0;
  bool has_phones = true;
  for (const Tensor& tensor : packed) {
    Item& item = items.emplace_back(open_item(call, tensor, words));
    item.rows_before = batch.rows;
    for (int table = 0; table < kTableCount; ++table) batch.rows[table] += item.header.rows[table];
    longest = std::max(longest, item.header.rows[kFrames]);
    most_words = std::max(most_words, item.header.most_words);
    pdf_count = std::max(pdf_count, item.header.pdf_count);
    has_phones &= item.header.kind != Kind::kPlain || item.header.rows[kFrames] == 0;
  }

  const auto allocate = [&](Table table) {
    const int64_t columns = is_stored(table, words) ? columns_in(table) : 0;
    require(columns_in(table) * batch.rows[table] <= std::numeric_limits<int32_t>::max(),
            "the batch is too large: one of its tables would have ", columns_in(table) * batch.rows[table],
            " entries, and the limit is 2^31 - 1. Use fewer lattices in a batch");
    const Tensor tensor = call.empty({columns, batch.rows[table]}, DType::kInt32);
    batch.tables[table] = static_cast<int32_t*>(tensor.data_ptr());
    return tensor;
  };
  TensorList tensors;
  for (int table = 0; table < kLatticeTables; ++table) tensors.push_back(allocate(static_cast<Table>(table)));
  tensors.push_back(call.empty({2, batch.rows[kEdges]}, DType::kFloat64));
  batch.scores = static_cast<double*>(tensors.back().data_ptr());
  tensors.push_back(call.empty({0}, DType::kFloat64));
  for (const int32_t size : {longest, most_words, pdf_count, has_phones ? 1 : 0}) {
    tensors.push_back(call.empty({size + kSizeBias, 0}, DType::kInt32));
  }
  if (words) {
    tensors.push_back(allocate(kUnits));
    tensors.push_back(allocate(kOptions));
  } else {
    require(batch.rows[kUnits] == 0 && batch.rows[kOptions] == 0, "lattices: an item's tables are damaged");
  }
  parallel_tasks(std::ssize(items), [&](int64_t index) { copy_item(items[index], batch); });
  return tensors;
}

}  // namespace torchext::lattice
