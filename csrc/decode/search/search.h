// Takes items forwards through their frames, then backwards to a best path or a lattice.
//
// The history holds the tokens of the latest frames. When it is full, one frame is kept as a checkpoint and
// the rest is forgotten. The backward pass computes it again, which gives the same tokens.
//
//   [checkpoint, its header] [checkpoint, its header] [frame] [frame] ...
//                                                     ^ floor_
//
// A header holds the checkpoint's size as its state, and the frame that follows as its arc.
#pragma once

#include "decode/search/forward.h"

namespace torchext::decode {

template <class Crew>
class Search : Forward<Crew> {
  using Base = Forward<Crew>;
  using Base::active_, Base::common_, Base::count_, Base::crew_, Base::job_, Base::listed_, Base::status_;
  using Base::emit, Base::leads, Base::share, Base::span_of, Base::stop, Base::table_;

 public:
  TORCHEXT_DEVICE Search(Crew crew, Common<Crew>& common, const Job& job) : Base(crew, common, job) {}

  // `near_row` and `near_slots` are fast memory, which is used where it is large enough.
  TORCHEXT_DEVICE void work(int32_t worker, Array<double> near_row, Array<int32_t> near_slots) {
    if (leads()) {
      Buffers& buffers = common_.buffers = job_.workers[worker];
      if (near_row.size >= this->width()) buffers.row = near_row.data;
      common_.candidates.far = buffers.candidates.data;
      common_.active.far = buffers.active.data;
      common_.later.far = buffers.later;
      common_.near_slots = near_slots;
    }
    for (int32_t index = worker; index < job_.tasks.size;) {
      if (leads()) {
        common_.task = job_.tasks[index];
        common_.kept = common_.gathered = common_.emitted = 0;
      }
      crew_.sync();
      const Outcome outcome = search_item();
      crew_.sync();
      if (leads()) {
        job_.outcomes[index] = outcome;
        common_.chosen = job_.workers.size + atomic_add(job_.taken, 1);
      }
      crew_.sync();
      index = common_.chosen;
    }
  }

 private:
  TORCHEXT_DEVICE Outcome search_item() {
    status_ = Status::kDone;
    floor_ = widest_ = 0;
    reached_final_ = false;
    const int32_t length = common_.task.length;
    for (int32_t frames = length; frames >= 0 && status_ == Status::kDone;) {
      if (!fill_history(frames) || (frames == length && !find_end())) break;
      for (; frames >= first_frame_; --frames) {
        if (!(job_.options.lattices ? prune(frames) : trace(frames))) break;
      }
      if (floor_ > 0) floor_ -= 1 + common_.buffers.history.data[floor_ - 1].state;
    }
    crew_.sync();
    if (status_ == Status::kDone) {
      count_ = common_.emitted;
      if (count_ > common_.task.outputs.size) status_ = Status::kOutputsFull;
    }
    return {status_, reached_final_, best_, count_, common_.task.outputs.data};
  }

  // Runs from the last checkpoint, or from the start, until `last` frames are consumed.
  TORCHEXT_DEVICE bool fill_history(int32_t last) {
    Stored* history = common_.buffers.history.data;
    const bool again = last < common_.task.length;
    crew_.sync();
    first_frame_ = 0;
    if (floor_ > 0) {
      const Stored header = history[floor_ - 1];
      first_frame_ = header.arc;
      load_active({floor_ - 1 - header.state, floor_ - 1});
    }
    int32_t top = floor_;
    for (int32_t frames = first_frame_; frames <= last; ++frames) {
      if (!this->advance(frames)) return false;
      const int32_t states = this->count_alive(kLowest);
      if (states > common_.buffers.active.size) return stop(Status::kTokensFull, states);
      widest_ = larger(widest_, states);
      if (states > common_.buffers.history.size - top) {
        if (again || frames == 0 || active_ + 1 + states > common_.buffers.history.size - floor_) {
          return stop(Status::kHistoryFull, widest_);
        }
        share(0, active_, [&](int32_t entry) {
          history[floor_ + entry] = Stored::scored(common_.active[entry].state, common_.active[entry].score);
        });
        if (leads()) history[floor_ + active_] = {active_, frames, 0};
        top = floor_ += active_ + 1;
        first_frame_ = frames;
        crew_.sync();
      }
      activate(history + top);
      active_ = states;
      if (leads()) span_of(frames) = {top, top + states};
      top += states;
    }
    crew_.sync();
    return true;
  }

