// Runs the search as a GPU block does, with several threads to an item, and compares that with one thread.
// Under ThreadSanitizer this also finds a missing barrier. test_crew.py builds it.
#include <algorithm>
#include <array>
#include <barrier>
#include <cstdio>
#include <memory>
#include <numeric>
#include <random>
#include <thread>
#include <tuple>

#include "decode/search/search.h"
#include "decode/search/thread.h"

namespace torchext::decode {
namespace {

constexpr int32_t kMembers = 3;
constexpr int32_t kPdfs = 5;
constexpr int32_t kFrames = 9;

struct Room {
  std::barrier<> barrier{kMembers};
  std::array<std::array<double, kMembers>, 2> values{};
};

class Threads {
 public:
  static constexpr int32_t kSize = kMembers;

  Threads(Room& room, int32_t member) : room_(room), member_(member) {}

  int32_t member() const { return member_; }

  void sync() { room_.barrier.arrive_and_wait(); }
  bool any(bool value) { return largest(value ? 1 : 0) > 0; }
  double largest(double value) { return std::ranges::max(gather(value)); }
  Scanned scan(int32_t count) {
    const auto all = gather(count);
    const auto sum = [&](auto end) { return static_cast<int32_t>(std::accumulate(all.begin(), end, 0.0)); };
    return {sum(all.begin() + member_), sum(all.end())};
  }

  static int32_t add(int32_t* word, int32_t count) { return atomic_add(word, count); }
  static int32_t swap_if(int32_t* word, int32_t expected, int32_t value) {
    return atomic_cas(word, expected, value);
  }
  static double lower(double* word, double value) { return atomic_min(word, value); }
  static double peek(double* word) { return atomic_min(word, kInfinity); }

 private:
  std::array<double, kMembers> gather(double value) {
    auto& values = room_.values.at(turn_ ^= 1);
    values.at(member_) = value;
    sync();
    return values;
  }

  Room& room_;
  int32_t member_;
  int turn_ = 0;
};

// Every third seed has whole scores, and so many ties. Frameless arcs lead to higher states.
struct Problem {
  explicit Problem(int seed) : random(seed) {
    const int32_t states = 5 + below(150);
    const int32_t steps = seed % 3 == 0 ? 1 : 1000;
    const auto score = [&](int32_t spread) { return static_cast<float>(-below(spread * steps)) / steps; };
    for (int32_t state = 0; state < states; ++state) {
      for (const bool frameless : {false, true}) {
        offsets.push_back(static_cast<int32_t>(targets.size()));
        const int32_t later = states - state - 1;
        for (int32_t left = frameless ? smaller(later, below(3))
                                      : below(seed % 10 == 1 && state < 25 ? 1500
                                              : state % 7 == 0             ? 30
                                                                           : 5);
             left > 0; --left) {
          targets.push_back(frameless ? state + 1 + below(later) : below(states));
          pdfs.push_back(frameless ? -1 : below(kPdfs));
          words.push_back(below(3));
          weights.push_back(frameless && seed % 8 == 2 ? 2 : score(2));
        }
      }
      finals.push_back(below(2) == 0 ? score(2) : -kInfinity);
    }
    offsets.push_back(static_cast<int32_t>(targets.size()));
    for (float& value : scores) value = score(seed % 4 + 1);
    job.graph = {states,
                 offsets.back(),
                 offsets.data(),
                 targets.data(),
                 pdfs.data(),
                 words.data(),
                 {weights.data()},
                 {finals.data()},
                 {},
                 {},
                 range.data()};
    job.acoustics.scores = {
        {scores.data(), DType::kFloat32, true, {2, kFrames, kPdfs}, {int64_t{kFrames} * kPdfs, kPdfs, 1}}};
    const int32_t most = 1 + below(80);
    job.options = {1.0 + below(6), most, below(most + 1), true, 1, 1, seed % 5 == 0 ? 1.0 : 0.0,
                   seed % 2 == 0,  2};
    job.units = pdfs.data();
  }

