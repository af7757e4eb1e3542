// Sizes the workers' buffers, and runs again the items for which they were too small.
#include <algorithm>

#include "core/errors.h"
#include "decode/search/job.h"
#include "parallel/algorithms.h"

namespace torchext::decode {
namespace {

constexpr int64_t kMostCandidates = 1 << 29;
constexpr int32_t kLargestPageBits = 14;
constexpr int64_t kMostStored = (int64_t{1} << 31) - (1 << kLargestPageBits);
constexpr int64_t kMostBatchOutputs = 1 << 30;

// What each worker has room for in one frame.
struct Sizes {
  int64_t tokens;
  int64_t candidates;
  int64_t usual_tokens;  // the history is sure to suffice if no frame has more

  int64_t groups() const { return candidates + (candidates / 2); }

  int64_t bytes(int64_t pdfs) const {
    return (2 * tokens * sizeof(Token)) + (candidates * sizeof(Candidate)) + (groups() * sizeof(Group)) +
           (table_quads(candidates) * sizeof(Quad<int32_t>)) + (pdfs * sizeof(double));
  }

  // In tokens. With room for k frames, each checkpoint takes one away, so k (k - 1) / 2 frames get through.
  int64_t most_history(int64_t length) const { return smaller((length + 1) * tokens, kMostStored); }
  int64_t least_history(int64_t length) const {
    const auto frames = static_cast<int64_t>(std::sqrt(2.0 * (length + 1))) + 4;
    return smaller(frames * (usual_tokens + 1), most_history(length));
  }
};

// Frameless arcs add states beyond max_active, and several arcs lead to each.
Sizes first_sizes(const Job& job, int64_t memory) {
  constexpr int64_t kLargestGuess = 20'000;
  constexpr int64_t kSpare = 2048;
  constexpr int64_t kUsualTokens = 512;
  const int64_t affordable = 1 + (memory / 1024);
  const int64_t active = smaller<int64_t>(job.options.max_active, kLargestGuess);
  const int64_t tokens =
      std::min({active + (active / 4) + kSpare, int64_t{job.graph.states} + 1, affordable});
  return {tokens, smaller((2 * tokens) + kSpare, affordable), smaller(tokens, kUsualTokens)};
}

// Grows what was too small for an item, and says whether anything was.
bool grow(Sizes& sizes, const Sizes& tried, const Outcome& outcome, int64_t item, int64_t max_active) {
  const int64_t needed = static_cast<uint32_t>(outcome.count);
  if (outcome.status == Status::kHistoryFull) {
    require(tried.usual_tokens < kMostStored, "max_active: expected one for which 2^31 states are enough to ",
            "remember the frames of ", Item{item}, ", got a larger one");
    sizes.usual_tokens = std::max({sizes.usual_tokens, 2 * tried.usual_tokens, needed + (needed / 4)});
  } else if (outcome.status == Status::kTokensFull || outcome.status == Status::kCandidatesFull) {
    require(needed <= kMostCandidates, "beam: expected one that at most 2^29 arcs of a frame reach, got ",
            needed, " arcs for ", Item{item});
    // A search that has outgrown its buffers is usually still growing, unless max_active holds it.
    const bool has_tokens = outcome.status == Status::kCandidatesFull;
    const bool held = has_tokens && max_active < tried.tokens;
    const int64_t ample = smaller((held ? 2 : 4) * needed, kMostCandidates);
    if (!held) sizes.tokens = larger(sizes.tokens, has_tokens ? ample / 2 : ample);
    sizes.candidates = std::max({sizes.candidates, sizes.tokens, ample});
  } else {
    return outcome.status == Status::kOutputsFull;
  }
  return true;
}

// Starts as many workers as the memory allows. What is left becomes the pool.
void make_workers(Workspace& work, Job& job, const std::vector<Task>& tasks, const Sizes& sizes,
                  int64_t memory) {
  const int64_t pdfs = job.acoustics.scores.sizes[2];
  const int32_t page_bits = smaller(bits_for(sizes.tokens), kLargestPageBits);
  const int64_t page = int64_t{1} << page_bits;
  std::vector<Buffers> workers;
  int64_t reserved = 0;
  int64_t wanted = 0;
  for (const Task& task : tasks) {
    const int64_t pages = divide_up(sizes.least_history(task.length), page);
    const int64_t bytes = sizes.bytes(pdfs) + (pages * page * sizeof(Stored));
    if (std::ssize(workers) == most_workers() || (!workers.empty() && bytes > memory)) break;
    workers.emplace_back().reserved = {static_cast<int32_t>(reserved),
                                       static_cast<int32_t>(reserved + pages)};
    memory -= bytes;
    reserved += pages;
    wanted += divide_up(sizes.most_history(task.length), page) - pages;
  }
  const int64_t count = std::ssize(workers);
  const int64_t page_bytes = (page * sizeof(Stored)) + (count * sizeof(int32_t));
  const int32_t pages = Workspace::array_size(reserved + clamped<int64_t>(memory / page_bytes, 0, wanted));
  job.pool = {work.allocate<Stored>(pages * page),
              page_bits,
              {static_cast<int32_t>(reserved), pages},
              work.filled<int32_t>(1, 0).data};

  const auto give = [&]<class T>(int64_t size, Array<T> Buffers::* buffer) {
    T* all = work.allocate<T>(count * size);
    for (int64_t w = 0; w < count; ++w) workers[w].*buffer = {all + (w * size), static_cast<int32_t>(size)};
  };
  give(sizes.candidates, &Buffers::candidates);
  give(sizes.groups(), &Buffers::groups);
  give(sizes.tokens, &Buffers::active);
  give(sizes.tokens, &Buffers::later);
  give(table_quads(sizes.candidates), &Buffers::slots);
  give(pdfs, &Buffers::row);
  give(smaller<int64_t>(pages, kMostStored / page), &Buffers::pages);
  job.workers = work.upload<Buffers>(workers);
}

// Tasks that have no room for their outputs yet get as much as `outputs.size` says.
void place_outputs(Workspace& work, std::vector<Task>& tasks) {
  int64_t count = 0;
  for (const Task& task : tasks) count += task.outputs.data == nullptr ? task.outputs.size : 0;
  auto* free = work.allocate<Output>(count);
  for (Task& task : tasks) {
    if (task.outputs.data != nullptr) continue;
    task.outputs.data = free;
    free += task.outputs.size;
  }
}

std::vector<Task> first_tasks(const Job& job, const std::vector<int64_t>& lengths, int64_t memory) {
  std::vector<Task> tasks;
  int64_t frames = 0;
  for (int32_t item = 0; item < std::ssize(lengths); ++item) {
    if (!in_range(lengths[item], job.acoustics.scores.sizes[1] + 1)) continue;
    tasks.push_back({item, static_cast<int32_t>(lengths[item]), nullptr, {}});
    frames += lengths[item] + 1;
  }
  std::ranges::stable_sort(tasks, std::greater{}, &Task::length);

  // Few lattices have more edges in their average frame, and few paths more than a word.
  constexpr int64_t kAmpleEdges = 2048;
  const int64_t affordable = memory / 4 / sizeof(Output) / larger<int64_t>(frames, 1);
  const int64_t edges = std::min({kAmpleEdges, affordable, int64_t{job.graph.arcs} + job.graph.states});
  const int64_t each = job.options.lattices ? larger<int64_t>(edges, 1) : 1;
  for (Task& task : tasks) task.outputs.size = smaller<int64_t>(each * (task.length + 1), kMostOutputs);
  return tasks;
}

}  // namespace

std::vector<Outcome> search(Workspace& work, Job job, const std::vector<int64_t>& lengths, int64_t memory) {
  std::vector<Outcome> outcomes(lengths.size(), {.status = Status::kBadLength});
  std::vector<Task> tasks = first_tasks(job, lengths, memory);
  Sizes sizes = first_sizes(job, memory);
  while (!tasks.empty()) {
    place_outputs(work, tasks);
    Workspace attempt = work.nested();
    int64_t frames = 0;
    for (const Task& task : tasks) frames += task.length + 1;
    auto* spans = attempt.allocate<Range>(frames);
    for (Task& task : tasks) spans = (task.spans = spans) + task.length + 1;
    job.tasks = attempt.upload<Task>(tasks);
    make_workers(attempt, job, tasks, sizes, memory);
    job.taken = attempt.filled<int32_t>(1, 0).data;
    const Array<Outcome> reported = attempt.scratch<Outcome>(job.tasks.size);
    job.outcomes = reported.data;
    run(job, work.queue());

    const Sizes tried = sizes;
    std::vector<Task> again;
    for (auto task = tasks.begin(); const Outcome& outcome : attempt.read(reported)) {
      outcomes[task->item] = outcome;
      require(outcome.status != Status::kTooManyOutputs,
              job.options.lattices ? "lattice_beam: expected one that keeps at most 2^26 edges"
                                   : "graph: expected a best path of at most 2^26 words",
              ", got more for ", Item{task->item});
      require(outcome.status != Status::kCycle, "graph: expected no cycle of frameless arcs, got one");
      if (outcome.status == Status::kOutputsFull) task->outputs = {nullptr, outcome.count};
      if (grow(sizes, tried, outcome, task->item, job.options.max_active)) again.push_back(*task);
      ++task;
    }
    sizes.tokens = smaller(sizes.tokens, larger(int64_t{job.graph.states} + 1, tried.tokens * 2));
    int64_t outputs = 0;
    for (const Outcome& outcome : outcomes) {
      outputs +=
          outcome.status == Status::kDone || outcome.status == Status::kOutputsFull ? outcome.count : 0;
    }
    require(outputs <= kMostBatchOutputs,
            "lattice_beam: expected one that keeps at most 2^30 edges of a batch, ", "got one that keeps ",
            outputs);
    tasks = std::move(again);
  }
  return outcomes;
}

}  // namespace torchext::decode
