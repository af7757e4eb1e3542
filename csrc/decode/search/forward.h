// One frame of the search, by the rules of docs/decode.md.
//
// Few of a frame's arcs lead to a state that is kept. So a first walk only finds the best score and a
// histogram, which suggests a threshold. A second lists the arcs that reach it as candidates, and the table
// finds each state's best. If those states are too few to settle the cutoff, the threshold is lowered. It so
// decides the work, and never the result.
#pragma once

#include "decode/search/worker.h"

namespace torchext::decode {

template <class Crew>
class Forward : public Worker<Crew> {
  using Base = Worker<Crew>;

 protected:
  using Base::active_, Base::common_, Base::crew_, Base::job_, Base::table_;
  using Base::Base, Base::leads, Base::share, Base::stop, Base::sum;

  // Lists the candidates that have consumed `frames` frames, from the active states of the frame before. The
  // ones that are alive are the new active states. False if the item has stopped.
  TORCHEXT_DEVICE bool advance(int32_t frames) {
    double cutoff = larger(-job_.options.beam, kLowest);
    if (frames == 0) {
      if (job_.graph.states == 0) return stop(Status::kNoPath);
      start();
    } else if (!take_frame(frames - 1, cutoff)) {
      return false;
    }
    return follow_frameless(cutoff);
  }

  TORCHEXT_DEVICE int32_t count_alive(double cutoff) {
    int32_t count = 0;
    share(0, listed_, [&](int32_t entry) {
      count += common_.candidates[entry].alive & (common_.candidates[entry].score >= cutoff ? 1 : 0);
    });
    return sum(count);
  }

  int32_t listed_ = 0;

 private:
  // The histogram's bins are the leading bits of 1 + the distance from a reference: 32 bins an octave.
  static constexpr int32_t kBinShift = 18;
  static constexpr int32_t kBitsOfOne = 127 << (23 - kBinShift);
  // How many more arcs to take than the last frame suggests. Taking too few costs another walk.
  static constexpr float kMargin = 1.25F;

  struct Rank {
    double score;
    int32_t state;

    TORCHEXT_DEVICE bool beats(const Rank& other) const {
      return score > other.score || (score == other.score && state < other.state);
    }
  };

  TORCHEXT_DEVICE Rank rank_of(int32_t entry) const {
    return {common_.candidates[entry].score, common_.candidates[entry].state};
  }

  TORCHEXT_DEVICE void start() {
    crew_.sync();
    if (leads()) {
      common_.candidates[0] = {0.0, 0, -1, -1, 1};
      common_.listed = 1;
    }
    listed_ = 1;
    arcs_per_state_ = 1;
    rebuild_table();
  }

  TORCHEXT_DEVICE bool take_frame(int32_t frame, double& cutoff) {
    const Options& options = job_.options;
    if (this->width() == 0) return stop(Status::kNoPath);
    share(0, kBins, [&](int32_t bin) { common_.bins[bin] = 0; });
    double before = kLowest;
    share(0, active_, [&](int32_t entry) { before = larger(before, common_.active[entry].score); });
    before = crew_.largest(before);
    const double top = this->load_row(frame);
    const double reference = before + top;

    double best = -kInfinity;
    const auto all = [](const Token& /*token*/) { return true; };
    this->template follow<false>(common_.active, {0, active_}, all, [&](int32_t, int32_t, double score) {
      if (!(score <= best)) best = score < kInfinity ? score : kInfinity;
      const auto bits = __builtin_bit_cast(int32_t, static_cast<float>(reference - score) + 1);
      crew_.add(&common_.bins[clamped((bits >> kBinShift) - kBitsOfOne, 0, kBins - 1)], 1);
    });
    best = crew_.largest(best);
    if (best == kInfinity) return stop(Status::kNotANumber);
    if (best == -kInfinity) return stop(Status::kNoPath);
    accumulate_bins();

    cutoff = larger(best - options.beam, kLowest);
    double threshold = 0;
    int32_t states = 0;
    for (float margin = kMargin;; margin *= margin) {
      const float arcs = margin * arcs_per_state_;
      threshold = options.min_active == 0 ? cutoff : smaller(cutoff, reached_by(arcs * options.min_active, reference));
      threshold = smaller(best, larger(threshold, reached_by(arcs * options.max_active, reference)));
      if (!list_candidates(threshold, top)) return false;
      states = count_alive(kLowest);
      arcs_per_state_ = larger(static_cast<float>(listed_) / larger(states, 1), 1.0F);
      const bool has_beam = threshold <= cutoff && states >= options.min_active;
      if (has_beam || states > options.max_active || threshold == kLowest) break;
    }

    // Where the threshold lies above the cutoff this is too few, but still more than max_active.
    const int32_t within = threshold >= cutoff ? states : count_alive(cutoff);
    const int32_t wanted = smaller(clamped(within, options.min_active, options.max_active), states);
    Rank last{cutoff, std::numeric_limits<int32_t>::max()};
    if (wanted != within) last = select(wanted, threshold, best);
    cutoff = last.score;
    if (wanted < states) {
      // They stay in the table, where whatever a frameless arc brings beats them.
      share(0, listed_, [&](int32_t entry) {
        if (!last.beats(rank_of(entry))) return;
        common_.candidates[entry].score = -kInfinity;
        common_.candidates[entry].alive = 0;
      });
      crew_.sync();
    }
    return true;
  }

