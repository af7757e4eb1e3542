// The operators that take finished records on the host: to make a batch of them, or to unpack one.
#include <algorithm>

#include "parallel/threads.h"
#include "structures/lattice/tensors.h"

namespace torchext::lattice {
namespace {

constexpr const char* kDamaged =
    "the lattice's record is damaged, or was made by another version of torchext";

Record open_record(const Call& call, const Tensor& bytes) {
  call.require_device(bytes, "record");
  call.require_dtype(bytes, "record", DType::kUInt8);
  const int64_t words = bytes.numel() / int64_t{sizeof(uint32_t)};
  const Record record(static_cast<const uint32_t*>(bytes.data_ptr()), words);
  require(bytes.is_contiguous() && reinterpret_cast<uintptr_t>(bytes.data_ptr()) % alignof(Header) == 0 &&
              record.has_header(),
          kDamaged);
  const Header& header = record.header();
  require(header.version == kLayoutVersion && std::ranges::min(header.rows) >= 0 &&
              header.rows[kBlocks] * kBlockWords * int64_t{sizeof(uint32_t)} == bytes.numel() &&
              header.rows[kStates] <= kMostStates && header.rows[kEdges] <= kMostEdges &&
              header.facts.most_words >= 0 && header.facts.pdf_count >= 0,
          kDamaged);
  return record;
}

int64_t layout_version(const Tensor& /*host*/) { return kLayoutVersion; }

// The fields of Record in torchext/structures/_record.py.
std::tuple<int64_t, int64_t, int64_t, int64_t> sizes(const Tensor& bytes) {
  const Header& header = open_record(Call(bytes, "record"), bytes).header();
  return {header.rows[kStates], header.rows[kEdges], header.rows[kFrames], header.facts.pdf_count};
}

// `host` is any CPU tensor; it picks the device when there are no items.
TensorList collate(const Tensor& host, const TensorList& records, bool words) {
  const Call call(host, "the batch");
  std::vector<Summary> items;
  std::vector<int64_t> starts{0};
  for (const Tensor& record : records) {
    items.push_back(Summary::of(open_record(call, record).header()));
    require(items.back().facts.has(Facts::kHasUnits) == words, kDamaged);
    starts.push_back(starts.back() + record.numel());
  }
  const TensorList tensors =
      batch_tensors(call, items, words, [&](int64_t count) { return call.empty({count}, DType::kInt32); });
  auto* to = static_cast<char*>(tensors[kRecordsField].data_ptr());
  parallel_tasks(std::ssize(records), [&](int64_t item) {
    std::memcpy(to + starts[item], records[item].data_ptr(), starts[item + 1] - starts[item]);
  });
  return tensors;
}

template <class T, class Values>
Tensor tensor_of(const Call& call, const Values& values, int32_t count) {
  const Tensor tensor = call.empty({count}, dtype_of<T>());
  auto* to = static_cast<T*>(tensor.data_ptr());
  for (int32_t row = 0; row < count; ++row) to[row] = values[row];
  return tensor;
}

Tensor column_of(const Call& call, const Record& record, Name name) {
  require(record[name].size <= kMostEdgeFrames, kDamaged);
  return tensor_of<int32_t>(call, record[name], record[name].size);
}

Tensor scores_of(const Call& call, const Record& record, Name name) {
  return tensor_of<double>(call, record.scores(name), record.header().rows[kEdges]);
}

// Sources, targets, words, graph scores and stored scores. `piece_scores` is a word lattice's share of its
// alignment, and gives the edges that could not be aligned a graph score of -inf.
TensorList unpack_edges(const Tensor& bytes, const OptionalTensor& piece_scores) {
  const Call call(bytes, "record");
  const Record record = open_record(call, bytes);
  const Tensor graph_scores = scores_of(call, record, kGraphScore);
  if (piece_scores) {
    const auto pieces = call.array<const double>(*piece_scores, "piece_scores");
    const auto scores = call.array<double>(graph_scores, "graph_scores");
    const Links links = record.links(kEdgeUseEnd, kUsePiece);
    for (int32_t edge = 0; edge < scores.size; ++edge) {
      for (Range uses = links[edge]; uses.begin < uses.end; ++uses.begin) {
        if (pieces[links.entries[uses.begin]] == -kInfinity) scores.set(edge, -kInfinity);
      }
    }
  }
  return {column_of(call, record, kSource), column_of(call, record, kTarget), column_of(call, record, kWord),
          graph_scores, scores_of(call, record, kStoredScore)};
}

// The units' ends, names and frames.
TensorList unpack_units(const Tensor& bytes) {
  const Call call(bytes, "record");
  const Record record = open_record(call, bytes);
  return {column_of(call, record, kEdgeUnitEnd), column_of(call, record, kUnitName),
          column_of(call, record, kUnitFrames)};
}

struct FrameLists {
  std::vector<int32_t> ends;
  std::vector<int32_t> pdfs;
  std::vector<int32_t> phones;
  std::vector<int32_t> labels;

