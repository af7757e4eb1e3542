// Each 64-bit lane of a vector serves another pair. Where the lanes share their columns' sequence, one load
// gives the rows that equal a symbol for all of them.
#include "align/vectors.h"
// The line above turns off a warning in the ones below.
#include <algorithm>
#include <array>
#include <numeric>

#include "align/edit/edit.h"
#include "align/edit/numbering.h"
#include "align/edit/short_rows.h"
#include "parallel/wavefront.h"

namespace torchext::align {
namespace {

constexpr int kBits = 64;
constexpr int kMostWords = 16;  // in a stripe
constexpr int kStripeRows = kBits * kMostWords;

struct Bundles {
  EditParams edit;
  bool shared_columns = false;
  const int64_t* order = nullptr;  // the rows' items if the columns are shared, else the pairs, longest first
  int64_t ordered = 0;
};

template <int kBytes>
class EditWorker {
 public:
  static constexpr int kLanes = kBytes / sizeof(uint64_t);
  using Params = Bundles;
  using Word = typename VectorOf<uint64_t, kBytes>::Type;
  using Carry = typename VectorOf<uint64_t, kBytes>::Slot;  // a packed Slope
  using Partial = std::array<int32_t, kLanes>;

  explicit EditWorker(const Bundles& params) : params_(params), bytes_(params.edit.pairs.bytes()) {}

  static int64_t jobs(const Bundles& params) {
    return divide_up(params.ordered, kLanes) *
           (params.shared_columns ? params.edit.pairs.columns.count() : 1);
  }

  JobShape open(int64_t job) {
    const Pairs& pairs = params_.edit.pairs;
    const int64_t repeats = params_.shared_columns ? pairs.columns.count() : 1;
    bundle_ = job / repeats;
    height_ = width_ = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      // Spare lanes repeat the last pair.
      const int64_t index = params_.order[smaller((bundle_ * kLanes) + lane, params_.ordered - 1)];
      pairs_[lane] = params_.shared_columns ? pairs.items(index, job % repeats) : pairs.pair(index);
      height_ = larger(height_, pairs_[lane].height);
      width_ = larger(width_, pairs_[lane].width);
    }
    return {static_cast<int32_t>(divide_up(height_, kStripeRows)), width_};
  }

  static Carry top(int32_t /*column*/) { return {Word{}}; }

  Partial cross(int32_t stripe, Carry* carries, const Baton& baton) {
    const int32_t first_row = stripe * kStripeRows;
    if (tabulated_ != std::tuple(bundle_, stripe, height_)) tabulate(first_row);
    tabulated_ = {bundle_, stripe, height_};
    return with_vectors<kBytes>([&] {
      if (words_ == 1) return cross_words<1>(first_row, carries, baton);
      return words_ == 2 ? cross_words<2>(first_row, carries, baton)
                         : cross_words<0>(first_row, carries, baton);
    });
  }

