#include "io/kaldi/topology.h"

namespace torchext::io {
namespace {

// A few phones' worth of another model's ids has this many out of place, and a slip by hand does not.
constexpr size_t kLeastStrays = 8;
constexpr size_t kSampledIds = 2048;
constexpr int64_t kSampledStates = 1 << 16;

// The different ids that cannot follow the one before them.
struct Strays {
  std::vector<int32_t> ids;
  int32_t before_first = 0;
};

}  // namespace

Topology::Topology(const Call& call)
    : phones_(call.array<int32_t>("phones")),
      states_(call.array<int32_t>("states")),
      hmm_states_(call.array<int32_t>("hmm_states")),
      next_states_(call.array<int32_t>("next_states")) {}

bool Topology::leads_to(int32_t id, int32_t next) const {
  if (next_states_[id] < 0) return hmm_states_[next] == 0;
  return phones_[id] == phones_[next] && next_states_[id] == hmm_states_[next];
}

bool Topology::allows(int32_t id, int32_t next, bool loops_last) const {
  const bool same_state = states_[id] == states_[next];
  if (!loops_last) return is_self_loop(id) ? same_state : leads_to(id, next);
  if (is_self_loop(next)) return same_state;
  if (!is_self_loop(id)) return leads_to(id, next);
  // Any of the state's ways out may have come before its loops. A state's ids are neighbours.
  for (const int32_t direction : {-1, 1}) {
    for (int32_t way = id; way > 0 && way < std::ssize(states_) && states_[way] == states_[id];
         way += direction) {
      if (!is_self_loop(way) && leads_to(way, next)) return true;
    }
  }
  return false;
}

std::string Topology::search(int64_t num_states, size_t count, const Passages& passage, size_t most_ids,
                             size_t least_strays) const {
  std::array<Strays, 2> orders;
  const auto step = [&](int32_t id, int32_t next) {
    if (id == 0 || next == 0) return;
    for (const bool loops_last : {false, true}) {
      Strays& strays = orders.at(loops_last ? 1 : 0);
      if (strays.ids.size() == kLeastStrays || allows(id, next, loops_last)) continue;
      if (strays.ids.empty()) strays.before_first = id;
      if (std::ranges::count(strays.ids, next) == 0) strays.ids.push_back(next);
    }
  };
  // Trying every pair at a state would be quadratic, so each side meets the latest id of the other.
  std::vector<int32_t> entering(num_states), leaving(num_states);
  std::vector<size_t> changes;
  for (size_t index = 0; index < count && most_ids > 0; ++index) {
    const auto [source, target, ids] = passage(index);
    if (ids.empty()) continue;
    if (source < num_states) {
      leaving[source] = ids.front();
      step(entering[source], ids.front());
    }
    const size_t taken = std::min(ids.size(), most_ids);
    // Most steps repeat a self-loop, which is always allowed. Leaving those out takes no branch.
    changes.resize(std::max(changes.size(), taken));
    size_t changed = 0;
    for (size_t i = 1; i < taken; ++i) {
      changes[changed] = i;
      changed += static_cast<size_t>(ids[i - 1] != ids[i]) | static_cast<size_t>(!is_self_loop(ids[i]));
    }
    for (const size_t i : std::span(changes.data(), changed)) step(ids[i - 1], ids[i]);
    if (target < num_states) {
      entering[target] = ids.back();
      step(ids.back(), leaving[target]);
    }
    most_ids -= taken;
  }
  const Strays& fewer = orders.at(orders[0].ids.size() < orders[1].ids.size() ? 0 : 1);
  if (fewer.ids.size() < least_strays) return {};
  return "transition-id " + std::to_string(fewer.ids[0]) + " cannot follow " +
         std::to_string(fewer.before_first);
}

std::string Topology::misstep(int64_t num_states, size_t count, const Passages& passage) const {
  return search(num_states, count, passage, SIZE_MAX, 1);
}

void Topology::check(int64_t num_states, size_t count, const Passages& passage, const char* advice) const {
  if (empty()) return;
  const std::string found =
      search(std::min(num_states, kSampledStates), count, passage, kSampledIds, kLeastStrays);
  require(found.empty(), "the labels do not follow the model's topology, in which ", found,
          ": they are another model's", advice);
}

}  // namespace torchext::io
