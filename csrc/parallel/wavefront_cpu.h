// The CPU schedule of wavefront.h. Threads share out the jobs (a job is a pair, or a few), and then the
// stripes of each job that is too large for one: a stripe follows the one above it by a block of columns.
//
// A Worker has Params, Carry, Partial and merge(x, y), and
//   JobShape open(job)                            a job without stripes is finished at once
//   Carry top(column)
//   Partial cross(stripe, carries, baton)         replaces each column's carry by the one below the stripe
//   finish(partial)
#pragma once

#include <mutex>
#include <thread>
#include <vector>

#include "core/portable.h"
#include "parallel/threads.h"

namespace torchext {

struct JobShape {
  int32_t stripes = 0;
  int32_t columns = 0;
};

class Baton {
 public:
  static constexpr int32_t kBlock = 512;

  Baton() = default;
  Baton(const std::atomic<int32_t>* above, std::atomic<int32_t>* own) : above_(above), own_(own) {}

  // Calls body(begin, end) on ranges that cover the columns, each once the stripe above is past it.
  template <class Body>
  void carry(int32_t columns, const Body& body) const {
    const int32_t block = own_ == nullptr ? columns : kBlock;
    for (int32_t begin = 0; begin < columns; begin += block) {
      const int32_t end = smaller(begin + block, columns);
      while (above_ != nullptr && above_->load(std::memory_order_acquire) < end) std::this_thread::yield();
      body(begin, end);
      if (own_ != nullptr) own_->store(end, std::memory_order_release);
    }
  }

 private:
  const std::atomic<int32_t>* above_ = nullptr;
  std::atomic<int32_t>* own_ = nullptr;
};

template <class Worker>
void fill_top(const Worker& worker, const JobShape& shape, std::vector<typename Worker::Carry>& carries) {
  if (shape.stripes == 0) return;
  if (std::ssize(carries) < shape.columns) carries.resize(shape.columns);
  for (int32_t column = 0; column < shape.columns; ++column) carries[column] = worker.top(column);
}

template <class Worker>
void relay_job(const typename Worker::Params& params, int64_t job) {
  Worker leader(params);
  const JobShape shape = leader.open(job);
  std::vector<typename Worker::Carry> carries;
  fill_top(leader, shape, carries);
  std::vector<std::atomic<int32_t>> progress(shape.stripes);
  std::vector<typename Worker::Partial> partials(shape.stripes);
  std::atomic<int32_t> next = 0;
  parallel_for(thread_count(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    Worker worker(params);
    worker.open(job);
    for (int32_t stripe = next++; stripe < shape.stripes; stripe = next++) {
      const Baton baton(stripe > 0 ? &progress[stripe - 1] : nullptr, &progress[stripe]);
      partials[stripe] = worker.cross(stripe, carries.data(), baton);
    }
  });
  typename Worker::Partial total{};
  for (const auto& partial : partials) total = Worker::merge(total, partial);
  leader.finish(total);
}

// `cost` is a generous guess at the nanoseconds that a job takes.
template <class Worker>
void run_jobs(const typename Worker::Params& params, int64_t count, double cost) {
  constexpr double kWakingCost = 30e3;
  constexpr int64_t kPiecesPerThread = 16;
  const int64_t threads = thread_count();
  const auto worthwhile = static_cast<int64_t>(kWakingCost / larger(cost, 1.0)) + 1;
  const int64_t piece = threads == 1 ? count + 1 : larger(worthwhile, count / (threads * kPiecesPerThread));
  std::vector<int64_t> large;
  std::mutex large_lock;
  parallel_tasks(divide_up(count, piece), [&](int64_t index) {
    Worker worker(params);
    std::vector<typename Worker::Carry> carries;
    for (int64_t job = index * piece; job < smaller((index + 1) * piece, count); ++job) {
      const JobShape shape = worker.open(job);
      if (threads > 1 && shape.stripes >= 2 * threads && shape.columns >= 4 * threads * Baton::kBlock) {
        const std::scoped_lock guard(large_lock);
        large.push_back(job);
        continue;
      }
      fill_top(worker, shape, carries);
      typename Worker::Partial total{};
      for (int32_t stripe = 0; stripe < shape.stripes; ++stripe) {
        total = Worker::merge(total, worker.cross(stripe, carries.data(), Baton()));
      }
      worker.finish(total);
    }
  });
  for (const int64_t job : large) relay_job<Worker>(params, job);
}

// The Worker for a strip that both devices use.
template <class Strip>
class StripWorker {
 public:
  using Params = typename Strip::Params;
  using Carry = typename Strip::Carry;
  using Partial = typename Strip::Partial;

  explicit StripWorker(const Params& params) : params_(params) {}

  JobShape open(int64_t job) {
    pair_ = params_.pair(job);
    return {static_cast<int32_t>(divide_up(pair_.height, Strip::kRows)), pair_.width};
  }
  Carry top(int32_t column) const { return Strip::top(params_, column); }
  Partial cross(int32_t stripe, Carry* carries, const Baton& baton) const {
    const Params params = params_;  // a copy that no store can alias
    Strip strip;
    baton.carry(strip.begin(params, pair_, stripe * Strip::kRows), [&](int32_t begin, int32_t end) {
      for (int32_t column = begin; column < end; ++column) {
        carries[column] = strip.step(params, carries[column], column);
      }
    });
    return strip.partial(params);
  }
  static Partial merge(const Partial& x, const Partial& y) { return Strip::merge(x, y); }
  void finish(const Partial& total) const { Strip::finish(params_, pair_, total); }

 private:
  Params params_;
  decltype(params_.pair(0)) pair_;
};

}  // namespace torchext
