// CPU helpers for the operators on encoder states.
#pragma once

#include <algorithm>

#include "attention/shared_states.h"
#include "parallel/lines_cpu.h"

namespace torchext::attention {

// Columns that a task takes at a time: those of a few hypotheses stay in the L1 cache.
constexpr int64_t kCpuColumns = 512;
constexpr int64_t kCpuMembers = 8;

// A rectangle of work: some members of a group, and a range of positions or columns.
struct CpuTask {
  int64_t group;
  int64_t first_rank;
  int64_t members;
  int64_t begin;
  int64_t size;
};

// Calls body(task) on all threads, for pieces of at most `most_members` by `step` that cover each group's
// members by [0, extent). An empty group has one piece with no member for each range.
template <class Body>
void for_each_cpu_task(const SharedStates& op, int64_t most_members, int64_t extent, int64_t step,
                       const Body& body) {
  const int64_t ranges = divide_up(extent, step);
  if (ranges == 0) return;
  std::vector<CpuTask> teams;
  for (int64_t group = 0; group < op.groups.count(); ++group) {
    int64_t rank = op.groups.start(group);
    const int64_t end = larger(op.groups.start(group + 1), rank);
    do {
      teams.push_back({group, rank, smaller(most_members, end - rank), 0, 0});
      rank += teams.back().members;
    } while (rank < end);
  }
  parallel_lines(std::ssize(teams) * ranges, op.length() * op.depth() / ranges,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     CpuTask task = teams[i / ranges];
                     task.begin = i % ranges * step;
                     task.size = smaller(step, extent - task.begin);
                     body(task);
                   }
                 });
}

// Columns [begin, begin + size) of the task's members' rows of an [N, D] tensor, one after another.
template <class Real>
std::vector<Real> member_rows(const Groups& groups, const CpuTask& task, const Reals& view, int64_t begin,
                              int64_t size) {
  std::vector<Real> rows(task.members * size);
  for (int64_t h = 0; h < task.members; ++h) {
    widen(view, view.offset(groups.member(task.first_rank + h), begin), view.strides[1], size,
          rows.data() + (h * size));
  }
  return rows;
}

template <class Term>
void pair_sums(const PairSums<Term>& op, Queue /*queue*/) {
  constexpr int64_t kPositions = 64;
  dispatch_wide(op.states.dtype, [&]<class Real>() {
    for_each_cpu_task(op, kCpuMembers, op.length(), kPositions, [&](const CpuTask& task) {
      const Extent extent = op.extent(task.group);
      if (task.members == 0) return;
      const int64_t depth = op.depth();
      Line<Real> state_line;
      Line<Real> scale_line;
      const std::vector<Real> vectors = member_rows<Real>(op.groups, task, op.vectors, 0, depth);
      const Real* scales =
          Term::kScaled ? scale_line.read(op.scales, 0, op.scales.strides[0], depth) : nullptr;
      Real sums[kCpuMembers][kPositions] = {};
      for (int64_t s = 0; s < task.size; ++s) {
        if (!extent.holds(task.begin + s)) continue;
        const Real* state = state_line.read(op.states, op.states.offset(task.group, task.begin + s),
                                            op.states.strides[2], depth);
        for (int64_t h = 0; h < task.members; ++h) {
          const Real* vector = vectors.data() + (h * depth);
          sums[h][s] = sum_line<Real>(
              depth, [=](int64_t d) { return Term::of(vector[d], state[d], Term::kScaled ? scales[d] : 0); });
        }
      }
      for (int64_t h = 0; h < task.members; ++h) {
        narrow(sums[h], task.size, op.out, op.out.offset(op.groups.member(task.first_rank + h), task.begin));
      }
    });
  });
}

}  // namespace torchext::attention
