// Takes items forwards through their frames, then backwards to a best path or a lattice.
//
// The history holds the tokens of the latest frames. When it is full and the pool is empty, one frame is kept
// as a checkpoint and the rest is forgotten. The backward pass computes it again, which gives the same
// tokens.
//
//   [checkpoint, its header] [checkpoint, its header] [frame] [frame] ...
//                                                     ^ floor
//
// A header holds the checkpoint's size as its state, and the frame that follows as its arc.
#pragma once

#include "decode/search/forward.h"

namespace torchext::decode {

template <class Crew>
class Search : Forward<Crew> {
  using Base = Forward<Crew>;
  using Base::active, Base::emit, Base::leads, Base::share, Base::stop, Base::table_;
  using Base::active_, Base::alive_, Base::common_, Base::crew_, Base::job_;

 public:
  TORCHEXT_DEVICE Search(Crew crew, Common& common, const Job& job) : Base(crew, common, job) {}

  // `near` is fast memory for the beginnings of the worker's buffers.
  TORCHEXT_DEVICE void work(int32_t worker, const Buffers& near) {
    if (leads()) {
      common_.near = near;
      common_.far = job_.workers[worker];
      if (near.row.size >= common_.far.row.size) common_.far.row.data = near.row.data;
      common_.history_size = 0;
      common_.task_index = worker;
    }
    crew_.sync();
    while (common_.task_index < job_.tasks.size) {
      share(0, kBins, [&](int32_t bin) { common_.bins[bin] = 0; });
      share(0, 3, [&](int32_t turn) { common_.groups[turn] = common_.wides[turn] = 0; });
      if (leads()) {
        common_.task = job_.tasks[common_.task_index];
        common_.outcome = {.outputs = common_.task.outputs.data};
        common_.emitted = common_.floor = common_.first_frame = common_.widest = 0;
      }
      crew_.sync();
      const bool done = search_item();
      crew_.sync();
      if (leads()) {
        Outcome& outcome = common_.outcome;
        if (done) outcome.count = common_.emitted;
        if (done && outcome.count > common_.task.outputs.size) outcome.status = Status::kOutputsFull;
        job_.outcomes[common_.task_index] = outcome;
        common_.task_index = job_.workers.size + atomic_add(job_.taken, 1);
      }
      crew_.sync();
    }
  }

 private:
  TORCHEXT_DEVICE bool search_item() {
    for (int32_t frames = common_.task.length;;) {
      if (!fill_history(frames) || (frames == common_.task.length && !find_end())) return false;
      const int32_t first = common_.first_frame;
      if (job_.options.lattices) {
        if (!prune(first, frames)) return false;
        frames = first - 1;
      }
      for (; frames >= first; --frames) {
        if (!trace(frames)) return false;
      }
      if (frames < 0) return true;
      crew_.sync();
      if (leads()) {
        const int32_t floor = common_.floor -= 1 + history(common_.floor - 1).state;
        common_.first_frame = floor == 0 ? 0 : history(floor - 1).arc;
      }
      crew_.sync();
    }
  }

  TORCHEXT_DEVICE Stored& history(int32_t index) const {
    const int32_t bits = job_.pool.page_bits;
    return job_.pool
        .entries[(int64_t{common_.far.pages.data[index >> bits]} << bits) + (index & ((1 << bits) - 1))];
  }

  // Whether the history has this size, once it has taken what pages it can.
  TORCHEXT_DEVICE bool history_holds(int64_t size) {
    if (size <= common_.history_size) [[likely]] {
      return true;
    }
    crew_.sync();
    const Pool& pool = job_.pool;
    Buffers& own = common_.far;
    while (leads() && size > common_.history_size && own.pages.has(common_.history_size >> pool.page_bits)) {
      const bool reserved = own.reserved.size() > 0;
      const int32_t page = reserved ? own.reserved.begin++ : pool.pages.begin + atomic_add(pool.taken, 1);
      if (page >= pool.pages.end) {
        own.pages.size = 0;
      } else {
        own.pages.data[common_.history_size >> pool.page_bits] = page;
        common_.history_size += 1 << pool.page_bits;
      }
    }
    crew_.sync();
    return size <= common_.history_size;
  }

