// Whether transition-ids follow one another as a model's HMMs allow.
//
// Another model's ids, or pdfs, are often all in range, and only their order gives them away. Kaldi puts a
// state's self-loops either before the transition that leaves it or, by default, after. Both are accepted.
#pragma once

#include <array>
#include <span>

#include "io/call.h"

namespace torchext::io {

// An arc or an edge.
struct Passage {
  int32_t source;
  int32_t target;
  std::span<const int32_t> ids;
};

class Topology {
 public:
  // From the arguments of the call. It is empty if they have none.
  explicit Topology(const Call& call);

  bool empty() const { return states_.empty(); }
  bool is_self_loop(int32_t id) const { return next_states_[id] == hmm_states_[id]; }

  // These take ids that the model has, from `passage(0)` to `passage(count - 1)`.
  using Passages = std::function<Passage(size_t)>;
  // Describes the first step that is not allowed. Empty if there is none.
  std::string misstep(int64_t num_states, size_t count, const Passages& passage) const;
  // For readers: looks at a sample, and fails where so many ids are out of place that they must be another
  // model's. `advice` ends the message.
  void check(int64_t num_states, size_t count, const Passages& passage, const char* advice) const;

 private:
  bool leads_to(int32_t id, int32_t next) const;
  bool allows(int32_t id, int32_t next, bool loops_last) const;
  std::string search(int64_t num_states, size_t count, const Passages& passage, size_t most_ids,
                     size_t least_strays) const;

  // By transition-id: its phone, its transition-state, and the HMM states that it leaves and enters. The
  // latter is -1 at the end of the phone.
  std::span<const int32_t> phones_, states_, hmm_states_, next_states_;
};

}  // namespace torchext::io