  TORCHEXT_DEVICE void activate(Stored* stored) {
    share(0, listed_, [&](int32_t entry) {
      const Candidate own = common_.candidates[entry];
      if (own.alive == 0) return;
      const int32_t place = crew_.add(&common_.kept, 1);
      common_.active[place].score = own.score;
      common_.active[place].state = own.state;
      stored[place] =
          job_.options.lattices ? Stored::scored(own.state, own.score) : Stored{own.state, own.arc, own.source};
    });
    crew_.sync();
    if (leads()) common_.kept = 0;
  }

  // In reverse, so that one thread meets a chain of frameless arcs from its end.
  TORCHEXT_DEVICE void load_active(Range span) {
    const Stored* history = common_.buffers.history.data;
    active_ = span.size();
    share(0, active_, [&](int32_t entry) {
      const Stored stored = history[span.end - 1 - entry];
      common_.active[entry] = {stored.score(), kInfinity, stored.state};
    });
    crew_.sync();
  }

  TORCHEXT_DEVICE double ending(const Token& token) const {
    if (!reached_final_) return token.score;
    return token.score + times(job_.graph.final_score(token.state), job_.options.graph_scale);
  }

  // The best score, and the lowest state that ends with it.
  TORCHEXT_DEVICE bool find_end() {
    bool found = false;
    share(0, active_, [&](int32_t entry) {
      found = found || job_.graph.final_score(common_.active[entry].state) > -kInfinity;
    });
    reached_final_ = crew_.any(found);
    double best = -kInfinity;
    share(0, active_, [&](int32_t entry) { best = larger(best, ending(common_.active[entry])); });
    best_ = resolved(crew_.largest(best));
    if (best_ == -kInfinity || !(reached_final_ || job_.options.allow_partial)) return stop(Status::kNoPath);
    if (!(best_ < kInfinity)) return stop(Status::kNotANumber);
    double lowest = -kInfinity;
    share(0, active_, [&](int32_t entry) {
      const Token& token = common_.active[entry];
      if (ending(token) == best_) lowest = larger(lowest, -static_cast<double>(token.state));
    });
    state_ = static_cast<int32_t>(-crew_.largest(lowest));
    return true;
  }

  TORCHEXT_DEVICE bool outputs_fit() {
    crew_.sync();
    return in_range(common_.emitted, kMostOutputs + 1) || stop(Status::kTooManyOutputs);
  }

  // Follows the best path back from `state_`, through frameless arcs and then one that takes a frame.
  TORCHEXT_DEVICE bool trace(int32_t frames) {
    const Range span = span_of(frames);
    const Stored* history = common_.buffers.history.data;
    for (int32_t steps = 0; steps < span.size(); ++steps) {
      share(span.begin, span.end, [&](int32_t entry) {
        if (history[entry].state == state_) common_.step = history[entry];
      });
      if (!outputs_fit()) return false;
      const Stored step = common_.step;
      crew_.sync();
      if (step.arc < 0) return true;
      const bool frameless = step.source < 0;
      const int32_t frame = frameless ? frames : frames - 1;
      state_ = frameless ? ~step.source : step.source;
      // The last member has the least other work.
      if (crew_.member() == crew_.size() - 1) {
        const int32_t word = job_.graph.words[step.arc];
        const int64_t first = common_.task.item * job_.acoustics.scores.sizes[1];
        if (!frameless) job_.pdfs[first + frame] = job_.units[step.arc];
        if (word != 0) emit({frame, state_, step.arc});
      }
      if (!frameless) return true;
    }
    return stop(Status::kCycle);
  }

  template <class List>
  TORCHEXT_DEVICE void index(List& list, int32_t count) {
    this->clear_table(count);
    crew_.sync();
    share(0, count, [&](int32_t entry) {
      int32_t slot = table_.first(list[entry].state);
      while (crew_.swap_if(&table_.slots[slot], -1, entry) >= 0) slot = table_.next(slot);
    });
    crew_.sync();
  }

