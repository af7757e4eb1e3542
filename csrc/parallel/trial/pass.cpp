#include "parallel/pass.h"

#include "parallel/trial/trial.h"

namespace torchext::trial {

void sum_by_key(Workspace& work, const Indices& keys, Array<const int64_t> values, Array<int64_t> sums) {
  const int32_t count = sums.size / 3;
  const Grouping groups = group_by(work, keys, count);
  const auto value = TORCHEXT_LAMBDA(int32_t entry) { return values[groups.members.get(entry, -1)]; };
  sum_lists(
      TORCHEXT_LAMBDA(int32_t group) { return groups.lists[group]; }, value,
      TORCHEXT_LAMBDA(int32_t group, int64_t sum) { sums.set(group, sum); }, count, work.queue());
  sum_groups(
      TORCHEXT_LAMBDA(int32_t group) { return groups.lists[group].size(); },
      TORCHEXT_LAMBDA(int32_t group, int32_t i) { return value(groups.lists[group].begin + i); },
      TORCHEXT_LAMBDA(int32_t group, int64_t sum) { sums.set(count + group, sum); }, count, work.queue());
  const auto walk = TORCHEXT_LAMBDA(int32_t group) {
    int64_t sum = 0;
    for (int32_t i = groups.lists[group].begin; i < groups.lists[group].end; ++i) sum += value(i);
    sums.set((2 * count) + group, sum);
  };
  for_each_task(walk, count, work.queue());
}

template <class T>
void update_words(Workspace& work, Array<const T> values, Array<T> words) {
  const auto update = TORCHEXT_LAMBDA(int32_t i) {
    atomic_add(words.data, values[i]);
    atomic_min(words.data + 1, values[i]);
    atomic_max(words.data + 2, values[i]);
  };
  for_each(update, values.size, work.queue());
}

template void update_words(Workspace&, Array<const int32_t>, Array<int32_t>);
template void update_words(Workspace&, Array<const int64_t>, Array<int64_t>);
template void update_words(Workspace&, Array<const float>, Array<float>);
template void update_words(Workspace&, Array<const double>, Array<double>);

}  // namespace torchext::trial