  // The bins become running totals.
  TORCHEXT_DEVICE void accumulate_bins() {
    const int32_t each = (kBins + crew_.size() - 1) / crew_.size();
    const int32_t begin = smaller(crew_.member() * each, kBins);
    const int32_t end = smaller(begin + each, kBins);
    int32_t total = 0;
    if constexpr (!Crew::kAlone) {
      for (int32_t bin = begin; bin < end; ++bin) total += common_.bins[bin];
      total = crew_.scan(total).before;
    }
    for (int32_t bin = begin; bin < end; ++bin) common_.bins[bin] = total += common_.bins[bin];
    crew_.sync();
  }

  // The first bin whose running total reaches a count, or else the last.
  TORCHEXT_DEVICE int32_t bin_reaching(int32_t count) const {
    int32_t bin = 0;
    for (int32_t half = kBins / 2; half > 0; half /= 2) bin += common_.bins[bin + half - 1] < count ? half : 0;
    return bin;
  }

  // A score that about this many arcs reach.
  TORCHEXT_DEVICE double reached_by(float arcs, double reference) const {
    if (arcs >= static_cast<float>(common_.bins[kBins - 2])) return kLowest;
    const int32_t bin = bin_reaching(static_cast<int32_t>(arcs) + 1);
    return larger(kLowest, reference + 1 - __builtin_bit_cast(float, (bin + 1 + kBitsOfOne) << kBinShift));
  }

  TORCHEXT_DEVICE void append(int32_t source, int32_t arc, double score) {
    const int32_t target = job_.graph.targets[arc];
    job_.graph.expect_state(target);
    const int32_t entry = crew_.add(&common_.listed, 1);
    if (common_.buffers.candidates.has(entry)) common_.candidates[entry] = {score, target, arc, source, 1};
  }

  // After a walk that appended.
  TORCHEXT_DEVICE bool count_listed() {
    crew_.sync();
    listed_ = common_.listed;
    return in_range(listed_, int64_t{common_.buffers.candidates.size} + 1) || stop(Status::kCandidatesFull, listed_);
  }

  TORCHEXT_DEVICE bool list_candidates(double threshold, double top) {
    if (leads()) common_.listed = 0;
    crew_.sync();
    const double heaviest = this->heaviest_arc();
    this->template follow<false>(
        common_.active, {0, active_}, [&](const Token& token) { return (token.score + heaviest) + top >= threshold; },
        [&](int32_t entry, int32_t arc, double score) {
          if (score >= threshold) append(common_.active[entry].state, arc, score);
        });
    if (!count_listed()) return false;
    rebuild_table();
    return true;
  }

  // With room for what frameless arcs usually add.
  TORCHEXT_DEVICE void rebuild_table() {
    this->clear_table(listed_ + (listed_ / 2));
    crew_.sync();
    merge(0);
  }

  // Enters the candidates from `begin` on. The higher score wins a state, and then the lower arc.
  TORCHEXT_DEVICE void merge(int32_t begin) {
    share(begin, listed_, [&](int32_t entry) {
      Candidate& own = common_.candidates[entry];
      int32_t slot = table_.first(own.state);
      for (int32_t expected = -1;;) {
        const int32_t holder = crew_.swap_if(&table_.slots[slot], expected, entry);
        if (holder == expected) {
          if (holder >= 0) common_.candidates[holder].alive = 0;
          return;
        }
        const Candidate& other = common_.candidates[holder];
        if (other.state != own.state) {
          slot = table_.next(slot);
        } else if (own.score > other.score || (own.score == other.score && own.arc < other.arc)) {
          expected = holder;
        } else {
          own.alive = 0;
          return;
        }
      }
    });
    crew_.sync();
  }