  int32_t below(int32_t count) { return static_cast<int32_t>(random() % count); }

  std::mt19937 random;
  std::vector<int32_t> offsets, targets, pdfs, words;
  std::vector<float> weights, finals;
  std::array<float, size_t{2} * kFrames * kPdfs> scores{};
  std::array<double, 2> range{-2, 2};
  Job job;
};

using Results = std::vector<std::tuple<double, int64_t, int64_t, int64_t>>;

struct Storage {
  Storage(int32_t room, int32_t tokens, int32_t pages) {
    buffers = {make<Candidate>(room),
               make<Group>(room),
               make<Token>(tokens),
               make<Token>(tokens),
               make<Quad<int32_t>>(table_quads(room)),
               make<double>(kPdfs),
               make<int32_t>(pages),
               {0, 1}};
  }

  template <class T>
  Array<T> make(int32_t size) {
    const auto values = std::make_shared<T[]>(size);
    owned.push_back(values);
    return {values.get(), size};
  }

  std::vector<std::shared_ptr<void>> owned;
  Buffers buffers;
};

template <class Work>
Results results_of(Job job, int32_t history_size, const Work& work) {
  constexpr int32_t kRoom = 1 << 16;
  const int32_t pages = (history_size / 4) + 1;
  Storage storage(kRoom, job.graph.states, pages);
  std::vector<Output> outputs(size_t{2} * kRoom);
  std::array<Range, size_t{2} * (kFrames + 1)> spans{};
  std::array<int64_t, size_t{2} * kFrames> pdfs{};
  std::array<Outcome, 2> outcomes{};
  int32_t taken = 0;
  job.pool = {storage.make<Stored>(4 * pages).data, 2, {1, pages}, storage.make<int32_t>(1).data};
  const std::array<Task, 2> tasks{{{0, kFrames, spans.data(), {outputs.data(), kRoom}},
                                   {1, 3, &spans[kFrames + 1], {&outputs[kRoom], kRoom}}}};
  job.tasks = {tasks.data(), 2};
  job.taken = &taken;
  job.workers = {&storage.buffers, 1};
  job.outcomes = outcomes.data();
  job.pdfs = pdfs.data();
  work(job);

  Results results;
  for (const Outcome& outcome : outcomes) {
    const bool done = outcome.status == Status::kDone;
    const size_t first = results.size() + 1;
    results.emplace_back(done ? outcome.score : 0, static_cast<int>(outcome.status), outcome.count, 0);
    for (const Output& output : std::span(outcome.outputs, done ? outcome.count : 0)) {
      results.emplace_back(0, output.frame, output.state, output.arc);
    }
    if (job.options.lattices) std::sort(results.begin() + first, results.end());
  }
  for (const int64_t pdf : pdfs) results.emplace_back(0, pdf, 0, 0);
  return results;
}

void work_alone(const Job& job) {
  Common common{};
  Search<Thread>({}, common, job).work(0, {});
}

void work_together(const Job& job) {
  Common common{};
  Room room;
  const Storage near(12, 8, 0);
  std::vector<std::jthread> members;
  members.reserve(kMembers);
  for (int32_t member = 0; member < kMembers; ++member) {
    members.emplace_back([&, member] { Search<Threads>({room, member}, common, job).work(0, near.buffers); });
  }
}

}  // namespace
}  // namespace torchext::decode

// Prints how many results were compared. The crew has a short history, so it needs checkpoints.
int main(int /*count*/, char** words) {
  using namespace torchext::decode;
  size_t compared = 0;
  for (int seed = 0; seed < std::stoi(words[1]); ++seed) {
    const Problem problem(seed);
    const int32_t frame = problem.job.graph.states + 1;
    const Results expected = results_of(problem.job, frame * (kFrames + 1), work_alone);
    if (results_of(problem.job, frame * 5, work_together) != expected) {
      std::printf("seed %d differs\n", seed);
      return 1;
    }
    compared += expected.size();
  }
  std::printf("%zu\n", compared);
}
