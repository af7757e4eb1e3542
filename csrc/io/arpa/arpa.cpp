// The reader of ARPA language models. Its input is whole lines that end in LF.
#include <numbers>

#include "io/arpa/model.h"
#include "io/call.h"

namespace torchext::io {
namespace {

// In base 10. IRSTLM's rounding leaves probabilities just above 1, and SRILM writes backoff weights of 99.
constexpr float kLargestScore = 1e-3F;
constexpr float kLargestBackoff = 1e3F;
// A section may miss its count by a tenth and so many lines more. Beyond that, part of the file is lost.
constexpr int64_t kSpareLines = 1000;
constexpr const char* kCutOff = "the file is cut off: it ends before \\end\\";

// Goes through the lines that are not blank, and splits them at ASCII white space.
class Lines {
 public:
  explicit Lines(Input& input) : input_(input) {}

  // False at the end of the file.
  bool next() {
    const auto is_blank = [](char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); };
    for (fields_.clear(); fields_.empty();) {
      input_.skip(std::ssize(text_));
      input_.blame({.byte = input_.position(), .line = ++number_});
      text_ = input_.peek_line();
      if (text_.empty()) return false;
      for (const char* at = text_.begin();
           (at = std::find_if_not(at, text_.end(), is_blank)) != text_.end();) {
        at = fields_.emplace_back(at, std::find_if(at, text_.end(), is_blank)).end();
      }
    }
    return true;
  }

  void require_next() { require(next(), kCutOff); }
  std::span<const std::string_view> fields() const { return fields_; }
  bool is(std::string_view heading) const { return fields_.size() == 1 && fields_[0] == heading; }
  bool is_heading() const { return fields_[0].starts_with('\\'); }
  std::string shown() const { return quoted({fields_.front().begin(), fields_.back().end()}); }
  // This spoils the fields.
  bool is_last() { return input_.peek(text_.size()) == Input::kEnd; }

 private:
  Input& input_;
  std::string_view text_;
  std::vector<std::string_view> fields_;
  int64_t number_ = 0;
};

void skip_to_data(Lines& lines) {
  do {
    require(lines.next(), "expected an ARPA language model, but there is no line \\data\\");
    require(!lines.is("iARPA") && lines.fields()[0] != "qARPA",
            "this is IRSTLM's own format: convert it with compile-lm --text=yes");
  } while (!lines.is("\\data\\"));
}

// The lines "ngram 2=5", which IRSTLM spreads out with spaces.
std::vector<int64_t> read_counts(Lines& lines) {
  std::vector<int64_t> counts;
  for (lines.require_next(); counts.empty() || !lines.is_heading(); lines.require_next()) {
    std::string text;
    for (const std::string_view field : lines.fields()) text += field;
    const std::string order = std::to_string(counts.size() + 1);
    const std::string start = "ngram" + order + "=";
    require(text.starts_with(start), "expected 'ngram ", order, "=COUNT', got ", lines.shown());
    require(std::ssize(counts) < kMostOrder, "an order above ", kMostOrder);
    const char* what = "a count of n-grams";
    counts.push_back(in_range(to_integer(text.substr(start.size()), what), 0, kMostNGrams, what));
  }
  return counts;
}

float natural_log(std::string_view field, float largest, const char* what) {
  const float value = to_float(field, what);
  if (value <= largest) return value * std::numbers::ln10_v<float>;
  fail("expected ", what, ", got ", quoted(field));
}

// Stops at the next heading, and gives the number of lines.
int64_t read_section(Lines& lines, size_t order, bool is_highest, NGramCollector& ngrams) {
  int64_t count = 0;
  for (lines.require_next(); !lines.is_heading(); lines.require_next(), ++count) {
    const auto fields = lines.fields();
    if (fields.size() != order + 1 && fields.size() != order + 2) {
      fail("expected a log probability, ", order, order == 1 ? " word" : " words",
           " and perhaps a backoff weight, got ", lines.shown());
    }
    const float score = natural_log(fields[0], kLargestScore, "a log probability of at most 0");
    const bool has_backoff = fields.size() == order + 2;
    const float backoff = has_backoff ? natural_log(fields.back(), kLargestBackoff, "a backoff weight") : 0;
    ngrams.add(fields.subspan(1, order), score, is_highest ? 0 : backoff);
  }
  return count;
}

// Gives the order.
int64_t read_sections(Lines& lines, NGramCollector& ngrams) {
  const std::vector<int64_t> counts = read_counts(lines);
  for (size_t order = 1; order <= counts.size(); ++order) {
    const std::string heading = std::string("\\").append(std::to_string(order)).append("-grams:");
    const int64_t stated = counts[order - 1];
    if (stated == 0 && !lines.is(heading)) continue;
    require(lines.is(heading), "expected ", heading, ", got ", lines.shown());
    const int64_t found = read_section(lines, order, order == counts.size(), ngrams);
    require(std::abs(found - stated) <= kSpareLines + (stated / 10), "the header counts ", stated, " ", order,
            "-grams, but there are ", found);
  }
  require(lines.is("\\end\\"), "expected \\end\\ after the orders that the header counts, got ",
          lines.shown());
  return std::ssize(counts);
}

const Offer kArpa("arpa", [](Call& call) {
  Lines lines(call.input());
  NGramCollector ngrams;
  skip_to_data(lines);
  int64_t order = 0;
  try {
    order = read_sections(lines, ngrams);
  } catch (const InputError&) {
    // Half a line is malformed too, but that is not the cause.
    require(lines.is("\\end\\") || !lines.is_last(), kCutOff);
    throw;
  }
  require(ngrams.has_word("</s>"), "expected </s> among the 1-grams, as no sentence can end without it");
  // A checksum comes last.
  while (lines.next()) require(!lines.is("\\data\\"), "expected one language model, got a second");

  NGramTree& tree = call.state<NGramTree>() = ngrams.finish();
  call.give("order", order);
  call.give_text("spellings", ngrams.spellings());
  call.give("offsets", tree.offsets);
  call.give("words", tree.words);
  call.give("scores", tree.scores);
  call.give("backoffs", tree.backoffs);
});

}  // namespace
}  // namespace torchext::io
