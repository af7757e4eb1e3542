#include "lattice/arguments.h"

#include <algorithm>
#include <utility>

namespace torchext::lattice {
namespace {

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

constexpr int64_t kNoteSize = sizeof(FrameNote) / sizeof(double);

// Two of the cells' pdfs, or of the frames' ends, take the room of one double.
int64_t index_room(const Batch& batch) {
  return divide_up(int64_t{batch.totals[kCells]} + batch.totals[kFrames], 2);
}

int64_t saved_size(const Batch& batch, const Batch& numerators) {
  const auto marks = [](const Batch& of) { return index_room(of) + of.totals[kEdges] + of.totals[kCells]; };
  return batch.items + 1 + (kNoteSize * batch.totals[kFrames]) + marks(batch) + marks(numerators);
}

}  // namespace

Call begin_call(const OptionalTensor& scores, const TensorList& lattices) {
  require_intact(!lattices.empty(), "lattices");
  return scores ? Call(*scores, "scores") : Call(lattices.front(), "lattices");
}

void require_fit(const Batch& batch, const int64_t (&sizes)[3], const char* name) {
  require(sizes[0] == batch.items, name, ": expected ", batch.items, " items, one for each lattice, got ",
          sizes[0]);
  require(sizes[1] >= batch.longest, name, ": expected at least ", NeededFrames{batch.longest},
          " frames, as in the longest lattice, got ", sizes[1]);
  require(sizes[2] >= batch.pdf_count, name, ": expected at least ", NeededPdfs{batch.pdf_count},
          " pdfs, because a lattice uses pdf ", batch.pdf_count - 1, ", got ", sizes[2]);
  constexpr int64_t kMostFrames = std::numeric_limits<int32_t>::max();
  require(sizes[1] <= kMostFrames / larger<int64_t>(sizes[0], 1), name, ": expected B * T below 2^31, got ",
          sizes[0], " * ", sizes[1]);
}

Batch view_numerators(const Call& call, const TensorList& numerators, const Batch& batch) {
  if (numerators.empty()) return {};
  const Batch own = view_batch(call, numerators, "targets");
  require(own.items == batch.items, "targets: expected ", batch.items,
          " numerators, one for each lattice, got ", own.items);
  return own;
}

Scoring view_scoring(const Call& call, const Batch& batch, const OptionalTensor& scores,
                     const OptionalTensor& log_prior, const OptionalTensor& edge_scores,
                     double acoustic_scale, double graph_scale, double word_penalty) {
  const bool by_cell = scores && scores->dim() == 1;
  const Scoring scoring{call.reals(scores, "scores", by_cell ? 1 : 3, "[B, T, V]"),
                        call.reals(log_prior, "log_prior", 1, "[V]"),
                        call.reals(edge_scores, "edge_scores", 1, "[E]"),
                        acoustic_scale,
                        graph_scale,
                        word_penalty,
                        by_cell};
  if (scores && !by_cell) require_fit(batch, scoring.scores.sizes, "scores");
  if (log_prior) {
    require(scores.has_value(), "log_prior: expected None, because the stored scores are not kept by pdf");
    if (!by_cell) Call::require_shape(*log_prior, "log_prior", {scoring.scores.sizes[2]});
  }
  if (edge_scores) Call::require_shape(*edge_scores, "edge_scores", {batch.totals[kEdges]});
  require_finite(acoustic_scale, "acoustic_scale");
  require_finite(graph_scale, "graph_scale");
  require_finite(word_penalty, "word_penalty");
  return scoring;
}

Targets view_targets(const Call& call, const Batch& batch, const Scoring& scoring, const OptionalTensor& pdfs,
                     int64_t num_pdfs) {
  if (!pdfs) return {};
  require(scoring.scores.given, "scores: expected a [B, T, V] tensor, got None");
  const Targets targets{call.indices(pdfs, "targets", 2, "[B, T]"),
                        scoring.by_cell ? larger<int64_t>(num_pdfs, 0) : scoring.scores.sizes[2],
                        false,
                        {}};
  require_fit(batch, {targets.pdfs.sizes[0], targets.pdfs.sizes[1], batch.pdf_count}, "targets");
  return targets;
}

Reference view_reference(Call& call, const Batch& batch, const Scoring& scoring,
                         const ReferenceArguments& given) {
  Reference reference{
      .targets = view_targets(call, batch, scoring, given.pdfs, given.num_pdfs),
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
  targets.whole = given.whole;
  targets.faults = call.fault_log();
  if (given.phones) {
    Call::require_shape(*given.phones, "the targets' phones", {targets.pdfs.sizes[0], targets.pdfs.sizes[1]});
  }
  if (given.classes && given.pdfs) {
    require(reference.classes.sizes[0] >= batch.pdf_count, "pdf_classes: expected at least ",
            NeededPdfs{batch.pdf_count}, " entries, because a lattice uses pdf ", batch.pdf_count - 1,
            ", got ", reference.classes.sizes[0]);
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
          " frames, like the denominator, got ", fault->value, " in ", Item{fault->item});
  require(fault->kind != kLongTargets, "targets: expected an alignment of ", fault->position,
          " frames, like the lattice, got a longer one in ", Item{fault->item});
  require(fault->kind != kBadTargetPhone, "targets: expected a phone of 0 or more, got ", fault->value,
          " at frame ", fault->position, " of ", Item{fault->item});
  fail("targets: expected a pdf from 0 to ", targets.pdf_count - 1, ", got ", fault->value,
       fault->value == kPadding ? " (padding: the alignment is shorter than the lattice)" : "", " at frame ",
       fault->position, " of ", Item{fault->item});
}

Saved::Saved(const Call& call, const Batch& batch, const Batch& numerator_batch, const OptionalTensor& given)
    : tensor(given ? *given : call.empty({saved_size(batch, numerator_batch)}, DType::kFloat64)) {
  Call::require_shape(tensor, "saved", {saved_size(batch, numerator_batch)});
  double* next = call.array<double>(tensor, "saved").data;
  const auto take = [&](int64_t count) { return std::exchange(next, next + count); };
  const auto marks = [&](const Batch& of) {
    const int32_t cells = of.totals[kCells];
    auto* indices = reinterpret_cast<int32_t*>(take(index_room(of)));
    return Marks{
        {take(of.totals[kEdges]), of.totals[kEdges]},
        {of.rows(kFrames), {indices + cells, of.totals[kFrames]}, {indices, cells}, {take(cells), cells}}};
  };
  weights = {take(batch.items + 1), batch.items + 1};
  notes = {reinterpret_cast<FrameNote*>(take(kNoteSize * batch.totals[kFrames])), batch.totals[kFrames]};
  lattices = marks(batch);
  numerators = marks(numerator_batch);
}

}  // namespace torchext::lattice
