#include "lattice/arguments.h"

#include <algorithm>

namespace torchext::lattice {
namespace {

// Leaves room for the kernels' small index arithmetic.
constexpr int64_t kMostRows = int64_t{1} << 30;

PhoneSet phone_set(std::vector<int64_t> phones) {
  std::ranges::sort(phones);
  PhoneSet set;
  for (const int64_t phone : phones) {
    require(in_range(phone, std::numeric_limits<int32_t>::max()),
            "silence_phones: expected ids from 0 to 2^31 - 2, got ", phone);
    if (set.runs == 0 || phone > set.last[set.runs - 1] + 1) {
      require(set.runs < PhoneSet::kMostRuns, "silence_phones: expected at most ", PhoneSet::kMostRuns,
              " runs of consecutive ids, got more");
      set.first[set.runs++] = static_cast<int32_t>(phone);
    }
    set.last[set.runs - 1] = static_cast<int32_t>(phone);
  }
  return set;
}

Array<const int32_t> view_table(const Call& call, const Tensor& tensor, Table table, const char* name) {
  const auto values = call.array<const int32_t>(tensor, name);
  const auto sizes = tensor.sizes();
  require_intact(sizes.size() == 2 && sizes[0] == columns_in(table) && sizes[1] <= kMostRows, name);
  return {values.data, static_cast<int32_t>(sizes[1])};
}

Array<const int32_t> pick(const Array<const int32_t>& table, Column column) {
  return {table.data + (int64_t{columns_in(kColumns[column].table, column)} * table.size), table.size};
}

}  // namespace

Call begin_call(const OptionalTensor& scores, const TensorList& lattices) {
  require_intact(!lattices.empty(), "lattices");
  return scores ? Call(*scores, "scores") : Call(lattices.front(), "lattices");
}

Array<const int32_t> column_of(const Call& call, const Tensor& table, Column column, const char* name) {
  return pick(view_table(call, table, kColumns[column].table, name), column);
}

Batch view_batch(const Call& call, std::span<const Tensor> tensors, const char* name) {
  require_intact(tensors.size() == kLatticeTensors, name);
  std::array<Array<const int32_t>, kLatticeTables> tables;
  for (int table = 0; table < kLatticeTables; ++table) {
    tables[table] = view_table(call, tensors[table], static_cast<Table>(table), name);
  }
  const int32_t edges = tables[kEdges].size;
  const auto column = [&](Column which) { return pick(tables[kColumns[which].table], which); };
  const auto lists = [&](Column which) {
    const Table target = kColumns[which].points_into;
    return Lists{column(which), target == kArcs ? 2 * edges : tables[target].size};
  };
  const auto edge_scores = call.array<const double>(tensors[kEdgeScores], name);
  require_intact(edge_scores.size == 2 * edges, name);
  // Kernels look up the item of a row, so there must be one.
  require_intact(
      tables[kItems].size > 0 || (edges == 0 && tables[kCells].size == 0 && tables[kFrames].size == 0), name);
  // These two size the results.
  const int64_t longest = size_in(tensors[kLongest], name);
  const int64_t most_words = size_in(tensors[kMostWords], name);
  require_intact(longest <= tables[kFrames].size && most_words <= edges, name);
  return {
      .items = {lists(kItemFrameEnd), lists(kItemEdgeEnd), lists(kItemNodeEnd), lists(kItemRoundEnd),
                column(kItemForwardRoundEnd)},
      .edges = {column(kEdgeSourceNode),
                column(kEdgeTargetNode),
                column(kEdgeForwardArc),
                column(kEdgeBackwardArc),
                column(kEdgeWord),
                {edge_scores.data, edges},
                {edge_scores.data + edges, edges}},
      .node_arcs = lists(kNodeArcEnd),
      .rounds = {column(kRoundFirstNode), column(kRoundShape)},
      .cells = {column(kCellFrame), column(kCellPdf), column(kCellPhone)},
      .frame_cells = lists(kFrameCellEnd),
      .edge_pieces = {lists(kEdgeUseEnd), column(kUsePiece)},
      .piece_edges = {lists(kPieceUserEnd), column(kUserEdge)},
      .piece_cells = {lists(kPieceSlotEnd), column(kSlotCell)},
      .cell_pieces = {lists(kCellHolderEnd), column(kHolderPiece)},
      .piece_scores = call.array<const double>(tensors[kPieceScores], name),
      .longest = longest,
      .most_words = most_words,
      .pdf_count = size_in(tensors[kPdfCount], name),
      .has_phones = size_in(tensors[kHasPhones], name) != 0,
  };
}

void require_fit(const Batch& batch, const int64_t (&sizes)[3], const char* name) {
  require(sizes[0] == batch.items.count(), name, ": expected ", batch.items.count(),
          " items, one for each lattice, got ", sizes[0]);
  require(sizes[1] >= batch.longest, name, ": expected at least ", batch.longest,
          " frames, as in the longest lattice, got ", sizes[1]);
  require(sizes[2] >= batch.pdf_count, name, ": expected at least ", batch.pdf_count,
          " pdfs, because a lattice uses pdf ", batch.pdf_count - 1, ", got ", sizes[2]);
  constexpr int64_t kMostFrames = std::numeric_limits<int32_t>::max();
  require(sizes[1] <= kMostFrames / larger<int64_t>(sizes[0], 1), name, ": expected B * T below 2^31, got ",
          sizes[0], " * ", sizes[1]);
}

Scoring view_scoring(const Call& call, const Batch& batch, const OptionalTensor& scores,
                     const OptionalTensor& log_prior, const OptionalTensor& edge_scores,
                     double acoustic_scale, double graph_scale, double word_penalty) {
  const Scoring scoring{call.reals(scores, "scores", 3, "[B, T, V]"),
                        call.reals(log_prior, "log_prior", 1, "[V]"),
                        call.reals(edge_scores, "edge_scores", 1, "[E]"),
                        acoustic_scale,
                        graph_scale,
                        word_penalty};
  if (scores) require_fit(batch, scoring.scores.sizes, "scores");
  if (log_prior) {
    require(scores.has_value(), "log_prior: expected None, because the stored scores are not kept by pdf");
    Call::require_shape(*log_prior, "log_prior", {scoring.scores.sizes[2]});
  }
  if (edge_scores) Call::require_shape(*edge_scores, "edge_scores", {batch.edges.count()});
  require_finite(acoustic_scale, "acoustic_scale");
  require_finite(graph_scale, "graph_scale");
  require_finite(word_penalty, "word_penalty");
  return scoring;
}

Targets view_targets(const Call& call, const Batch& batch, const Scoring& scoring,
                     const OptionalTensor& pdfs) {
  if (!pdfs) return {};
  require(scoring.scores.given, "scores: expected a [B, T, V] tensor, got None");
  const Targets targets{call.indices(pdfs, "targets", 2, "[B, T]"), scoring.scores.sizes[2], {}};
  require_fit(batch, {targets.pdfs.sizes[0], targets.pdfs.sizes[1], batch.pdf_count}, "targets");
  return targets;
}

Reference view_reference(Call& call, const Batch& batch, const Scoring& scoring,
                         const ReferenceArguments& given) {
  Reference reference{
      .targets = view_targets(call, batch, scoring, given.pdfs),
      .phones = call.indices(given.phones, "the targets' phones", 2, "[B, T]"),
      .classes = call.indices(given.classes, "pdf_classes", 1, "[V]"),
      .silence = phone_set(given.silence_phones),
      .accuracy_unit = enum_argument(given.accuracy_unit, Unit::kPhone, "accuracy_unit"),
      .one_silence_class = given.one_silence_class,
      .boost_unit =
          given.boost == 0 ? Unit::kNothing : enum_argument(given.boost_unit, Unit::kPhone, "boost_unit"),
      .boost = given.boost,
      .max_silence = given.max_silence,
  };
  require_finite(given.boost, "boost");
  require_finite(given.max_silence, "max_silence");
  Targets& targets = reference.targets;
  targets.faults = call.fault_log();
  if (given.phones) {
    Call::require_shape(*given.phones, "the targets' phones", {targets.pdfs.sizes[0], targets.pdfs.sizes[1]});
  }
  if (given.classes && given.pdfs) {
    require(reference.classes.sizes[0] >= batch.pdf_count, "pdf_classes: expected at least ", batch.pdf_count,
            " entries, because a lattice uses pdf ", batch.pdf_count - 1, ", got ",
            reference.classes.sizes[0]);
    targets.pdf_count = smaller(targets.pdf_count, reference.classes.sizes[0]);
  }

  const auto need_phones = [&](bool needed, bool in_targets_too, const char* option) {
    if (!needed) return;
    require(batch.has_phones, option,
            " needs phones, and the lattices have none: read them with a model, or ",
            "give phones= when building them");
    require(!in_targets_too || given.phones || batch.longest == 0, option,
            " needs phones, and the targets have none: pass an Alignment that has them");
  };
  need_phones(reference.accuracy_unit == Unit::kPhone, true, "comparing phones, as mpfe_loss does,");
  need_phones(reference.boost_unit == Unit::kPhone, true, "boost with boost_unit=\"phone\"");
  need_phones(reference.silence.runs > 0, false, "silence_phones");
  need_phones(reference.silence.runs > 0 && reference.one_silence_class, true, "one_silence_class");
  return reference;
}

void raise_fault(const Call& call, const Targets& targets) {
  const auto fault = call.fault();
  if (!fault) return;
  require(fault->kind != kUnequalLengths, "targets: expected a numerator of ", fault->position,
          " frames, like the denominator, got ", fault->value, " in item ", fault->item);
  require(fault->kind != kBadTargetPhone, "targets: expected a phone of 0 or more, got ", fault->value,
          " at frame ", fault->position, " of item ", fault->item);
  fail("targets: expected a pdf from 0 to ", targets.pdf_count - 1, ", got ", fault->value,
       fault->value == kPadding ? " (padding: the alignment is shorter than the lattice)" : "", " at frame ",
       fault->position, " of item ", fault->item);
}

}  // namespace torchext::lattice