  // Runs from the last checkpoint, or from the start, until `last` frames are consumed.
  TORCHEXT_DEVICE bool fill_history(int32_t last) {
    int32_t top = common_.floor;
    active_ = this->listed_ = 0;
    this->recent_best_ = top == 0 ? 0 : resume();
    this->arcs_per_state_ = 1;
    for (int32_t frames = common_.first_frame; frames <= last; ++frames) {
      if (!this->advance(frames == 0, frames == 0 ? 0 : this->load_row(frames - 1))) return false;
      if (alive_ > common_.far.active.size) return stop(Status::kTokensFull, alive_);
      if (leads()) common_.widest = larger(common_.widest, alive_);
      if (!history_holds(int64_t{top} + alive_)) [[unlikely]] {
        top = common_.floor + active_ + 1;
        if (last < common_.task.length || frames == 0 || alive_ > common_.history_size - top) {
          return stop(Status::kHistoryFull, common_.widest);
        }
        make_checkpoint(top - 1, frames);
      }
      activate(top, frames < last);
      if (leads()) common_.task.spans[frames] = {top, top + alive_};
      top += active_ = alive_;
    }
    crew_.sync();
    return true;
  }

  TORCHEXT_DEVICE void make_checkpoint(int32_t header, int32_t next_frame) {
    share(0, active_, [&](int32_t entry) {
      history(header - 1 - entry) = Stored::scored(active()[entry].state, active()[entry].score);
    });
    crew_.sync();
    if (!leads()) return;
    history(header) = {active_, next_frame, 0};
    common_.floor = header + 1;
    common_.first_frame = next_frame;
  }

  // Makes the last checkpoint's states active, and gives their best score.
  TORCHEXT_DEVICE double resume() {
    const int32_t header = common_.floor - 1;
    active_ = history(header).state;
    double best = kLowest;
    share(0, active_, [&](int32_t entry) {
      const Stored stored = history(header - 1 - entry);
      active()[entry] = {stored.score(), kInfinity, stored.state};
      best = larger(best, stored.score());
      this->template plan<false>(entry, stored.state);
    });
    return crew_.largest(best);
  }

  // The candidates that are alive become the active states, and go into the history from `top` on.
  TORCHEXT_DEVICE void activate(int32_t top, bool goes_on) {
    const auto list = this->candidates();
    const auto tokens = active();
    share(0, this->listed_, [&](int32_t entry) {
      const Candidate own = list[entry];
      if (own.alive == 0) return;
      const int32_t place = crew_.add(&common_.kept, 1);
      if (goes_on) this->template plan<false>(place, own.state);
      Token& token = tokens[place];
      token.score = own.score;
      token.state = own.state;
      history(top + place) = job_.options.lattices ? Stored::scored(own.state, own.score)
                                                   : Stored{own.state, own.arc, own.source};
    });
  }

  TORCHEXT_DEVICE double ending(const Token& token, bool reached_final) const {
    if (!reached_final) return token.score;
    return token.score + times(job_.graph.final_score(token.state), job_.options.graph_scale);
  }

  // The best score, and the lowest state that ends with it.
  TORCHEXT_DEVICE bool find_end() {
    bool reached = false;
    share(0, active_,
          [&](int32_t entry) { reached |= job_.graph.final_score(active()[entry].state) > -kInfinity; });
    reached = crew_.any(reached);
    double best = -kInfinity;
    share(0, active_, [&](int32_t entry) { best = larger(best, ending(active()[entry], reached)); });
    best = resolved(crew_.largest(best));
    if (best == -kInfinity || !(reached || job_.options.allow_partial)) return stop(Status::kNoPath);
    if (!(best < kInfinity)) return stop(Status::kNotANumber);
    double lowest = -kInfinity;
    share(0, active_, [&](int32_t entry) {
      const Token& token = active()[entry];
      if (ending(token, reached) == best) lowest = larger(lowest, -static_cast<double>(token.state));
    });
    const auto state = static_cast<int32_t>(-crew_.largest(lowest));
    if (leads()) {
      common_.outcome.score = best;
      common_.outcome.reached_final = reached;
      common_.step.source = state;
    }
    crew_.sync();
    return true;
  }

