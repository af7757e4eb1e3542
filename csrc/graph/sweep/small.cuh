// The frames of a sweep over a graph that fits a block's shared memory, such as CTC's or a numerator's.
//
// Such a sweep is bound by the latency of one frame, so nothing that a frame waits for comes from global
// memory. Each thread owns a few arcs, whose scores it fetches a frame ahead and puts in shared memory, and a
// few states, whose sums it takes from there. Rows and arc scores alternate between two buffers, which leaves
// one barrier a frame.
#pragma once

#include <bit>
#include <utility>

#include "core/cuda.cuh"
#include "graph/sweep/sweep.h"

namespace torchext::graph {

constexpr int kOwnArcs = 4;

// A thread's arcs, and their scores at one frame.
class OwnArcs {
 public:
  __device__ OwnArcs(const Frames& frames, int count) : frames_(frames), count_(count) {}

  __device__ static int index(int k) { return static_cast<int>(threadIdx.x + (k * blockDim.x)); }

  // Returns false for a prior so large that adding it to the arc's score would round that away.
  __device__ bool set(int k, int32_t item, int32_t t, int32_t pdf, double score) {
    const Reals& scores = frames_.scores;
    const bool exists = index(k) < count_ && in_range(pdf, scores.sizes[2]) && score != -kInfinity &&
                        !std::isinf(frames_.prior(pdf));
    places_[k] = static_cast<const char*>(scores.data) + (scores.offset(item, t, exists ? pdf : 0) * bytes());
    constexpr double kLargestPrior = 1000;
    const double prior = exists ? frames_.scale(0, frames_.prior(pdf)) : 0.0;
    scores_[k] = exists ? score + prior : -kInfinity;
    return std::abs(prior) < kLargestPrior;
  }

  // The block brings each pdf's score into the L2 cache a few frames ahead, and a frame hides that cache's
  // latency.
  __device__ void look_ahead(int32_t item, int32_t t, int32_t pdf) {
    const Reals& scores = frames_.scores;
    if (in_range(pdf, scores.sizes[2]))
      ahead_ = static_cast<const char*>(scores.data) + (scores.offset(item, t, pdf) * bytes());
  }

  // Moves on a frame, after which `left` remain.
  __device__ void advance(int step, int32_t left) {
    constexpr int kFramesAhead = 6;
    const int64_t stride = step * frames_.scores.strides[1] * bytes();
    for (const char*& place : places_) place += stride;
    if (ahead_ == nullptr || left < kFramesAhead) return;
    ahead_ += stride;
    prefetch(ahead_ + (kFramesAhead * stride));
  }

  // Only starts the loads: a conversion here would wait for them.
  __device__ void fetch() {
    if (bytes() == sizeof(uint32_t)) {
      fetch_as<uint32_t>();
    } else if (bytes() == sizeof(uint16_t)) {
      fetch_as<uint16_t>();
    } else {
      fetch_as<uint64_t>();
    }
  }

  __device__ void store(double* weights) const {
    const DType dtype = frames_.scores.dtype;
    if (dtype == DType::kFloat32) {
      store_from<float, uint32_t>(weights);
    } else if (dtype == DType::kBFloat16) {
      store_from<BFloat16, uint16_t>(weights);
    } else if (dtype == DType::kFloat16) {
      store_from<Half, uint16_t>(weights);
    } else {
      store_from<double, uint64_t>(weights);
    }
  }

 private:
  __device__ int bytes() const {
    if (frames_.scores.dtype == DType::kFloat32) return sizeof(float);
    return frames_.scores.dtype == DType::kFloat64 ? sizeof(double) : sizeof(Half);
  }

  template <class Bits>
  __device__ void fetch_as() {
    for (int k = 0; k < kOwnArcs; ++k) bits_[k] = __ldg(reinterpret_cast<const Bits*>(places_[k]));
  }

  template <class T, class Bits>
  __device__ void store_from(double* weights) const {
    for (int k = 0; k < kOwnArcs; ++k) {
      const auto value = static_cast<Wide<T>>(std::bit_cast<T>(static_cast<Bits>(bits_[k])));
      if (index(k) < count_) weights[index(k)] = extended(scores_[k], frames_.scale(value, 0));
    }
  }

  const Frames& frames_;
  int count_;
  const char* ahead_ = nullptr;
  const char* places_[kOwnArcs] = {};
  double scores_[kOwnArcs] = {};  // with the prior's part
  uint64_t bits_[kOwnArcs] = {};
};

class SmallGraph {
 public:
  // One thread adds all of a state's arcs.
  static constexpr int kLongestList = 32;