  void add(int32_t pdf, int32_t phone, int32_t label) {
    require(std::ssize(pdfs) < kMostEdgeFrames, kDamaged);
    pdfs.push_back(pdf);
    phones.push_back(phone < 0 ? ~phone : phone);
    labels.push_back(label);
  }
};

// What an aligned word lattice's units leave without a cell gets pdf 0.
FrameLists list_frames(const Record& record, const Links& piece_cells) {
  const Links edge_pieces = record.links(kEdgeUseEnd, kUsePiece);
  const Links edge_units = record.links(kEdgeUnitEnd, kUnitFrames);
  const Column pdfs = record[kCellPdf];
  const Column phones = record[kCellPhone];
  const Column slot_labels = record[kSlotLabel];
  const Column edge_labels = record[kEdgeLabel];
  const Column stray_edges = record[kStrayEdge];
  FrameLists lists;
  int64_t unit_frames = 0;
  for (int32_t edge = 0, stray = 0; edge < record.header().rows[kEdges]; ++edge) {
    for (Range uses = edge_pieces[edge]; uses.begin < uses.end; ++uses.begin) {
      const int32_t piece = edge_pieces.entries[uses.begin];
      for (Range slots = piece < 0 ? Range{} : piece_cells[piece]; slots.begin < slots.end; ++slots.begin) {
        const int32_t cell = piece_cells.entries[slots.begin];
        lists.add(pdfs[cell], phones[cell], slot_labels.get(slots.begin, edge_labels[edge]));
      }
    }
    for (; stray_edges.get(stray, -1) == edge; ++stray) {
      lists.add(record[kStrayPdf][stray], record[kStrayPhone][stray], record[kStrayLabel][stray]);
    }
    for (Range units = edge_units[edge]; units.begin < units.end; ++units.begin) {
      unit_frames += edge_units.entries[units.begin];
    }
    require(unit_frames <= kMostEdgeFrames, kDamaged);
    while (std::ssize(lists.pdfs) < unit_frames) lists.add(0, 0, 0);
    lists.ends.push_back(static_cast<int32_t>(lists.pdfs.size()));
  }
  return lists;
}

// The fields of LatticeArrays from frame_ends on. `slot_cells` is a word lattice's share of its alignment.
std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor, int64_t, bool> unpack_frames(
    const Tensor& bytes, const OptionalTensor& slot_cells) {
  Call call(bytes, "record");
  const Record record = open_record(call, bytes);
  const Facts facts = record.facts();
  Links piece_cells = record.links(kPieceSlotEnd, kSlotCell);
  if (slot_cells) {
    const Ints cells = call.array<const int32_t>(*slot_cells, "slot_cells");
    int32_t* padded = call.filled<int32_t>(cells.size + kSpareWords, 0).data;
    std::copy_n(cells.data, cells.size, padded);
    piece_cells.entries = Column::of({padded, cells.size});
  }
  FrameLists lists = list_frames(record, piece_cells);
  if (facts.has(Facts::kLabelsArePdfs)) {
    std::ranges::transform(lists.pdfs, lists.labels.begin(), [](uint32_t pdf) { return pdf + 1; });
  }
  const auto tensor = [&](const std::vector<int32_t>& values) {
    return tensor_of<int32_t>(call, values, static_cast<int32_t>(values.size()));
  };
  return {tensor(lists.ends),
          tensor(lists.pdfs),
          facts.has(Facts::kHasPhones) ? tensor(lists.phones) : OptionalTensor(),
          facts.has(Facts::kHasLabels) ? tensor(lists.labels) : OptionalTensor(),
          facts.finals,
          facts.has(Facts::kNeedsModel)};
}

}  // namespace
}  // namespace torchext::lattice

TORCHEXT_OPERATORS(
    {"_lattice_layout_version(Tensor host) -> int", TORCH_BOX(torchext::lattice::layout_version)},
    {"_lattice_sizes(Tensor record) -> (int, int, int, int)", TORCH_BOX(torchext::lattice::sizes)},
    {"_lattice_collate(Tensor host, Tensor[] records, bool words) -> Tensor[]",
     TORCH_BOX(torchext::lattice::collate)},
    {"_lattice_unpack_edges(Tensor record, Tensor? piece_scores) -> Tensor[]",
     TORCH_BOX(torchext::lattice::unpack_edges)},
    {"_lattice_unpack_units(Tensor record) -> Tensor[]", TORCH_BOX(torchext::lattice::unpack_units)},
    {"_lattice_unpack_frames(Tensor record, Tensor? slot_cells) -> "
     "(Tensor, Tensor, Tensor?, Tensor?, int, bool)",
     TORCH_BOX(torchext::lattice::unpack_frames)})
