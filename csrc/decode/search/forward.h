// One frame of the search, by the rules of docs/decode.md.
//
// Few of a frame's arcs lead to a state that is kept. So a first walk only finds the best score and a
// histogram, which suggests a threshold. A second lists the arcs that reach it as candidates, and the table
// finds each state's best. If those states are too few to settle the cutoff, the threshold is lowered. It so
// decides the work, and never the result. A single thread merges while it lists, and often needs no first
// walk.
#pragma once

#include "decode/search/worker.h"

namespace torchext::decode {

// Candidates' keys from `low` to `high`, in bins from the highest. Keys are ordered like scores. Once the
// range has shrunk to one score, `tied`, they are ordered like the states that have it, the lower first.
struct KeyRange {
  uint64_t low;
  uint64_t high;
  uint64_t tied = 0;

  TORCHEXT_DEVICE uint64_t key(double score, int32_t state) const {
    const uint64_t own = sort_key(score);
    if (tied == 0) return own;
    return own > tied ? UINT64_MAX : own < tied ? 0 : (int64_t{1} << 32) - state;
  }
  TORCHEXT_DEVICE int32_t shift() const { return larger(bits_for_range() - kBinBits, 0); }
  TORCHEXT_DEVICE int32_t bin(double score, int32_t shift) const {
    return static_cast<int32_t>(((high - sort_key(score)) >> shift) % kBins);
  }

  TORCHEXT_DEVICE void narrow(int32_t bin) {
    const int32_t bits = shift();
    high -= static_cast<uint64_t>(bin) << bits;
    low = high - smaller(high - low, (uint64_t{1} << bits) - 1);
    if (low == high && tied == 0) *this = {1, uint64_t{1} << 33U, low};
  }

 private:
  TORCHEXT_DEVICE int32_t bits_for_range() const {
#ifdef __CUDA_ARCH__
    return 64 - __clzll(static_cast<long long>(high - low));
#else
    return static_cast<int32_t>(std::bit_width(high - low));
#endif
  }
};

template <class Crew>
class Forward : public Worker<Crew> {
  using Base = Worker<Crew>;

 protected:
  using Base::active, Base::candidates, Base::common_, Base::crew_, Base::job_, Base::table_;
  using Base::Base, Base::leads, Base::share, Base::stop;

  // Leaves the new active states as the candidates that are alive. False if the item has stopped. Unless it
  // starts, it needs the walk from the active states to be planned, and the frame's row with its `top` score.
  TORCHEXT_DEVICE bool advance(bool starts, double top) {
    double cutoff = larger(-job_.options.beam, kLowest);
    return (starts ? start() : take_frame(top, cutoff)) && follow_frameless(cutoff);
  }

  int32_t listed_ = 0;
  int32_t alive_ = 0;
  // These only guide the threshold. A negative width is no guess.
  double recent_best_ = 0;
  float arcs_per_state_ = 1;
  double width_ = -1;
  int32_t merged_ = 0;

 private:
  // The histogram's bins are the leading bits of 1 + the distance from a reference: 32 bins an octave.
  static constexpr int32_t kBinShift = 18;
  static constexpr int32_t kBitsOfOne = 127 << (23 - kBinShift);
  // How many more arcs to take than the last frame suggests. Taking too few costs two more walks.
  static constexpr float kMargin = 1.25F;
  static constexpr double kWider = 1.15;

  TORCHEXT_DEVICE void zero_counts() {
    if (!leads()) return;
    common_.listed = common_.kept = common_.gathered = 0;
    common_.lost = common_.within = common_.lost_within = common_.revived = 0;
  }

  TORCHEXT_DEVICE bool start() {
    if (job_.graph.states == 0) return stop(Status::kNoPath);
    listed_ = alive_ = 1;
    width_ = -1;
    zero_counts();
    this->clear_table(kFew);
    if (leads()) {
      candidates()[common_.listed++] = {0.0, 0, 1, -1, -1};
      this->template plan<true>(0, 0);
    }
    crew_.sync();
    this->fill_table(candidates(), 1);
    return true;
  }

