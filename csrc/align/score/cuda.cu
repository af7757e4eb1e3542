// Chooses the narrowest cells that are proved to be enough.
#include "align/score/strips.cuh"

namespace torchext::align {
namespace {

// A matrix with a wider range never gives an earlier one.
enum class Cells : int8_t { kPacked, kShort32, kGeneral32, kGeneral64, kNone };

constexpr int kShortRows = 16;
constexpr int kGeneralRows = 8;

TORCHEXT_HD Cells choose(const ScoreParams& params, bool short_form) {
  const Scoring& scoring = params.scoring;
  const ScoreRange& range = scoring.range;
  const double span = cell_span(scoring, params.height(), params.width());
  if (span >= kWidestSpan) return Cells::kNone;
  if (span >= 0x1p31) return Cells::kGeneral64;
  if (scoring.matrix.given && (scoring.matrix.sizes[0] > kLargestProfile || range.lowest < -128 ||
                               range.highest + (short_form ? scoring.open : 0) > 127)) {
    return Cells::kGeneral64;
  }
  if (!short_form) return Cells::kGeneral32;
  const bool packs = scoring.matrix.given ? scoring.open == scoring.extend || range.lowest + scoring.open >= 0
                                          : params.pairs.bytes() && scoring.mismatch <= 0;
  // The span has the margin that uniform scores need; that of a profile is at most 128 more.
  return packs && span + 128 < 0x1p16 ? Cells::kPacked : Cells::kShort32;
}

constexpr int kChoiceThreads = 256;

// For a matrix that only the device can read.
__global__ void __launch_bounds__(kChoiceThreads)
    choose_kernel(ScoreParams params, bool short_form, int32_t* chosen) {
  __shared__ Team::Storage storage;
  const Indices& matrix = params.scoring.matrix;
  ScoreRange& range = params.scoring.range;
  const auto both = [](const ScoreRange& a, const ScoreRange& b) {
    return ScoreRange{smaller(a.lowest, b.lowest), larger(a.highest, b.highest)};
  };
  for (int64_t row = threadIdx.x / kWarpSize; row < matrix.sizes[0]; row += kChoiceThreads / kWarpSize) {
    for (int64_t column = lane_index(); column < matrix.sizes[1]; column += kWarpSize) {
      range = both(range, {matrix(row, column), matrix(row, column)});
    }
  }
  range = Team(storage).reduce(range, {}, both);  // a matrix's range always includes 0

  const Cells cells = choose(params, short_form);
  if (threadIdx.x == 0) *chosen = static_cast<int32_t>(cells);
  if (cells != Cells::kNone) return;
  params.pairs.faults.report(kHugeScores, 0, 0,
                             range.highest + range.lowest > 0 ? range.highest : range.lowest);
  for (int64_t k = threadIdx.x; k < params.count(); k += kChoiceThreads) params.results[k] = kInvalidInteger;
}

using Runner = void (*)(const ScoreParams&, Workspace&, Gate);

template <class Cell, class Scores>
constexpr Runner kGeneral = run_wavefront<GapStrip<Cell, kGeneralRows, Scores, false>>;
template <class Scores>
constexpr Runner kShort = run_wavefront<GapStrip<int32_t, kShortRows, Scores, true>>;

Runner matrix_runner(Cells cells, bool linear) {
  using Packed = Profile<2 * kHalfRows, true>;
  if (cells == Cells::kPacked) {
    return linear ? run_wavefront<PackedStrip<Packed, true>> : run_wavefront<PackedStrip<Packed, false>>;
  }
  if (cells == Cells::kShort32) return kShort<Profile<kShortRows, true>>;
  if (cells == Cells::kGeneral32) return kGeneral<int32_t, Profile<kGeneralRows, false>>;
  return kGeneral<int64_t, Lookup<kGeneralRows>>;
}

Runner uniform_runner(Cells cells, bool bytes) {
  if (cells == Cells::kPacked) return run_wavefront<PackedStrip<PackedComparison, false>>;
  if (cells == Cells::kShort32) return kShort<Comparison<int32_t, int32_t, kShortRows, true>>;
  if (cells == Cells::kGeneral64) return kGeneral<int64_t, Comparison<int64_t, int64_t, kGeneralRows, false>>;
  return bytes ? kGeneral<int32_t, Comparison<int32_t, int32_t, kGeneralRows, false, uint8_t>>
               : kGeneral<int32_t, Comparison<int32_t, int64_t, kGeneralRows, false>>;
}

}  // namespace

void alignment_scores(const ScoreParams& params, Workspace& work) {
  const Scoring& scoring = params.scoring;
  const bool wide_tokens = params.pairs.has(DType::kInt64);
  // A few long pairs leave schedulers idle. The general form then wins: twice the warps, and shorter steps.
  const int64_t stripes = divide_up(params.height(), int64_t{kShortRows} * kWarpSize);
  const bool few = stripes > 2 && params.count() * stripes < scheduler_count();
  const bool short_form = use_hopper_paths() && scoring.open >= scoring.extend && !wide_tokens && !few;
  const bool linear = scoring.open == scoring.extend;
  const Cells narrowest = choose(params, short_form);
  if (!scoring.matrix.given) {
    uniform_runner(narrowest, params.pairs.bytes())(params, work, {});
  } else if (scoring.range_known) {
    matrix_runner(narrowest, linear)(params, work, {});
  } else {
    launch(choose_kernel, {1, kChoiceThreads}, work.queue(), params, short_form, params.chosen);
    for (const Cells cells : {Cells::kPacked, Cells::kShort32, Cells::kGeneral32, Cells::kGeneral64}) {
      if (cells < narrowest || (cells == Cells::kGeneral32 && short_form)) continue;
      matrix_runner(cells, linear)(params, work, {params.chosen, static_cast<int32_t>(cells)});
    }
  }
}

}  // namespace torchext::align
