// The family's steps that cross no table.
#include "parallel/pass.h"

#include "align/matrix.h"
#include "align/risk/risk.h"

namespace torchext::align {
namespace {

constexpr int kUploadWords = 960;  // a kernel's arguments may take 4 KB
constexpr int kCodeRun = 8;

struct Words {
  int32_t values[kUploadWords];
};

template <class Code>
struct alignas(kCodeRun) Codes {
  Code values[kCodeRun];
};

template <class Code>
void encode_as(Workspace& work, Side& side, Array<const int32_t> letters, int64_t size, FaultLog faults) {
  const int64_t runs = divide_up(side.width(), kCodeRun);
  const int64_t count = side.count() * runs;
  auto* memory = work.allocate<uint8_t>((count * int64_t{sizeof(Codes<Code>)}) + side.count());
  auto* output = reinterpret_cast<Codes<Code>*>(memory);
  auto* rejected = reinterpret_cast<uint8_t*>(output + count);
  backend::fill_bytes(rejected, 0, side.count(), work.queue());

  const auto encode_run = TORCHEXT_LAMBDA(int64_t index) {
    const int64_t item = index / runs;
    const auto first = static_cast<int32_t>(index - (item * runs)) * kCodeRun;
    const int32_t left = smaller(side.length(item, faults) - first, kCodeRun);
    if (left <= 0) return;
    const auto code = [&](int64_t symbol) -> int64_t {
      if (letters.data == nullptr) return symbol;
      return in_range(symbol, letters.size) ? letters.data[symbol] : -1;
    };
    const auto write = [&](const auto& read) {
      Codes<Code> run{};
      bool good = true;
      for (int k = 0; k < kCodeRun; ++k) {
        const int64_t found = code(read(k));
        good &= in_range(found, size);
        run.values[k] = static_cast<Code>(found);
      }
      output[index] = run;
      return good;
    };
    const Sequence sequence = side.sequence(item).from(first);
    const bool good = sequence.dtype == DType::kUInt8 && left == kCodeRun
                          ? write([&](int k) { return sequence.get<uint8_t>(k); })
                          : write([&](int k) { return sequence[smaller(k, left - 1)]; });
    if (good) return;
    int k = 0;
    while (in_range(code(sequence[k]), size)) ++k;
    faults.report(kBadSymbol + side.id, item, first + k, sequence[k]);
#ifdef __CUDACC__
    rejected[item] = 1;
#else
    __atomic_store_n(rejected + item, 1, __ATOMIC_RELAXED);
#endif
  };
  for_each(encode_run, count, work.queue());

  side.symbols.data = memory;
  side.symbols.dtype = dtype_of<Code>();
  side.symbols.strides[0] = runs * kCodeRun;
  side.symbols.strides[1] = 1;
  side.rejected = rejected;
}

}  // namespace

int32_t* send_words(Workspace& work, std::span<const int32_t> words) {
  const Array<int32_t> target = work.scratch<int32_t>(std::ssize(words));
  for (int64_t first = 0; first < target.size; first += kUploadWords) {
    const int64_t count = smaller<int64_t>(target.size - first, kUploadWords);
    Words some{};
    __builtin_memcpy(some.values, words.data() + first, count * sizeof(int32_t));
    for_each(TORCHEXT_LAMBDA(int64_t i) { target.data[first + i] = some.values[i]; }, count, work.queue());
  }
  return target.data;
}

void encode(Workspace& work, Side& side, Array<const int32_t> letters, int64_t size, FaultLog faults) {
  (size <= kByteValues ? encode_as<uint8_t> : encode_as<int32_t>)(work, side, letters, size, faults);
}

void expected_risks(const RiskStep& step, Queue queue) { for_each(step, step.log_probs.sizes[0], queue); }

}  // namespace torchext::align