  // Steps 2 and 3. It plans the frameless arcs of the states that it keeps, and perhaps of others.
  TORCHEXT_DEVICE bool take_frame(double top, double& cutoff) {
    const Options& options = job_.options;
    if (!this->end_plan()) return false;
    if (common_.far.row.size == 0) return stop(Status::kNoPath);
    const double reference = recent_best_ + top;
    for (float margin = kMargin;; margin *= margin) {
      // A single thread needs no survey if it can guess how far below the best score the cutoff lies.
      const bool guesses = Base::kAlone && width_ >= 0 && margin == kMargin;
      const double best = guesses ? list_merged(kLowest, width_) : survey(reference);
      if (!(fabs(best) < kInfinity)) return stop(best < 0 ? Status::kNoPath : Status::kNotANumber);
      recent_best_ = best;
      cutoff = larger(best - options.beam, kLowest);
      zero_counts();
      const double threshold =
          guesses ? larger(best - width_, kLowest) : suggested_threshold(margin, reference, best, cutoff);
      const KeyRange keys{sort_key(threshold), sort_key(best)};
      if constexpr (Base::kAlone) {
        if (!guesses) list_merged(threshold, kInfinity);
        if (!this->fits(listed_)) return false;
        count_merged(keys, threshold, cutoff);
      } else {
        if (!list_candidates(threshold)) return false;
        merge_and_count(keys, cutoff);
      }

      const int32_t states = listed_ - common_.lost;
      // Where the threshold lies above the cutoff this is too few, but still more than max_active.
      const int32_t within = common_.within - common_.lost_within;
      alive_ = smaller(clamped(within, options.min_active, options.max_active), states);
      const int32_t arcs = listed_ + (Base::kAlone ? merged_ : 0);
      arcs_per_state_ = static_cast<float>(larger(arcs, 1)) / static_cast<float>(larger(states, 1));
      const bool has_beam = threshold <= cutoff && states >= options.min_active;
      const bool settled = has_beam || states > options.max_active || threshold == kLowest;
      if (!settled || (alive_ == states && alive_ == within)) {
        share(0, kBins, [&](int32_t bin) { common_.bins[bin] = 0; });
        if (!settled) {
          if (!plan_again()) return false;
          continue;
        }
        if constexpr (Base::kAlone) split({0, 0}, 0);
      } else {
        find_bins(alive_, alive_);
        select(keys);
        if (alive_ != within) cutoff = common_.cutoff;
      }
      const bool steady = within >= 2 * int64_t{options.min_active} || alive_ == options.max_active;
      width_ = !steady            ? -1
               : alive_ == within ? options.beam
                                  : smaller(kWider * (best - cutoff), options.beam);
      return true;
    }
  }

  // A crew has replaced its plan by that of the frameless arcs.
  TORCHEXT_DEVICE bool plan_again() {
    if constexpr (Base::kAlone) return true;
    if (!this->end_plan()) return false;
    share(0, this->active_, [&](int32_t entry) { this->template plan<false>(entry, active()[entry].state); });
    crew_.sync();
    return this->end_plan();
  }

  // One that somewhat more arcs reach than states are wanted, by the bins of `survey`.
  TORCHEXT_DEVICE double suggested_threshold(float margin, double reference, double best, double cutoff) {
    const Options& options = job_.options;
    const auto arcs_for = [&](int32_t states) {
      return static_cast<int32_t>(smaller(margin * arcs_per_state_ * states, 2e9F)) + 1;
    };
    find_bins(arcs_for(options.min_active), arcs_for(options.max_active));
    const double threshold = options.min_active == 0 ? cutoff : smaller(cutoff, floor_of(0, reference));
    return smaller(best, larger(threshold, floor_of(1, reference)));
  }

  // The best score of an arc, or +inf if one is NaN. It fills the bins.
  TORCHEXT_DEVICE double survey(double reference) {
    double best = -kInfinity;
    bool finite = true;
    this->template walk<false>(active(), [&](const Group&, int32_t, int32_t, double score) {
      best = larger(best, score);
      finite &= score < kInfinity;
      const auto bits = __builtin_bit_cast(int32_t, static_cast<float>(reference - score) + 1);
      crew_.add(&common_.bins[clamped((bits >> kBinShift) - kBitsOfOne, 0, kBins - 1)], 1);
    });
    return crew_.largest(finite ? best : kInfinity);
  }

