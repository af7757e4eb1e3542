// The CPU schedules of pass.h.
#pragma once

#include <string_view>

#include "core/views.h"
#include "parallel/threads.h"

namespace torchext {

// Fewer steps than this take less time than waking a thread.
constexpr int64_t kStepGrain = 4096;
constexpr int64_t kGroupGrain = 8;

// A binding is compiled once for both libraries, so its steps would run on the CPU with the GPU's pointers.
template <class Step>
consteval void refuse_bindings() {
  constexpr std::string_view kSource = __BASE_FILE__;  // NOLINTNEXTLINE(bugprone-sizeof-expression)
  static_assert(sizeof(Step) > 0 && (kSource.ends_with("pass.cpp") || kSource.ends_with("cpu.cpp") ||
                                     kSource.find("/host/") != std::string_view::npos),
                "launch steps from a pass.cpp or a cpu.cpp");
}

template <class Step>
void for_each(const Step& step, int64_t count, Queue /*queue*/, int64_t cost) {
  refuse_bindings<Step>();
  parallel_for(count, divide_up(kStepGrain, larger<int64_t>(cost, 1)), [&](int64_t begin, int64_t end) {
    const Step own = step;  // which no store can alias, so that its fields stay in registers
    for (int64_t index = begin; index < end; ++index) own(index);
  });
}

template <class Step>
void for_each(const Step& step, int64_t count, Queue queue) {
  for_each(step, count, queue, 1);
}

template <class Step>
void for_each_task(const Step& step, int64_t count, Queue /*queue*/) {
  refuse_bindings<Step>();
  parallel_tasks(count, step);
}

template <class Step>
TORCHEXT_DEVICE void sum_some_lists(const Step& step, int32_t first, int32_t lists) {
  for (int32_t list = first; list < first + lists; ++list) {
    const Range entries = step.entries(list);
    decltype(step.load(0)) sum{};
    for (int32_t entry = entries.begin; entry < entries.end; ++entry) sum = sum + step.load(entry);
    step.finish(list, sum);
  }
}

template <class Step>
void sum_lists(const Step& step, int64_t count, Queue /*queue*/) {
  refuse_bindings<Step>();
  parallel_for(count, kStepGrain, [&](int64_t begin, int64_t end) {
    sum_some_lists(step, static_cast<int32_t>(begin), static_cast<int32_t>(end - begin));
  });
}

template <class Step>
void sum_groups(const Step& step, int64_t count, Queue /*queue*/) {
  refuse_bindings<Step>();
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
