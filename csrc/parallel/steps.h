// Launchers for small steps that are written once, as a functor, for both devices.
//
// steps_cpu.h and steps.cuh define them. A kernel's cpu.cpp and cuda.cu include one of those and
// instantiate its steps: template void for_each(const MyStep&, int64_t, Queue);
#pragma once

#include "core/portable.h"

namespace torchext {

// step(index) for each index below count.
template <class Step>
void for_each(const Step& step, int64_t count, Queue queue);

// For many short lists: step.finish(list, sum of step.load(entry) over the Range step.entries(list)).
// Neither end of the ranges may decrease from one list to the next. Both devices add from left to right.
// load(-1) must be harmless.
template <class Step>
void sum_lists(const Step& step, int64_t count, Queue queue);

// For a few long groups: step.finish(group, sum of step.term(group, i) over i < step.size(group)).
// The order of additions is fixed, and depends on the device.
template <class Step>
void sum_groups(const Step& step, int64_t count, Queue queue);

}  // namespace torchext
