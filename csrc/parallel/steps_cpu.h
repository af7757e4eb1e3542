// The CPU schedules of steps.h.
#pragma once

#include "core/views.h"
#include "parallel/steps.h"
#include "parallel/threads.h"

namespace torchext {

// Fewer steps than this take less time than waking a thread.
constexpr int64_t kStepGrain = 4096;
constexpr int64_t kGroupGrain = 8;

template <class Step>
void for_each(const Step& step, int64_t count, Queue /*queue*/) {
  parallel_for(count, kStepGrain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) step(index);
  });
}

template <class Step>
void sum_lists(const Step& step, int64_t count, Queue /*queue*/) {
  parallel_for(count, kStepGrain, [&](int64_t begin, int64_t end) {
    for (auto list = static_cast<int32_t>(begin); list < end; ++list) {
      const Range entries = step.entries(list);
      decltype(step.load(0)) sum{};
      for (int32_t entry = entries.begin; entry < entries.end; ++entry) sum = sum + step.load(entry);
      step.finish(list, sum);
    }
  });
}

template <class Step>
void sum_groups(const Step& step, int64_t count, Queue /*queue*/) {
  parallel_for(count, kGroupGrain, [&](int64_t begin, int64_t end) {
    for (auto group = static_cast<int32_t>(begin); group < end; ++group) {
      const int32_t size = step.size(group);
      decltype(step.term(0, 0)) sum{};
      for (int32_t i = 0; i < size; ++i) sum = sum + step.term(group, i);
      step.finish(group, sum);
    }
  });
}

}  // namespace torchext