  // Emits the lattice's edges that leave one frame's states, and leaves those states in `later`.
  //
  // An edge's slack is its target's, plus what it loses against the best way into that target. That loss is
  // exactly 0 on the best way, so rounding cuts neither the best path nor any state's way in or out.
  TORCHEXT_DEVICE bool prune(int32_t frames) {
    const Graph& graph = job_.graph;
    const double beam = smaller(job_.options.lattice_beam + rounding(best_), -kLowest);
    load_active(span_of(frames));
    const auto keep = [&](int32_t entry, int32_t arc, double slack) {
      if (!(slack <= beam)) return;
      crew_.lower(&common_.active[entry].slack, slack);
      emit({frames, common_.active[entry].state, arc});
    };
    if (frames == common_.task.length) {
      share(0, active_, [&](int32_t entry) {
        const Token& token = common_.active[entry];
        keep(entry, graph.leaving(token.state, true).end, best_ - ending(token));
      });
    } else {
      const double top = this->load_row(frames);
      const double heaviest = this->heaviest_arc();
      const double needed = needed_for(common_.later, later_, beam);
      index(common_.later, later_);
      this->template follow<false>(
          common_.active, {0, active_}, [&](const Token& token) { return (token.score + heaviest) + top >= needed; },
          [&](int32_t entry, int32_t arc, double score) {
            const int32_t found = score >= needed ? table_.find(common_.later, graph.targets[arc]) : -1;
            if (found < 0) return;
            const Token& target = common_.later[found];
            keep(entry, arc, (target.score - score) + target.slack);
          });
    }
    crew_.sync();
    if (!prune_frameless(frames, beam)) return false;

    share(0, active_, [&](int32_t entry) {
      if (common_.active[entry].slack <= beam) common_.later[crew_.add(&common_.kept, 1)] = common_.active[entry];
    });
    crew_.sync();
    later_ = common_.kept;
    if (!outputs_fit()) return false;
    if (leads()) common_.kept = 0;
    return true;
  }

  // Lowers slacks along frameless arcs until none changes. One more round then emits the edges.
  TORCHEXT_DEVICE bool prune_frameless(int32_t frames, double beam) {
    const Graph& graph = job_.graph;
    const double heaviest = this->heaviest_arc();
    index(common_.active, active_);
    bool settled = false;
    for (int32_t round = 0; round <= active_ + 1; ++round) {
      const double needed = needed_for(common_.active, active_, beam);
      bool found = false;
      bool lowered = false;
      this->template follow<true>(
          common_.active, {0, active_}, [&](const Token& token) { return token.score + heaviest >= needed; },
          [&](int32_t entry, int32_t arc, double score) {
            const int32_t next = table_.find(common_.active, graph.targets[arc]);
            if (next < 0) return;
            Token& target = common_.active[next];
            const double slack = (target.score - score) + crew_.peek(&target.slack);
            if (!(slack <= beam)) return;
            found = true;
            if (settled) emit({frames, common_.active[entry].state, arc});
            lowered = crew_.lower(&common_.active[entry].slack, slack) > slack || lowered;
          });
      if (!crew_.any(found) || settled) return true;
      settled = !crew_.any(lowered);
    }
    return stop(Status::kCycle);
  }

  // A score that every edge of the lattice into these tokens reaches. It only saves work.
  template <class List>
  TORCHEXT_DEVICE double needed_for(List& list, int32_t count, double beam) {
    double highest = -kInfinity;
    share(0, count, [&](int32_t entry) { highest = larger(highest, -(list[entry].score + list[entry].slack)); });
    const double lowest = -crew_.largest(highest);
    return lowest == kInfinity ? lowest : (lowest - beam) - (rounding(lowest) + rounding(beam));
  }

  // Paths that differ only in the order of their sums count as equal, as in graph.make_lattices.
  TORCHEXT_DEVICE static double rounding(double score) { return 1e-8 + times(fabs(score), 1e-12); }

  int32_t floor_ = 0;
  int32_t first_frame_ = 0;  // of those in the history
  int32_t widest_ = 0;
  bool reached_final_ = false;
  double best_ = 0;
  int32_t state_ = 0;  // of the best path, as far back as it is traced
  int32_t later_ = 0;
};

}  // namespace torchext::decode