  // Finds where the bins' running total reaches each count, or else the last bin, and zeroes them.
  TORCHEXT_DEVICE void find_bins(int32_t first, int32_t second) {
    constexpr int32_t kEach = (kBins + Crew::kSize - 1) / Crew::kSize;
    const int32_t begin = crew_.member() * kEach;
    int32_t before = 0;
    if constexpr (!Base::kAlone) {
      for (int32_t i = 0; i < kEach; ++i) before += begin + i < kBins ? common_.bins[begin + i] : 0;
      before = crew_.scan(before).before;
    }
    for (int32_t i = 0; i < kEach && begin + i < kBins; ++i) {
      const Reached own{begin + i, before, common_.bins[begin + i]};
      common_.bins[own.bin] = 0;
      const auto holds = [&](int32_t count) {
        return own.before < count && (count <= own.before + own.inside || own.bin == kBins - 1);
      };
      if (holds(first)) common_.reached[0] = own;
      if (holds(second)) common_.reached[1] = own;
      before += own.inside;
    }
    crew_.sync();
  }

  // About the lowest score in a bin that was found after `survey`.
  TORCHEXT_DEVICE double floor_of(int32_t found, double reference) const {
    const int32_t next = common_.reached[found].bin + 1;
    const float distance = __builtin_bit_cast(float, (next + kBitsOfOne) << kBinShift) - 1;
    return next == kBins ? kLowest : larger(kLowest, reference - distance);
  }

  TORCHEXT_DEVICE bool end_listing() {
    crew_.sync();
    listed_ = common_.listed;
    return this->fits(listed_);
  }

  // It leaves an empty table, with room for what frameless arcs usually add.
  TORCHEXT_DEVICE bool list_candidates(double threshold) {
    constexpr int32_t kUsual = Crew::kSize - 1;
    this->clear_table(kUsual);
    const auto list = candidates();
    const auto room = static_cast<uint32_t>(common_.far.candidates.size);
    this->template walk_groups<false>(active(), [&](const auto& arcs, const Group& group, double from) {
      const Steps steps = arcs.follow(group, from);
      const Quad<double>& scores = steps.scores;
      int32_t count = 0;
      for_quad([&](int32_t i) { count += scores[i] >= threshold ? 1 : 0; });
      int32_t entry = crew_.add(&common_.listed, count);
      if (static_cast<uint32_t>(entry) + count > room) return;
      for_quad([&](int32_t i) {
        if (scores[i] >= threshold)
          list[entry++] = {scores[i], steps.targets[i], 1, quad_of(group.begin) + i, group.state};
      });
    });
    if (!end_listing()) return false;
    if (listed_ > table_.size / 3) {
      this->clear_table(listed_ + (listed_ / 8));
      crew_.sync();
    }
    return true;
  }

  TORCHEXT_DEVICE bool list_frameless(double cutoff) {
    const auto list = candidates();
    const auto room = static_cast<uint32_t>(common_.far.candidates.size);
    this->template walk<true>(list, [&](const Group& group, int32_t arc, int32_t target, double score) {
      // One condition, so that all three loads overlap.
      if (!(score >= cutoff) | ((target | (list[group.entry].alive - 1)) < 0)) return;
      const int32_t entry = crew_.add(&common_.listed, 1);
      if (static_cast<uint32_t>(entry) < room) list[entry] = {score, target, 1, arc, ~group.state};
    });
    return end_listing();
  }

  TORCHEXT_DEVICE static bool beats(double score, const int32_t& arc, const Candidate& other) {
    return score > other.score || (score == other.score && arc < other.arc);
  }

  // Enters a candidate, and gives the one that so loses its state, or -1.
  template <class List>
  TORCHEXT_DEVICE int32_t merge(const List& list, int32_t entry, double score, int32_t state) {
    int32_t slot = table_.first(state);
    for (int32_t expected = -1;;) {
      const int32_t holder = crew_.swap_if(&table_.slots[slot], expected, entry);
      if (holder == expected) return holder;
      const Candidate& other = list[holder];
      if (other.state != state) {
        slot = table_.next(slot);
      } else if (beats(score, list[entry].arc, other)) {
        expected = holder;
      } else {
        return entry;
      }
    }
  }

