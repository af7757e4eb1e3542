#include "graph/arguments.h"

#include "graph/rescaled/passes.h"

namespace torchext::graph {

Frames view_frames(const Call& call, const Tensor& scores, const Tensor& lengths,
                   const OptionalTensor& log_prior, double acoustic_scale) {
  const Frames frames{call.reals(scores, "scores", 3, "[B, T, V]"),
                      call.indices(lengths, "lengths", 1, "[B]"),
                      call.reals(log_prior, "log_prior", 1, "[V]"),
                      acoustic_scale,
                      {},
                      {}};
  const auto& sizes = frames.scores.sizes;
  Call::require_shape(lengths, "lengths", {sizes[0]});
  if (log_prior) Call::require_shape(*log_prior, "log_prior", {sizes[2]});
  require_finite(acoustic_scale, "acoustic_scale");
  require(sizes[1] < (int64_t{1} << 30) / larger<int64_t>(sizes[0], 1),
          "scores: expected B * T below 2^30, got ", sizes[0], " * ", sizes[1]);
  return frames;
}

Swept sweep_graphs(Call& call, const Frames& frames, const TensorList& graphs, const char* name,
                   const SweepOptions& options) {
  const Graphs view{view_tables<const int32_t, const double>(call, graphs, name)};
  const auto& sizes = frames.scores.sizes;
  require(view.count() == 1 || view.count() == sizes[0], name, ": expected one graph, or ", sizes[0],
          " like the items of scores, got ", view.count());
  const int64_t pdf_count = size_in(graphs[kPdfCount], name);
  require(sizes[2] >= pdf_count, "scores: expected at least ", pdf_count, " pdfs, because a graph uses pdf ",
          pdf_count - 1, ", got ", sizes[2]);
  require(options.leak >= 0 && options.leak < kInfinity,
          "leaky_hmm: expected a finite number of 0 or more, got ", options.leak);

  const int64_t width = view.state_count() * (view.count() == 1 ? sizes[0] : 1);
  const int32_t directions = options.both_directions ? 2 : 1;
  const auto table = [&] { return call.empty({directions, sizes[1] + 1, width}, DType::kFloat64); };
  Swept swept{{},
              table(),
              options.semiring == SemiringKind::kLog ? OptionalTensor() : table(),
              call.empty({sizes[0], 2}, DType::kFloat64)};
  swept.trellis = {view,
                   frames,
                   static_cast<double*>(swept.scores.data_ptr()),
                   swept.costs ? static_cast<double*>(swept.costs->data_ptr()) : nullptr,
                   width,
                   {static_cast<Weight*>(swept.totals.data_ptr()), static_cast<int32_t>(sizes[0])}};
  if (options.semiring != SemiringKind::kTropical)
    rescaled::finish_items(call, swept, graphs, name, options.leak, options.signal);
  sweep({swept.trellis, options.semiring, frames.scores.dtype == DType::kFloat64, directions,
         std::log(options.leak), call.fault_log()},
        call.queue());
  if (options.signal.rows.given) add_signal({swept.trellis, options.signal}, call.queue());
  return swept;
}

void raise_fault(const Call& call, const Frames& frames) {
  const auto fault = call.fault();
  if (!fault) return;
  const auto& sizes = frames.scores.sizes;
  require(fault->kind != kBadLength, "lengths: expected 0 to ", sizes[1], " frames, got ", fault->value,
          " for item ", fault->item);
  require(fault->kind != kBadPdf, "scores: expected more than ", fault->value, " pdfs, got ", sizes[2],
          ", because that pdf is in the graph of item ", fault->item);
  fail("targets: expected a pdf from 0 to ", sizes[2] - 1, ", got ", fault->value,
       fault->value == kPadding ? " (padding: the alignment is shorter than its length)" : "", " at frame ",
       fault->position, " of item ", fault->item);
}

}  // namespace torchext::graph
