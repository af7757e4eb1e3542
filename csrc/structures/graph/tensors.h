// The tables of layout.h as the list of tensors that Python holds.
#pragma once

#include "core/batch_arguments.h"
#include "structures/graph/layout.h"
#include "structures/graph/schedule.h"

namespace torchext::graph {

struct TableSizes {
  int64_t graphs = 0, states = 0, arcs = 0, segments = 0, finals = 0, arc_words = 0, final_words = 0;
};

// Tables to be written, without a plan. The lists of words start as zeros.
struct NewTables {
  TensorList tensors;
  Tables<int32_t, double> tables;

  NewTables(const Call& call, const TableSizes& sizes, const Summary& summary);
  // On the CPU only. The words are those of a Schedule of these sizes, and then the Plan's.
  void set_plan(const Call& call, std::span<const int32_t> words, const ScheduleSizes& schedule);
};

struct GivenGraphs {
  Graphs tables;
  Plan plan;
  Schedule schedule;
  Summary summary;
};

// Checks the tensors' shapes. Kernels survive any content.
GivenGraphs view_graphs(const Call& call, const TensorList& tensors, const char* name);

}  // namespace torchext::graph