  TORCHEXT_DEVICE bool outputs_fit() {
    return static_cast<uint32_t>(common_.emitted) <= kMostOutputs || stop(Status::kTooManyOutputs);
  }

  // Follows the best path back, through frameless arcs and then one that takes a frame.
  TORCHEXT_DEVICE bool trace(int32_t frames) {
    const Range span = common_.task.spans[frames];
    expect_frame_before(span);
    int32_t state = common_.step.source;
    for (int32_t steps = 0; steps < span.size(); ++steps) {
      crew_.sync();
      if (!outputs_fit()) return false;
      share(span.begin, span.end, [&](int32_t entry) {
        const Stored stored = history(entry);
        if (stored.state == state) common_.step = stored;
      });
      crew_.sync();
      const Stored step = common_.step;
      if (step.arc < 0) return true;
      const bool frameless = step.source < 0;
      const int32_t frame = frameless ? frames : frames - 1;
      state = frameless ? ~step.source : step.source;
      if (leads()) {
        const int32_t word = job_.graph.words[step.arc];
        const int64_t first = common_.task.item * job_.acoustics.scores.sizes[1];
        if (!frameless) job_.pdfs[first + frame] = job_.units[step.arc];
        if (word != 0) emit({frame, state, step.arc});
      }
      if (!frameless) return true;
    }
    return stop(Status::kCycle);
  }

  // The history is read backwards, long after it was written. The members in the middle are mostly idle.
  TORCHEXT_DEVICE void expect_frame_before(Range span) const {
    constexpr int32_t kInLine = 128 / sizeof(Stored);
    const int32_t line = crew_.member() - (Crew::kSize / 2);
    const int32_t index = span.begin - 1 - (line * kInLine);
    if (line >= 0 && line * kInLine < span.size() && index >= 0) prefetch(&history(index));
  }

  // What the pass over one frame knows of the lattice's states in the next, which are in `later`.
  struct Next {
    int32_t states;
    double least;  // of their scores plus slacks
  };

  // Emits the lattice's edges that leave the frames from `last` back to `first`.
  TORCHEXT_DEVICE bool prune(int32_t first, int32_t last) {
    Next next{};
    if (last < common_.task.length) next = {common_.later, common_.needed};
    for (int32_t frames = last; frames >= first; --frames) {
      const int32_t emitted = common_.emitted;
      for (bool takes_all = frames == common_.task.length;; takes_all = true) {
        if (!prune_frame(frames, next, takes_all) || !outputs_fit()) return false;
        if (takes_all || common_.unsure == 0) break;
        crew_.sync();
        if (leads()) common_.emitted = emitted;
      }
      const auto later = this->tiered(&Buffers::later);
      double highest = -kInfinity;
      share(0, active_, [&](int32_t entry) {
        const Token token = active()[entry];
        if (token.slack == kInfinity) return;
        later[crew_.add(&common_.gathered, 1)] = token;
        highest = larger(highest, -(token.score + token.slack));
      });
      next.least = -crew_.largest(highest);
      next.states = common_.gathered;
    }
    if (leads()) {
      common_.later = next.states;
      common_.needed = next.least;
    }
    return true;
  }

  TORCHEXT_DEVICE double lattice_beam() const {
    return smaller(job_.options.lattice_beam + rounding(common_.outcome.score), -kLowest);
  }

  // Every edge into a state with this score plus slack reaches the result.
  TORCHEXT_DEVICE static double needed_for(double sum, double beam) {
    return (sum - beam) - (rounding(sum) + rounding(beam));
  }

