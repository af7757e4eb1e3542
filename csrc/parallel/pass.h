// Everything for a pass: one source, named pass.cpp, that is compiled for both devices.
//
//   const Array<bool> keep = work.scratch<bool>(edges);
//   for_each(TORCHEXT_LAMBDA(int32_t e) { keep.set(e, through[e] >= floor); }, edges, work.queue());
//   const Kept kept = compact(work, keep);
//
// The launchers run on the device for which the file is compiled, so a cpu.cpp or a .cu may use them too, but
// not a binding. docs/internals/toolbox.md lists what nvcc asks of a lambda.
#pragma once

#include "core/atomics.h"
#include "core/fault.h"
#include "parallel/algorithms.h"

namespace torchext {

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

// step(index) for each index below count.
template <class Step>
void for_each(const Step& step, int64_t count, Queue queue);

// The same, where a step takes as long as `cost` simple ones. The CPU's threads then share out fewer.
template <class Step>
void for_each(const Step& step, int64_t count, Queue queue, int64_t cost);

// The same for a few long steps of unequal size, such as a walk through each item of a batch.
template <class Step>
void for_each_task(const Step& step, int64_t count, Queue queue);

// For many short lists: step.finish(list, sum of step.load(entry) over the Range step.entries(list)).
// Neither end of the ranges may decrease from one list to the next. Both devices add from left to right,
// with +, starting from {}. load(-1) must be harmless.
template <class Step>
void sum_lists(const Step& step, int64_t count, Queue queue);

// A part of that, for a kernel with a grid of its own. On the GPU a whole block of kStepThreads calls it,
// with 1 to kStepThreads lists.
template <class Step>
TORCHEXT_DEVICE void sum_some_lists(const Step& step, int32_t first, int32_t lists);

// For a few long groups: step.finish(group, sum of step.term(group, i) over i < step.size(group)).
// The order of additions is fixed, and depends on the device.
template <class Step>
void sum_groups(const Step& step, int64_t count, Queue queue);

template <class Entries, class Load, class Finish>
struct ListSteps {
  Entries entries;
  Load load;
  Finish finish;
};

template <class Size, class Term, class Finish>
struct GroupSteps {
  Size size;
  Term term;
  Finish finish;
};

// The two sums, from three lambdas.
template <class Entries, class Load, class Finish>
void sum_lists(const Entries& entries, const Load& load, const Finish& finish, int64_t count, Queue queue) {
  sum_lists(ListSteps<Entries, Load, Finish>{entries, load, finish}, count, queue);
}

template <class Size, class Term, class Finish>
void sum_groups(const Size& size, const Term& term, const Finish& finish, int64_t count, Queue queue) {
  sum_groups(GroupSteps<Size, Term, Finish>{size, term, finish}, count, queue);
}

}  // namespace torchext

#ifdef __CUDACC__
#include "parallel/pass.cuh"
#else
#include "parallel/pass_cpu.h"
#endif
