// Small passes through which tests/test_toolbox.py reaches the launchers and the atomics.
#pragma once

#include "core/workspace.h"

namespace torchext::trial {

// The sum of each group's values, as the three rows of `sums`: by sum_lists, sum_groups and for_each_task.
void sum_by_key(Workspace& work, const Indices& keys, Array<const int64_t> values, Array<int64_t> sums);

// Updates three words with every value: by atomic_add, atomic_min and atomic_max.
template <class T>
void update_words(Workspace& work, Array<const T> values, Array<T> words);

}  // namespace torchext::trial