  // Emits one frame's edges, and leaves their sources among the active states, with their slacks.
  //
  // An edge's slack is its target's, plus what it loses against the best way into that target. That loss is
  // exactly 0 on the best way, so rounding cuts neither the best path nor any state's way in or out.
  //
  // Few states are in the lattice, so unless it `takes_all`, those below a floor are left out. That is wrong
  // only if frameless arcs gain much, and then it sets `unsure`.
  TORCHEXT_DEVICE bool prune_frame(int32_t frames, const Next& next, bool takes_all) {
    const bool ends = frames == common_.task.length;
    const Range span = common_.task.spans[frames];
    expect_frame_before(span);
    this->clear_table(larger(next.states, kFew / 4));
    if (leads()) common_.kept = common_.unsure = 0;
    const double top = ends ? crew_.largest(0.0) : this->load_row(frames);
    if (leads()) common_.gathered = 0;

    const double beam = lattice_beam();
    const double heaviest = heaviest_arc();
    const double needed = needed_for(next.least, beam);
    const double floor = takes_all ? -kInfinity : ((needed - top) - (3 * heaviest)) - 1;
    const auto tokens = active();
    const auto later = this->tiered(&Buffers::later);
    this->fill_table(later, next.states);
    // In reverse, so that one thread meets a chain of frameless arcs from its end.
    share(0, span.size(), [&](int32_t index) {
      const Stored stored = history(span.end - 1 - index);
      const bool may_leave = !ends && (stored.score() + heaviest) + top >= needed;
      if (!may_leave && stored.score() < floor) return;
      const int32_t entry = crew_.add(&common_.kept, 1);
      tokens[entry] = {stored.score(), kInfinity, stored.state};
      if (may_leave) this->template plan<false>(entry, stored.state);
    });
    crew_.sync();
    active_ = common_.kept;
    if (!this->end_plan()) return false;

    const auto add_edge = [&](int32_t entry, int32_t state, int32_t arc, double slack) {
      emit({frames, state, arc});
      const double lowest_source =
          needed_for(tokens[entry].score + slack, beam) - (heaviest + rounding(heaviest));
      if (lowest_source < floor) crew_.add(&common_.unsure, 1);
    };
    const auto keep = [&](int32_t entry, int32_t state, int32_t arc, double slack) {
      if (!(slack <= beam)) return;
      crew_.lower(&tokens[entry].slack, slack);
      add_edge(entry, state, arc, slack);
    };
    share(0, ends ? active_ : 0, [&](int32_t entry) {
      const int32_t state = tokens[entry].state;
      keep(entry, state, job_.graph.leaving(state, true).end,
           common_.outcome.score - ending(tokens[entry], common_.outcome.reached_final));
    });
    this->template walk<false>(
        tokens, [&](const Group& group, int32_t arc, const int32_t& target, double score) {
          const int32_t found = score >= needed ? table_.find(later, target) : -1;
          if (found >= 0)
            keep(group.entry, group.state, arc, (later[found].score - score) + later[found].slack);
        });
    crew_.sync();
    return prune_frameless(beam, add_edge);
  }

  // Lowers slacks along frameless arcs until none changes. One more round then emits the edges.
  template <class AddEdge>
  TORCHEXT_DEVICE bool prune_frameless(double beam, const AddEdge& add_edge) {
    const auto tokens = active();
    this->clear_table(larger(active_, kFew / 4));
    share(0, active_, [&](int32_t entry) { this->template plan<true>(entry, tokens[entry].state); });
    crew_.sync();
    if (!this->end_plan()) return false;
    if (!this->planned_any()) return true;
    this->fill_table(tokens, active_);
    crew_.sync();
    bool settled = false;
    for (int32_t round = 0; round <= active_; ++round) {
      bool found = false;
      bool lowered = false;
      this->template walk<true>(tokens, [&](const Group& group, int32_t arc, int32_t target, double score) {
        const int32_t next = table_.find(tokens, target);
        if (next < 0) return;
        const double slack = (tokens[next].score - score) + crew_.peek(&tokens[next].slack);
        if (!(slack <= beam)) return;
        found = true;
        if (settled) add_edge(group.entry, group.state, arc, slack);
        lowered |= crew_.lower(&tokens[group.entry].slack, slack) > slack;
      });
      if (!crew_.any(found) || settled) return true;
      settled = !crew_.any(lowered);
    }
    return stop(Status::kCycle);
  }

  // No arc adds more than this, besides its frame's score.
  TORCHEXT_DEVICE double heaviest_arc() const {
    const double scale = job_.options.graph_scale;
    return larger(product(job_.graph.score_range[scale < 0 ? 0 : 1], scale), 0.0) +
           larger(job_.options.word_penalty, 0.0);
  }

  // Paths that differ only in the order of their sums count as equal, as in graph.make_lattices.
  TORCHEXT_DEVICE static double rounding(double score) { return 1e-8 + product(fabs(score), 1e-12); }
};

}  // namespace torchext::decode
