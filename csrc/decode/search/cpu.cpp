// On the CPU a worker is one thread.
#include "decode/search/search.h"
#include "decode/search/thread.h"
#include "parallel/threads.h"

namespace torchext::decode {

int64_t most_workers() { return thread_count(); }

void run(const Job& job, Queue /*queue*/) {
  parallel_tasks(job.workers.size, [&](int64_t worker) {
    Common common{};
    Search<Thread>({}, common, job).work(static_cast<int32_t>(worker), {});
  });
}

}  // namespace torchext::decode
