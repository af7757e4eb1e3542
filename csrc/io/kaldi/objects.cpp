#include "io/kaldi/objects.h"

#include <array>
#include <optional>

namespace torchext::io {
namespace {

constexpr std::string_view kMark = "\xEF\xBB\xBF";
constexpr const char* kPosteriors = "posteriors, or other lists for each frame";
constexpr const char* kNeedsOffset =
    "the file is an archive, so the scp's line needs a byte offset, as in path:12";

bool is_digit(int byte) { return byte >= '0' && byte <= '9'; }

bool is_control(char letter) { return static_cast<unsigned char>(letter) < ' ' || letter == '\x7f'; }

// Whether the file ends partway through `text`.
bool ends_within(Input& input, std::string_view text) {
  for (size_t size = 0; size < text.size() && input.starts_with(text.substr(0, size)); ++size) {
    if (input.peek(size) == Input::kEnd) return true;
  }
  return false;
}

const char* binary_kind(Input& input) {
  constexpr std::array<std::pair<std::string_view, const char*>, 7> kKinds = {{
      {"FM ", "a matrix"},
      {"DM ", "a matrix"},
      {"CM", "a compressed matrix"},
      {"FV ", "a vector of reals"},
      {"DV ", "a vector of reals"},
      {"<TransitionModel>", "a transition model"},
      {"\4", "integers, such as an alignment"},
  }};
  for (const auto& [start, kind] : kKinds) {
    if (input.starts_with(start)) return kind;
  }
  for (const auto& [start, kind] : kKinds) {
    if (ends_within(input, start)) input.cut_off();
  }
  return "another kind of binary object";
}

// A text lattice leaves its key's line empty, as an empty alignment does. Its weights give it away.
bool text_lattice_follows(Input& input) {
  constexpr size_t kLookahead = 1024;
  bool past_first_field = false;
  for (size_t ahead = 0; ahead < kLookahead; ++ahead) {
    const int byte = input.peek_beyond(ahead);
    if (byte == ',') return past_first_field;
    if (byte == '\n' || byte == '\r') {
      past_first_field = false;
    } else if (byte == ' ' || byte == '\t') {
      past_first_field = true;
    } else if (!is_digit(byte) && byte != '.' && byte != '-') {
      break;
    }
  }
  return false;
}

// Kaldi and OpenFst print an arc with tabs after its two states.
bool text_fst_follows(Input& input) {
  size_t ahead = 0;
  for (const char ending : {'\r', '\n'}) ahead += static_cast<size_t>(input.peek_beyond(ahead) == ending);
  for (int state = 0; state < 2; ++state) {
    const size_t first = ahead;
    while (ahead < first + 10 && is_digit(input.peek_beyond(ahead))) ++ahead;
    if (ahead == first || input.peek_beyond(ahead) != '\t') return false;
    ++ahead;
  }
  return true;
}

// Text posteriors have a pair of brackets for each frame, all on one line.
bool text_posteriors_follow(Input& input) {
  bool closed = false;
  for (size_t ahead = 1; ahead < kMostLineBytes; ++ahead) {
    const int byte = input.peek_beyond(ahead);
    if (byte == '\n' || byte == '\r' || byte == Input::kEnd) break;
    if (closed && !is_space(byte)) return byte == '[';
    closed = closed || byte == ']';
  }
  return false;
}

// Posteriors start as integers do, and their numbers have the same size. They differ only by going on.
void read_binary_alignment(Input& input, const Labels& labels, std::vector<int32_t>& alignment) {
  // No pdf or transition-id is as large as the bits of a probability.
  constexpr int64_t kLeastRealBits = kMostTransitionIds + 1;
  Fields fields(input, true);
  std::optional<std::pair<int32_t, Place>> unknown;
  bool has_reals = false;
  for (int32_t left = fields.integer(0, kMostAlignmentFrames, "a number of frames"); left > 0; --left) {
    const int32_t label = alignment.emplace_back(fields.integer(INT32_MIN, INT32_MAX, "an integer"));
    if (!labels.has(label) && !unknown) unknown.emplace(label, input.place());
    has_reals = has_reals || label >= kLeastRealBits;
  }
  const int next = unknown || has_reals ? input.peek_beyond(0) : input.peek_arrived();
  require(next != sizeof(int32_t), "expected an alignment, got ", kPosteriors);
  if (!unknown) return;
  input.blame(unknown->second);
  labels.checked(unknown->first);
}

}  // namespace

bool read_key(Input& input, std::string& key) {
  // Files that were joined end to end can have a mark before any key.
  input.skip_blank();
  input.accept(kMark);
  input.skip_blank();
  if (input.peek() == Input::kEnd) return false;
  if (input.starts_with(kBinaryMarker) || input.starts_with(kFstMagic)) {
    input.forget_lines();
    const bool fst = !input.accept(kBinaryMarker);
    fail("expected a key, got ", fst ? "an FST" : binary_kind(input), " with none: this is not an archive",
         fst ? " (a graph in a file of its own is for read_graph)" : "");
  }
  require(input.peek() != sizeof(int32_t) || input.position() == 0,
          "expected a key, got more binary numbers: ", "the archive holds ", kPosteriors);
  key = input.word({}, kMostKeyBytes);
  if (std::ranges::any_of(key, is_control)) fail("expected a key, got ", quoted(key));
  if (input.peek() == Input::kEnd) fail("the file ends in the key ", quoted(key), ": it is cut off");
  if (!input.accept(" ")) input.accept("\t");
  return true;
}

void refuse_archive(Input& input) {
  if (input.starts_with(kFstMagic) || input.peek() == '[' || input.starts_with("\xEF\xBB\xBF[")) return;
  size_t size = 0;
  const bool marked = input.starts_with(kMark);
  bool is_number = true;
  for (int byte = 0; size < kMostKeyBytes && (byte = input.peek_beyond(size)) > ' '; ++size) {
    is_number = is_number && (is_digit(byte) || (marked && size < kMark.size()));
  }
  if (size == (marked ? kMark.size() : 0) || !is_space(input.peek_beyond(size))) return;
  while (size < 2 * kMostKeyBytes && is_space(input.peek_beyond(size))) ++size;
  const int next = input.peek_beyond(size);
  const bool opens_object = next == 0 || next == '[' || next == static_cast<unsigned char>(kFstMagic[0]);
  // A text graph or alignment starts with a number.
  const bool opens_text = is_digit(next) || next == '\n' || next == '\r';
  require(!opens_object && (is_number || !opens_text), kNeedsOffset);
}

bool open_object(Input& input, const char* expected) {
  if (input.position() == 0) {
    input.accept(kMark);
    require(input.peek() != Input::kEnd, "expected ", expected, ", got an empty file");
  }
  if (input.peek() == 0 || input.peek() == static_cast<unsigned char>(kFstMagic[0])) input.forget_lines();
  if (input.accept(kBinaryMarker)) return true;
  if (ends_within(input, kBinaryMarker) || ends_within(input, kFstMagic)) input.cut_off();
  if (input.starts_with(kFstMagic)) fail("expected ", expected, ", got a lattice or another FST");
  return false;
}

void wrong_kind(Input& input, bool binary, const char* expected) {
  if (binary) fail("expected ", expected, ", got ", binary_kind(input));
  if (input.peek() == Input::kEnd) input.cut_off();
  if (input.peek() != '[') fail("expected ", expected, ", got ", quoted(input.word()));
  fail("expected ", expected, ", got ", text_posteriors_follow(input) ? "posteriors" : "a matrix");
}

int32_t Fields::integer(int64_t least, int64_t most, const char* what) {
  if (!binary_) return static_cast<int32_t>(in_range(to_integer(token(), what), least, most, what));
  const int size = input_.read<uint8_t>();
  require(size == sizeof(int32_t), "expected ", what, " of 4 bytes, got the size ", size);
  return static_cast<int32_t>(in_range(input_.read<int32_t>(), least, most, what));
}

double Fields::real(const char* what) {
  if (!binary_) return to_double(token(), what);
  const int size = input_.read<uint8_t>();
  if (size == sizeof(float)) return input_.read<float>();
  require(size == sizeof(double), "expected ", what, " of 4 or 8 bytes, got the size ", size);
  return input_.read<double>();
}

std::string_view Fields::token() {
  if (!binary_) input_.skip_blank();
  if (input_.peek() == Input::kEnd) input_.cut_off();
  const std::string_view token = input_.word();
  // `word` has looked at the next byte, so consuming it moves no memory.
  if (binary_ && input_.read<char>() != ' ') fail("expected a space after ", quoted(token));
  return token;
}

void Fields::expect(std::string_view token) {
  const std::string_view found = this->token();
  if (found != token) fail("expected ", token, ", got ", quoted(found));
}

void Labels::check(std::span<const int32_t> labels) const {
  // Without an early exit the loop vectorises.
  const auto width = static_cast<uint32_t>(last_ - first_ + 1);
  uint32_t outside = 0;
  for (const int32_t label : labels) {
    outside |= static_cast<uint32_t>(static_cast<uint32_t>(label) - static_cast<uint32_t>(first_) >= width);
  }
  if (outside == 0) return;
  for (const int32_t label : labels) checked(label);
}

void Labels::refuse(int64_t label) const {
  if (has_model()) fail("the model has no transition-id ", label, ": it has 1 to ", last_);
  out_of_range(label, first_, last_, first_ == 0 ? "a pdf id" : "a label");
}

void read_alignment(Input& input, const Labels& labels, std::vector<int32_t>& alignment) {
  constexpr const char* kKind = "an alignment";
  const bool whole_file = input.position() == 0;
  alignment.clear();
  if (open_object(input, kKind)) {
    if (input.peek() != sizeof(int32_t)) wrong_kind(input, true, kKind);
    read_binary_alignment(input, labels, alignment);
    return;
  }
  require(!input.at_line_end() || !text_lattice_follows(input), "expected an alignment, got a lattice");
  require(!input.at_line_end() || !text_fst_follows(input), "expected an alignment, got an FST");
  while (!input.at_line_end()) {
    if (input.peek() == '[') wrong_kind(input, false, kKind);
    require(std::ssize(alignment) < kMostAlignmentFrames, "more than ", kMostAlignmentFrames, " frames");
    alignment.push_back(labels.checked(to_integer(input.word(), "an alignment's integer")));
  }
  if (!whole_file) return;
  // Keys that are numbers show only by there being more lines.
  input.skip_blank();
  require(input.peek() == Input::kEnd, kNeedsOffset);
}

}  // namespace torchext::io