  static Partial merge(Partial x, const Partial& y) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] += y[lane];
    return x;
  }
  void finish(const Partial& total) const {
    for (int lane = 0; lane < kLanes; ++lane) params_.edit.write(pairs_[lane], total[lane]);
  }

 private:
  static constexpr int kChunk = 256;  // columns whose symbols are looked up together

  void tabulate(int32_t first_row) {
    for (const uint32_t entry : written_) table_[entry].value = Word{};
    written_.clear();
    const int32_t rows = smaller(height_ - first_row, kStripeRows);
    words_ = static_cast<int32_t>(divide_up(rows, kBits));
    const size_t size = static_cast<size_t>(bytes_ ? kByteValues : (rows * kLanes) + 1) * words_;
    if (table_.size() < size) table_.resize(size);
    if (!bytes_) numbering_.reset(rows * kLanes);
    for (int lane = 0; lane < kLanes; ++lane) {
      const Pair pair = pairs_[lane];
      const int32_t count = clamped(pair.height - first_row, 0, rows);
      const size_t first = written_.size();
      written_.resize(first + count);
      for (int32_t row = 0; row < count; ++row) {
        const uint32_t number =
            bytes_ ? pair.rows.get<uint8_t>(first_row + row) : numbering_.add(pair.rows[first_row + row]);
        const uint32_t entry = (number * words_) + (row / kBits);
        table_[entry].value[lane] |= uint64_t{1} << (row % kBits);
        written_[first + row] = entry;
      }
    }
  }

  void look_up(const Pair& pair, int32_t begin, int32_t end, uint32_t* entries) const {
    const int32_t stop = clamped(pair.width, begin, end);
    const uint32_t words = words_;
    const Sequence columns = pair.columns;
    for (int32_t k = begin; bytes_ && k < stop; ++k) entries[k - begin] = columns.get<uint8_t>(k) * words;
    for (int32_t k = begin; !bytes_ && k < stop; ++k)
      entries[k - begin] = numbering_.find(columns[k]) * words;
    std::fill(entries + (stop - begin), entries + (end - begin), 0);
  }

  static Word equal(const Carry* row, int32_t word) { return row[word].value; }
  static Word equal(const std::array<const Carry*, kLanes>& rows, int32_t word) {
    Word found;
    for (int lane = 0; lane < kLanes; ++lane) found[lane] = rows[lane][word].value[lane];
    return found;
  }

  // Known numbers of words stay in registers; 0 stands for any.
  template <int kWords>
  Partial cross_words(int32_t first_row, Carry* carries, const Baton& baton) const {
    const int32_t words = kWords > 0 ? kWords : words_;
    Differences<Word> down[kWords > 0 ? kWords : kMostWords];
    for (int32_t word = 0; word < words; ++word) down[word] = {~Word{}, Word{}};
    // Each word waits for the one above, so several columns go down together.
    const auto step = [&]<int kColumns>(Carry* carry, int32_t first, const auto& row_of) {
      Slope<Word> across[kColumns];
      decltype(row_of(0)) rows[kColumns];
      for (int k = 0; k < kColumns; ++k) {
        across[k] = Slope<Word>::unpacked(carry[first + k].value);
        rows[k] = row_of(first + k);
      }
      for (int32_t word = 0; word < words; ++word) {
        Differences<Word> held = down[word];
        for (int k = 0; k < kColumns; ++k) across[k] = advance<kBits>(held, equal(rows[k], word), across[k]);
        down[word] = held;
      }
      for (int k = 0; k < kColumns; ++k) carry[first + k].value = across[k].packed();
    };
    const auto steps = [&]<int kColumns>(Carry* carry, int32_t count, const auto& row_of) {
      int32_t k = 0;
      for (; kWords == 0 && k + kColumns <= count; k += kColumns)
        step.template operator()<kColumns>(carry, k, row_of);
      for (; k < count; ++k) step.template operator()<1>(carry, k, row_of);
    };

    Partial sums{};
    // Reads off the lanes that end here, and says where the next one does.
    const auto collect = [&](int32_t column) {
      int32_t next = width_;
      for (int lane = 0; lane < kLanes; ++lane) {
        const Pair& pair = pairs_[lane];
        if (pair.width > column) next = smaller(next, pair.width);
        for (int32_t word = 0; pair.width == column && word < words; ++word) {
          const Differences<Word> held = down[word];
          sums[lane] +=
              sum_differences(held.more[lane], held.less[lane], pair.height - first_row - (word * kBits));
        }
      }
      return next;
    };

    const Carry* table = table_.data();
    const Pair& widest = *std::ranges::max_element(pairs_, {}, &Pair::width);
    int32_t next_end = collect(0);
    baton.carry(width_, [&](int32_t begin, int32_t block_end) {
      uint32_t entries[kLanes][kChunk];
      while (begin < block_end) {
        const int32_t end = smaller(smaller(begin + kChunk, block_end), next_end);
        if (params_.shared_columns) {
          look_up(widest, begin, end, entries[0]);
          steps.template operator()<4>(carries + begin, end - begin,
                                       [&](int32_t k) { return table + entries[0][k]; });
        } else {
          for (int lane = 0; lane < kLanes; ++lane) look_up(pairs_[lane], begin, end, entries[lane]);
          steps.template operator()<2>(carries + begin, end - begin, [&](int32_t k) {
            std::array<const Carry*, kLanes> rows;
            for (int lane = 0; lane < kLanes; ++lane) rows[lane] = table + entries[lane][k];
            return rows;
          });
        }
        begin = end;
        if (end == next_end) next_end = collect(end);
      }
    });
    return sums;
  }

  Bundles params_;
  bool bytes_;
  std::array<Pair, kLanes> pairs_;
  int64_t bundle_ = 0;
  int32_t height_ = 0;
  int32_t width_ = 0;
  int32_t words_ = 0;
  std::tuple<int64_t, int32_t, int32_t> tabulated_ = {-1, 0, 0};
  std::vector<Carry> table_;  // [symbol's number][word]
  std::vector<uint32_t> written_;
  Numbering numbering_;
};

template <int kBytes>
void run(const Bundles& bundles) {
  const double cost = (bundles.edit.width() + 20.0) * (10 + (bundles.edit.height() / 16.0));
  run_jobs<EditWorker<kBytes>>(bundles, EditWorker<kBytes>::jobs(bundles), cost);
}

}  // namespace

void edit_distances(const EditParams& params, Workspace& /*work*/) {
  const Pairs& pairs = params.pairs;
  if (pairs.count() == 0) return;
  const bool shared = (pairs.all || pairs.columns.count() == 1) && pairs.rows.count() > 1;
  if (shared && pairs.height() <= kBits) {
    (use_wide_vectors() ? run_short_rows<kWideBytes> : run_short_rows<kNarrowBytes>)(params);
    return;
  }
  std::vector<int64_t> order(shared ? pairs.rows.count() : pairs.count());
  std::iota(order.begin(), order.end(), 0);
  // A vector takes as long as its longest pair, so pairs of like sizes go together.
  if (pairs.height() > kBits && (pairs.rows.lengths.given || pairs.columns.lengths.given)) {
    std::vector<int32_t> sizes(order.size());
    for (const int64_t index : order) {
      const Pair pair = shared ? pairs.items(index, 0) : pairs.pair(index);
      sizes[index] = pair.height + pair.width;
    }
    std::ranges::stable_sort(order, std::greater(), [&](int64_t index) { return sizes[index]; });
  }
  const Bundles bundles{params, shared, order.data(), std::ssize(order)};
  (use_wide_vectors() ? run<kWideBytes> : run<kNarrowBytes>)(bundles);
}

}  // namespace torchext::align