  // The bins get the keys of the candidates that stay alive. Their frameless arcs are planned already, so
  // that the offsets arrive during the merge.
  TORCHEXT_DEVICE void merge_and_count(const KeyRange& keys, double cutoff) {
    const auto list = candidates();
    const int32_t shift = keys.shift();
    const auto count = [&](double score, int32_t change, int32_t* within) {
      if (score >= cutoff) crew_.add(within, 1);
      crew_.add(&common_.bins[keys.bin(score, shift)], change);
    };
    share(0, listed_, [&](int32_t entry) {
      const double score = list[entry].score;
      const int32_t state = list[entry].state;
      const Range frameless = job_.graph.leaving(state, true);
      count(score, 1, &common_.within);
      const int32_t loser = merge(list, entry, score, state);
      if (loser != entry) this->template plan<true>(entry, state, frameless);
      if (loser < 0) return;
      list[loser].alive = 0;
      crew_.add(&common_.lost, 1);
      count(list[loser].score, -1, &common_.lost_within);
    });
    crew_.sync();
  }

  // For a single thread, which can replace a loser in place. Lists the best arc into each state, of those
  // that reach the threshold and are within `width` of the best so far. Gives the best score, as `survey`
  // does.
  [[gnu::flatten]] TORCHEXT_DEVICE double list_merged(double threshold, double width) {
    const Array<Candidate> list = common_.far.candidates;
    this->clear_table(listed_ + (listed_ / 2));
    Table table = table_;
    int32_t listed = 0;
    int32_t arcs = 0;
    double best = -kInfinity;
    this->template walk<false>(
        active(), [&](const Group& group, int32_t arc, const int32_t& target, double score) {
          if (score < threshold) return;
          if (!(score <= best)) [[unlikely]] {
            best = score < kInfinity ? score : kInfinity;
            threshold = larger(threshold, best - width);
          }
          ++arcs;
          if (!list.has(listed)) [[unlikely]] {
            ++listed;
            return;
          }
          // Whether the state is new, and whether the arc wins, cannot be predicted. So neither is a branch:
          // an empty slot stands for the list's next entry, and a loser goes there too.
          const auto next = static_cast<uint32_t>(listed);
          list.data[next].score = -kInfinity;
          list.data[next].state = target;
          int32_t slot = table.first(target);
          const auto entry_of = [&] { return smaller<uint32_t>(table.slots[slot], next); };
          while (list.data[entry_of()].state != target) slot = table.next(slot);
          const uint32_t entry = table.slots[slot] = entry_of();
          const Candidate& other = list.data[entry];
          const uint32_t loses = score == other.score ? arc > other.arc : score < other.score;
          list.data[larger(entry, next & -loses)] = {score, target, 1, arc, group.state};
          listed += entry == next ? 1 : 0;
          if (listed <= table.size / 2) return;
          this->clear_table(listed + (listed / 2));
          this->fill_table(list.data, listed);
          table = table_;
        });
    listed_ = listed;
    merged_ = arcs - listed;
    return best;
  }

  // What `merge_and_count` leaves. Candidates that were listed before the best was known may fall short.
  TORCHEXT_DEVICE void count_merged(const KeyRange& keys, double threshold, double cutoff) {
    const int32_t shift = keys.shift();
    int32_t within = 0;
    for (Candidate& own : std::span(common_.far.candidates.data, listed_)) {
      if (own.score >= threshold) {
        job_.graph.expect_state(own.state);
        within += own.score >= cutoff ? 1 : 0;
        ++common_.bins[keys.bin(own.score, shift)];
      } else {
        drop(own);
        ++common_.lost;
      }
    }
    common_.listed = listed_;
    common_.within = within;
  }

  // It stays in the table, where whatever a frameless arc brings beats it.
  TORCHEXT_DEVICE static void drop(Candidate& candidate) {
    candidate.score = -kInfinity;
    candidate.alive = 0;
  }

