// Compares a lattice's frames with the reference alignment, by Kaldi's rules.
#pragma once

#include "core/fault.h"
#include "core/views.h"

namespace torchext::lattice {

enum FaultKind : int8_t { kBadTarget = 1, kBadTargetPhone, kUnequalLengths, kLongTargets };

// Runs of consecutive phone ids. They travel as kernel parameters, so no call copies to the device.
struct PhoneSet {
  static constexpr int kMostRuns = 128;
  int32_t runs = 0;
  int32_t first[kMostRuns] = {};
  int32_t last[kMostRuns] = {};

  TORCHEXT_HD bool contains(int64_t phone) const {
    bool found = false;
    for (int run = 0; run < runs; ++run) found |= first[run] <= phone && phone <= last[run];
    return found;
  }
};

// What is compared. The order of torchext.lattice._reference.UNITS, after kNothing.
enum class Unit : int8_t { kNothing, kPdf, kPhone };

struct Targets {
  Indices pdfs;  // [B, T]
  int64_t pdf_count = 0;
  bool whole = false;  // whether only padding may follow a lattice's last frame
  FaultLog faults;

  // Of every frame of a row that is all padding, as best_path gives an item without a path.
  static constexpr int64_t kAbsent = -2;

  // -1 for a pdf that is out of range, or that should have been the last of `length` and is not.
  TORCHEXT_HD int64_t pdf(int32_t item, int32_t t, int32_t length = -1) const {
    if (!in_range(t, pdfs.sizes[1])) return -1;
    if (whole && t + 1 == length && length < pdfs.sizes[1] && pdfs(item, length) >= 0) {
      faults.report(kLongTargets, item, length, 0);
      return -1;
    }
    const int64_t value = pdfs(item, t);
    const bool absent = pdfs(item, 0) == kPadding;
    if (absent ? value == kPadding : in_range(value, pdf_count)) return absent ? kAbsent : value;
    faults.report(kBadTarget, item, absent ? 0 : t, absent ? kPadding : value);
    return -1;
  }
};

struct Reference {
  Targets targets;
  Indices phones;   // [B, T]
  Indices classes;  // by pdf
  PhoneSet silence;
  Unit accuracy_unit = Unit::kNothing;
  bool one_silence_class = false;
  Unit boost_unit = Unit::kNothing;
  double boost = 0;
  double max_silence = 0;

  struct Verdict {
    double boost = 0;  // NaN where the target is bad, and -inf where it is absent
    bool correct = false;
  };

  TORCHEXT_HD Verdict judge(int32_t item, int32_t t, int32_t length, int32_t pdf, int32_t phone) const {
    if (accuracy_unit == Unit::kNothing && boost_unit == Unit::kNothing) return {};
    const int64_t target_pdf = targets.pdf(item, t, length);
    if (target_pdf == Targets::kAbsent) return {-kInfinity, false};
    if (target_pdf < 0 || !in_range(pdf, targets.pdf_count)) return {kNaN, false};
    if (phone < 0) return {boost, false};  // on a word lattice's edge that is one silence model

    const int64_t target_phone = phones.given ? phones(item, t) : 0;
    if (target_phone < 0) {
      targets.faults.report(kBadTargetPhone, item, t, target_phone);
      return {kNaN, false};
    }
    const int64_t own_class = classes.given ? classes(pdf) : pdf;
    const bool same_class = own_class == (classes.given ? classes(target_pdf) : target_pdf);
    const bool can_count = own_class >= 0;
    const auto same = [&](Unit unit) {
      return can_count && (unit == Unit::kPdf ? same_class : phone == target_phone);
    };
    const bool silent = silence.contains(phone);

    Verdict verdict;
    if (!same(boost_unit)) verdict.boost = boost * (silent ? max_silence : 1.0);
    verdict.correct = one_silence_class
                          ? same(accuracy_unit) || (can_count && silent && silence.contains(target_phone))
                          : same(accuracy_unit) && !silent;
    return verdict;
  }
};

}  // namespace torchext::lattice
