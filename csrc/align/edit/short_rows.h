// The CPU's edit distances of many sequences of up to 64 symbols from each of some others. A lane is only
// as wide as the rows need, and two vectors keep each other's waits filled.
#pragma once

#include "align/edit/edit.h"
#include "align/edit/numbering.h"
#include "align/vectors.h"
#include "parallel/threads.h"

namespace torchext::align {

template <class Lane, int kBytes>
class ShortRows {
 public:
  static constexpr int kLanes = kBytes / sizeof(Lane);
  static constexpr int kItems = 2 * kLanes;
  static constexpr int kBits = 8 * sizeof(Lane);

  explicit ShortRows(const EditParams& params)
      : params_(params), bytes_(params.pairs.bytes()), table_(bytes_ ? kByteValues : (kItems * kBits) + 1) {}

  // Takes the rows' items from `first` on.
  void load(int64_t first) {
    const Side& rows = params_.pairs.rows;
    first_ = first;
    count_ = static_cast<int>(smaller<int64_t>(rows.count() - first, kItems));
    std::fill(table_.begin(), table_.end(), Entry{});
    if (!bytes_) numbering_.reset(kItems * kBits);
    for (int item = 0; item < count_; ++item) {
      const Sequence sequence = rows.sequence(first + item);
      heights_[item] = rows.length(first + item, params_.pairs.faults);
      for (int32_t row = 0; row < heights_[item]; ++row) {
        Entry& entry = table_[bytes_ ? sequence.get<uint8_t>(row) : numbering_.add(sequence[row])];
        entry.halves[item / kLanes][item % kLanes] |= Lane{1} << row;
      }
    }
  }

  void cross(int64_t column_item) const {
    const Pairs& pairs = params_.pairs;
    const Sequence columns = pairs.columns.sequence(column_item);
    const int32_t width = pairs.columns.length(column_item, pairs.faults);
    Differences<Word> down[2] = {{~Word{}, Word{}}, {~Word{}, Word{}}};
    const auto run = [&](const auto& number) {
      for (int32_t column = 0; column < width; ++column) {
        const Entry& entry = table_[number(column)];
        for (int half = 0; half < 2; ++half) advance<kBits>(down[half], entry.halves[half], {Word{}, Word{}});
      }
    };
    if (bytes_) {
      run([&](int32_t column) { return columns.get<uint8_t>(column); });
    } else {
      run([&](int32_t column) { return numbering_.find(columns[column]); });
    }
    const Entry more = {{down[0].more, down[1].more}};
    const Entry less = {{down[0].less, down[1].less}};
    Pair pair{.rows = {}, .columns = {}, .output = pairs.output_of(first_, column_item), .width = width};
    const int64_t stride = pairs.output_of(first_ + 1, column_item) - pair.output;
    for (int item = 0; item < count_; ++item, pair.output += stride) {
      const int half = item / kLanes;
      pair.valid = width >= 0 && heights_[item] >= 0;
      params_.write(pair, sum_differences(more.halves[half][item % kLanes], less.halves[half][item % kLanes],
                                          heights_[item]));
    }
  }

 private:
  using Word = typename VectorOf<Lane, kBytes>::Type;
  struct alignas(kBytes) Entry {
    Word halves[2];
  };

  EditParams params_;
  bool bytes_;
  std::vector<Entry> table_;
  Numbering numbering_;
  int64_t first_ = 0;
  int count_ = 0;
  int32_t heights_[kItems] = {};
};

template <int kBytes>
void run_short_rows(const EditParams& params) {
  const auto run = [&]<class Lane>() {
    using Worker = ShortRows<Lane, kBytes>;
    constexpr int64_t kStepsPerThread = 8192;
    const int64_t others = params.pairs.columns.count();
    const int64_t count = divide_up(params.pairs.rows.count(), Worker::kItems) * others;
    parallel_for(count, 1 + (kStepsPerThread / (params.width() + Worker::kItems)),
                 [&](int64_t begin, int64_t end) {
                   Worker worker(params);
                   with_vectors<kBytes>([&] {
                     for (int64_t job = begin, other = begin % others; job < end;
                          ++job, other = other + 1 < others ? other + 1 : 0) {
                       if (job == begin || other == 0) worker.load(job / others * Worker::kItems);
                       worker.cross(other);
                     }
                   });
                 });
  };
  if (params.height() <= 16) {
    run.template operator()<uint16_t>();
  } else if (params.height() <= 32) {
    run.template operator()<uint32_t>();
  } else {
    run.template operator()<uint64_t>();
  }
}

}  // namespace torchext::align