  // Keeps the best `alive_` candidates, and sets the cutoff to the worst of those. `reached` has its bin.
  TORCHEXT_DEVICE void select(KeyRange keys) {
    int32_t wanted = alive_;
    for (;;) {
      const Reached found = common_.reached[0];
      wanted -= found.before;
      keys.narrow(found.bin);
      if (found.inside <= clamped(listed_ / 32, kFew / 8, kFew)) break;
      const auto list = candidates();
      const int32_t shift = keys.shift();
      share(0, listed_, [&](int32_t entry) {
        const Candidate& own = list[entry];
        const uint64_t key = keys.key(own.score, own.state);
        if (own.alive != 0 && key >= keys.low && key <= keys.high)
          crew_.add(&common_.bins[(keys.high - key) >> shift], 1);
      });
      crew_.sync();
      find_bins(wanted, wanted);
    }
    split(keys, wanted);
  }

  // Keeps the candidates above a range that holds few, and the best `wanted` of those.
  TORCHEXT_DEVICE void split(const KeyRange& keys, int32_t wanted) {
    const auto list = candidates();
    const auto settle = [&](int32_t entry, int32_t state, bool keeps) {
      if (!keeps) {
        drop(list[entry]);
      } else if constexpr (Base::kAlone) {
        this->template plan<true>(entry, state);
        job_.graph.expect_arcs(job_.graph.leaving(state, false));
      }
    };
    share(0, listed_, [&](int32_t entry) {
      const Candidate& own = list[entry];
      const Contender contender{own.score, own.state, entry};
      if (own.alive == 0) return;
      const uint64_t key = keys.key(contender.score, contender.state);
      if (key < keys.low || key > keys.high) {
        settle(entry, contender.state, key > keys.high);
      } else {
        common_.few[static_cast<uint32_t>(crew_.add(&common_.gathered, 1)) % kFew] = contender;
      }
    });
    crew_.sync();
    if (wanted == 0) return;
    const int32_t count = smaller(common_.gathered, kFew);
    share(0, count, [&](int32_t index) {
      const Contender own = common_.few[index];
      int32_t place = 1;
      TORCHEXT_NO_UNROLL
      for (int32_t i = 0; i < count; ++i) {
        const Contender other = common_.few[i];
        place += other.score > own.score || (other.score == own.score && other.state < own.state) ? 1 : 0;
      }
      if (place == wanted) common_.cutoff = own.score;
      settle(own.entry, own.state, place <= wanted);
    });
    crew_.sync();
  }

  // Step 4. Each round starts from the candidates that the last one added.
  TORCHEXT_DEVICE bool follow_frameless(double cutoff) {
    for (int32_t round = 0; this->end_plan(); ++round) {
      if (!this->planned_any()) {
        alive_ += common_.revived;
        return true;
      }
      // A candidate of round r ends a path through r states.
      if (round > listed_) return stop(Status::kCycle);
      int32_t begin = listed_;
      if (!list_frameless(cutoff)) return false;
      if (!table_.holds(Base::kAlone ? listed_ + (listed_ / 2) : listed_)) [[unlikely]] {
        begin = make_room(listed_ - begin);
      }
      const auto list = candidates();
      share(begin, listed_, [&](int32_t entry) {
        const int32_t state = list[entry].state;
        const Range frameless = job_.graph.leaving(state, true);
        const int32_t loser = merge(list, entry, list[entry].score, state);
        if (loser >= 0) list[loser].alive = 0;
        if (loser == entry) return;
        if (loser < 0 || list[loser].score == -kInfinity) crew_.add(&common_.revived, 1);
        this->template plan<true>(entry, state, frameless);
      });
      crew_.sync();
    }
    return false;
  }

  // Removes the dead candidates, in order and in place, and makes a larger table of all but the last `added`.
  // Gives where those begin.
  TORCHEXT_DEVICE int32_t make_room(int32_t added) {
    const auto list = candidates();
    int32_t kept = 0;
    for (int32_t tile = 0; tile < listed_; tile += Crew::kSize) {
      const int32_t entry = tile + crew_.member();
      const Candidate own = entry < listed_ ? list[entry] : Candidate{};
      const Scanned scanned = crew_.scan(own.alive);
      if (own.alive != 0) list[kept + scanned.before] = own;
      kept += scanned.total;
    }
    listed_ = kept;
    if (leads()) common_.listed = kept;
    this->clear_table(kept + (kept / 2));
    crew_.sync();
    this->fill_table(list, kept - added);
    crew_.sync();
    return kept - added;
  }
};

}  // namespace torchext::decode