  // The k-th best of the candidates that are alive, from 1, all of which score from `worst` to `best`. Each
  // round narrows a range of keys to one bin. Keys are scores, and once those are all equal, states.
  TORCHEXT_DEVICE Rank select(int32_t k, double worst, double best) {
    uint64_t low = sort_key(worst);
    uint64_t high = sort_key(best);
    uint64_t tied = 0;
    const auto for_keys_in_range = [&](const auto& body) {
      share(0, listed_, [&](int32_t entry) {
        const Candidate& own = common_.candidates[entry];
        uint64_t key = sort_key(own.score);
        if (tied != 0) key = key == tied ? ~static_cast<uint32_t>(own.state ^ INT32_MIN) : ~uint64_t{0};
        if (own.alive != 0 && key - low <= high - low) body(entry, key);
      });
      crew_.sync();
    };
    for (int32_t left = listed_; left > kFew;) {
      if (low == high) {
        tied = low;
        low = 0;
        high = UINT32_MAX;
      }
      int32_t shift = 0;
      for (int32_t step = 32; step > 0; step /= 2) {
        if (((high - low) >> (shift + step - 1)) >= kBins) shift += step;
      }
      crew_.sync();
      share(0, kBins, [&](int32_t bin) { common_.bins[bin] = 0; });
      crew_.sync();
      for_keys_in_range([&](int32_t, uint64_t key) { crew_.add(&common_.bins[(high - key) >> shift], 1); });
      accumulate_bins();
      const int32_t bin = bin_reaching(k);
      const int32_t better = bin == 0 ? 0 : common_.bins[bin - 1];
      left = common_.bins[bin] - better;
      k -= better;
      high -= static_cast<uint64_t>(bin) << shift;
      low = high - smaller(high - low, (uint64_t{1} << shift) - 1);
    }

    for_keys_in_range([&](int32_t entry, uint64_t) { common_.few[crew_.add(&common_.gathered, 1) % kFew] = entry; });
    const int32_t count = smaller(common_.gathered, kFew);
    share(0, count, [&](int32_t index) {
      const Rank own = rank_of(common_.few[index]);
      int32_t place = 1;
      for (int32_t other = 0; other < count; ++other) place += rank_of(common_.few[other]).beats(own) ? 1 : 0;
      if (place == k) common_.chosen = common_.few[index];
    });
    crew_.sync();
    if (leads()) common_.gathered = 0;
    return rank_of(common_.chosen);
  }

  // Each round starts from the candidates that the last one added. A source is stored inverted, which marks
  // the arc as frameless.
  TORCHEXT_DEVICE bool follow_frameless(double cutoff) {
    for (int32_t begin = 0, round = 0;; ++round) {
      // A candidate of round r ends a path through r states.
      if (round > listed_) return stop(Status::kCycle);
      const int32_t end = listed_;
      this->template follow<true>(
          common_.candidates, {begin, end}, [&](const Candidate& own) {
            if (own.alive != 0) job_.graph.expect_arcs(own.state);
            return own.alive != 0;
          },
          [&](int32_t entry, int32_t arc, double score) {
            if (score >= cutoff) append(~common_.candidates[entry].state, arc, score);
          });
      if (!count_listed()) return false;
      if (listed_ == end) return true;
      begin = end;
      if (listed_ <= table_.size / 2) {
        merge(begin);
      } else {
        const int32_t added = listed_ - begin;
        remove_dead();
        begin = listed_ - added;
        rebuild_table();
      }
    }
  }

  // In order, and in place.
  TORCHEXT_DEVICE void remove_dead() {
    int32_t kept = 0;
    for (int32_t tile = 0; tile < listed_; tile += crew_.size()) {
      const int32_t entry = tile + crew_.member();
      const Candidate own = entry < listed_ ? common_.candidates[entry] : Candidate{};
      const Scanned scanned = crew_.scan(own.alive);
      if (own.alive != 0) common_.candidates[kept + scanned.before] = own;
      kept += scanned.total;
    }
    listed_ = kept;
    if (leads()) common_.listed = kept;
  }

  float arcs_per_state_ = 1;
};

}  // namespace torchext::decode