  TORCHEXT_HD static int64_t bytes(int64_t states, int64_t arcs) {
    return (2 * (states + arcs) * int64_t{sizeof(double)}) + ((states + 1 + arcs) * int64_t{sizeof(int16_t)});
  }

  __device__ SmallGraph(const Trellis& trellis, int32_t item, bool forward, double* shared, int64_t room)
      : trellis_(trellis), item_(item), forward_(forward), shared_(shared), room_(room) {}

  // Writes all rows after the first, unless the graph does not fit.
  template <class Semiring>
  __device__ bool sweep(int32_t length) const {
    const Graphs& graphs = trellis_.graphs;
    const Range states = graphs.states(item_);
    const Lists lists{forward_ ? graphs.entering_end : graphs.leaving_end, graphs.arc_count()};
    const Range arcs = lists.span(states.begin, states.end - 1);
    const int count = states.size();
    const int threads = static_cast<int>(blockDim.x);
    const int thread = static_cast<int>(threadIdx.x);
    if (count == 0 || count > std::numeric_limits<int16_t>::max() || arcs.size() > kOwnArcs * threads ||
        bytes(count, arcs.size()) > room_ || length == 0 || trellis_.frames.scores.sizes[2] == 0)
      return false;

    // A buffer holds a row, then the arcs' scores.
    const int size = count + arcs.size();
    double* now = shared_;
    double* next = now + size;
    auto* ends = reinterpret_cast<int16_t*>(next + size);
    int16_t* others = ends + count + 1;
    Row row = trellis_.row(item_, forward_, forward_ ? 0 : length);
    bool unfit = false;
    if (thread == 0) ends[0] = 0;
    for (int s = thread; s < count; s += threads) {
      const Range own = lists[states.begin + s];
      unfit |= own.size() > kLongestList;
      ends[s + 1] = static_cast<int16_t>(clamped(own.end - arcs.begin, 0, arcs.size()));
      now[s] = row.scores.data[s];  // which this thread wrote
    }

    OwnArcs own{trellis_.frames, arcs.size()};
#pragma unroll
    for (int k = 0; k < kOwnArcs; ++k) {
      const int32_t arc = arcs.begin + OwnArcs::index(k);
      unfit |= !own.set(k, item_, forward_ ? 0 : length - 1,
                        (forward_ ? graphs.entering_pdf : graphs.leaving_pdf)[arc],
                        (forward_ ? graphs.entering_score : graphs.leaving_score)[arc]);
      const int32_t other = (forward_ ? graphs.entering_source : graphs.leaving_target)[arc];
      if (arc < arcs.end) others[OwnArcs::index(k)] = static_cast<int16_t>(clamped(other, 0, count - 1));
    }
    if (const Range segments = graphs.segments(item_); thread < segments.size())
      own.look_ahead(item_, forward_ ? 0 : length - 1, graphs.segment_pdf[segments.begin + thread]);
    own.fetch();
    own.store(now + count);
    if (__syncthreads_or(unfit ? 1 : 0) != 0) return false;

    const int64_t row_stride = forward_ ? trellis_.width : -trellis_.width;
    for (int32_t done = 0; done < length; ++done) {
      const bool more = done + 1 < length;
      if (more) {
        own.advance(forward_ ? 1 : -1, length - done - 2);
        own.fetch();
      }
      row.scores.data += row_stride;
      if (row.best_arcs.size > 0) row.best_arcs.data += row_stride;
      for (int s = thread; s < count; s += threads) {
        const Weight sum = sum_arcs<Semiring>({ends[s], ends[s + 1]}, arcs.begin, others, now, now + count);
        next[s] = sum.score;
        row.set<Semiring>(s, sum);
      }
      if (more) own.store(next + count);
      next = std::exchange(now, next);
      __syncthreads();
    }
    return true;
  }

 private:
  template <class Semiring>
  __device__ static Weight sum_arcs(const Range& own, int32_t first_arc, const int16_t* others,
                                    const double* row, const double* weights) {
    constexpr int kInFlight = 3;  // what a state of CTC has
    RunningSum<Semiring> sum;
    for (int first = own.begin; first < own.end; first += kInFlight) {
      Weight paths[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int i = smaller(first + k, own.end - 1);
        paths[k] = {extended(row[others[i]], weights[i]), static_cast<double>(first_arc + i)};
        if (first + k >= own.end) paths[k] = {-kInfinity};
      }
      sum.add(paths);
    }
    return sum.result();
  }

  const Trellis& trellis_;
  int32_t item_;
  bool forward_;
  double* shared_;
  int64_t room_;
};

}  // namespace torchext::graph
