// What turns the sweeps' totals into each item's loss.
#pragma once

#include "lattice/passes.h"
#include "lattice/rows/rows.h"

namespace torchext::lattice {

// The order of torchext.lattice._total.CRITERIA.
enum class Criterion : int8_t { kLogPartition, kMmi, kExpectedErrors };

// Rows of the statistics tensor, in the order of torchext.lattice.LossStats.
enum Statistic : int8_t { kStatFrames, kStatCorrect, kStatDropped, kStatNoPath, kStatGap, kStatCount };

struct LossParams {
  Batch batch;
  Array<const Weight> nodes;
  Batch numerators;  // has no items where the reference is an alignment
  Array<const Weight> numerator_nodes;
  Criterion criterion = Criterion::kLogPartition;
  Scoring scoring;
  Targets targets;
  double ce_weight = 0;
  bool drop_frames = false;
  double drop_threshold = 0;
  CellValues posteriors;  // read only to drop frames
  Reduction reduction = Reduction::kNone;
  bool zero_infinity = false;

  Reals result;
  Array<FrameNote> notes;
  Array<double> weights;  // as in ItemFactors
  Array<double> stats;
};

void settle_losses(Workspace& work, const LossParams& p);

}  // namespace torchext::lattice
