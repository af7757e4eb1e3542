// What Kaldi's objects share: keys, the binary marker, sized numbers, tokens and transition-ids.
#pragma once

#include <span>

#include "io/call.h"

namespace torchext::io {

constexpr std::string_view kBinaryMarker{"\0B", 2};
constexpr std::string_view kFstMagic = "\xD6\xFD\xB2\x7E";

// Reads an archive's or an scp's next key and the one space after it. False at the end of the file.
bool read_key(Input& input, std::string& key);

// Fails if a file that should hold one object starts with a key.
void refuse_archive(Input& input);

// Consumes the binary marker if there is one, and otherwise makes sure that text follows. `expected` is
// the kind of object, as in "a matrix".
bool open_object(Input& input, const char* expected);
// Fails, naming what comes next instead of `expected`. `binary` says that the marker has been consumed.
[[noreturn]] void wrong_kind(Input& input, bool binary, const char* expected);

// Numbers and tokens, in either encoding.
class Fields {
 public:
  Fields(Input& input, bool binary) : input_(input), binary_(binary) {}

  int32_t integer(int64_t least, int64_t most, const char* what);
  double real(const char* what);
  // The view lasts until the next read.
  std::string_view token();
  void expect(std::string_view token);

 private:
  Input& input_;
  bool binary_;
};

// The pdf and the phone of each label.
class Labels {
 public:
  // Takes the model, if any, from the call's arguments. Without one, pdf = label - first, and there are no
  // phones.
  Labels(const Call& call, int32_t first)
      : pdfs_(call.array<int32_t>("pdfs")),
        phones_(call.array<int32_t>("phones")),
        first_(has_model() ? 1 : first),
        last_(has_model() ? std::ssize(pdfs_) - 1 : kLargestId + first) {}

  bool has_model() const { return !pdfs_.empty(); }

  bool has(int64_t label) const { return label >= first_ && label <= last_; }
  int32_t checked(int64_t label) const {
    if (!has(label)) refuse(label);
    return static_cast<int32_t>(label);
  }
  void check(std::span<const int32_t> labels) const;

  // These take checked labels.
  int32_t pdf(int32_t label) const { return has_model() ? pdfs_[label] : label - first_; }
  int32_t phone(int32_t label) const { return phones_[label]; }

  // Gives the labels' "pdfs", and with a model their "phones". Give the labels themselves later.
  template <class T>
  void give(Call& call, std::span<const int32_t> labels) const {
    const auto give_each = [&](const char* name, auto value_of) {
      call.give<T>(name, labels.size(), [labels, value_of](T* __restrict out) {
#pragma GCC unroll 8
        for (const int32_t label : labels) *out++ = value_of(label);
      });
    };
    if (!has_model()) return give_each("pdfs", [first = first_](int32_t label) { return label - first; });
    give_each("pdfs", [table = pdfs_.data()](int32_t label) { return table[label]; });
    give_each("phones", [table = phones_.data()](int32_t label) { return table[label]; });
  }

 private:
  [[noreturn]] void refuse(int64_t label) const;

  // Both are indexed by transition-id, so entry 0 is unused.
  std::span<const int32_t> pdfs_;
  std::span<const int32_t> phones_;
  int32_t first_;
  int64_t last_;
};

// An integer vector, as checked labels.
void read_alignment(Input& input, const Labels& labels, std::vector<int32_t>& alignment);

}  // namespace torchext::io
