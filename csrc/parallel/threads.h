// PyTorch's CPU thread pool.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

namespace torchext {

int64_t thread_count();

// Calls body(begin, end) on pieces of [0, count) that hold at least `grain` indices. Rethrows what it throws.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// Calls body(index) for tasks of unequal size: each thread takes the next one when it is free.
template <class Body>
void parallel_tasks(int64_t count, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel_for(count, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t index = next++; index < count; index = next++) body(index);
  });
}

}  // namespace torchext
