#include "io/input.h"

#include <charconv>
#include <cmath>

namespace torchext::io {
namespace {

bool is_line_end(int byte) { return byte == '\n' || byte == '\r' || byte == Input::kEnd; }

template <class T>
std::errc convert(std::string_view word, T& value) {
  if (std::ssize(word) > kMostWordBytes) return std::errc::invalid_argument;
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return end == word.data() + word.size() ? error : std::errc::invalid_argument;
}

template <class T>
T to_number(std::string_view word, const char* what) {
  T value{};
  const std::errc error = convert(word, value);
  if (error == std::errc{}) return value;
  fail("expected ", what, ", got ", word.empty() ? "nothing" : quoted(word),
       error == std::errc::result_out_of_range ? ", which is out of range" : "");
}

}  // namespace

void Input::restart(int64_t byte) {
  buffer_.clear();
  cursor_ = 0;
  start_ = last_ = blank_begin_ = blank_end_ = byte;
  line_ = byte == 0 ? 1 : 0;
  ended_ = false;
}

bool Input::refill(size_t count) {
  while (available() < count && !ended_) {
    start_ = position();
    buffer_.erase(buffer_.begin(), buffer_.begin() + static_cast<ptrdiff_t>(cursor_));
    cursor_ = 0;
    const std::string_view piece = pull_();
    buffer_.insert(buffer_.end(), piece.begin(), piece.end());
    ended_ = piece.empty();
  }
  return available() >= count;
}

void Input::cut_off() {
  last_ = start_ + static_cast<int64_t>(buffer_.size());
  fail("the file ends too soon: it is cut off");
}

int Input::peek_beyond(size_t ahead) {
  try {
    return peek(ahead);
  } catch (const StreamFailure&) {
    return kEnd;
  }
}

std::string_view Input::peek_line() {
  size_t searched = 0;
  for (; has(searched + 1); searched = available()) {
    const std::string_view text(buffer_.data() + cursor_, available());
    const size_t end = text.find('\n', searched);
    if (end != std::string_view::npos) return text.substr(0, end + 1);
  }
  return {buffer_.data() + cursor_, searched};
}

bool Input::starts_with(std::string_view text) {
  for (size_t i = 0; i < text.size(); ++i) {
    if (peek(i) != static_cast<unsigned char>(text[i])) return false;
  }
  return true;
}

bool Input::accept(std::string_view text) {
  last_ = position();
  if (!starts_with(text)) return false;
  cursor_ += text.size();
  return true;
}

void Input::skip(int64_t count) {
  for (auto left = static_cast<size_t>(count); left > 0;) {
    if (!has(1)) cut_off();
    const size_t ready = std::min(left, available());
    cursor_ += ready;
    left -= ready;
  }
  last_ = position();
}

void Input::skip_blank_byte() {
  if (position() != blank_end_) blank_begin_ = position();
  ++cursor_;
  last_ = blank_end_ = position();
  require(blank_end_ - blank_begin_ <= kMostBlankBytes, "more than ", kMostBlankBytes,
          " bytes of white space in a row");
}

void Input::skip_spaces() {
  while (is_space(peek())) skip_blank_byte();
}

bool Input::at_line_end() {
  skip_spaces();
  return is_line_end(peek());
}

void Input::end_line() {
  if (peek() == kEnd) return;
  // Converting a file to CRLF twice leaves CR CR LF.
  if (starts_with("\r\r\n")) skip_blank_byte();
  if (starts_with("\r\n")) skip_blank_byte();
  skip_blank_byte();
  if (line_ > 0) ++line_;
}

bool Input::skip_blank() {
  bool crossed = false;
  for (; at_line_end() && peek() != kEnd; crossed = true) end_line();
  return crossed;
}

std::string_view Input::take_text(size_t size) {
  const std::string_view text(buffer_.data() + cursor_, size);
  cursor_ += size;
  return text;
}

std::string_view Input::word(std::string_view stops, int64_t most) {
  last_ = position();
  for (size_t size = 0; size <= static_cast<size_t>(most); ++size) {
    const int byte = peek(size);
    if (is_space(byte) || is_line_end(byte) || std::ranges::count(stops, static_cast<char>(byte)) > 0) {
      return take_text(size);
    }
  }
  fail("more than ", most, " bytes without a space, starting ", quoted(take_text(static_cast<size_t>(most))));
}

std::string_view Input::rest_of_line() {
  skip_spaces();
  last_ = position();
  size_t size = 0;
  for (; !is_line_end(peek(size)); ++size) {
    require(size < kMostLineBytes, "a line of more than ", kMostLineBytes, " bytes");
  }
  std::string_view text = take_text(size);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

std::string quoted(std::string_view text) {
  constexpr size_t kShown = 32;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown = "'";
  for (const char letter : text.substr(0, kShown)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte >= ' ' && byte <= '~') {
      shown += letter;
    } else {
      shown += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  shown += text.size() > kShown ? "...'" : "'";
  // An scp's offsets count a file's bytes, so these parsers decode nothing.
  return text.find('\0') == std::string_view::npos ? shown
                                                   : shown + " (binary data, or UTF-16: save text as UTF-8)";
}

void out_of_range(int64_t value, int64_t least, int64_t most, const char* what) {
  fail("expected ", what, " from ", least, " to ", most, ", got ", value);
}

int64_t to_integer(std::string_view word, const char* what) { return to_number<int64_t>(word, what); }

double to_double(std::string_view word, const char* what) { return to_number<double>(word, what); }

float to_float(std::string_view word, const char* what) {
  float value = 0;
  if (convert(word, value) == std::errc{}) return value;
  const double wide = to_double(word, what);
  require(std::abs(wide) < 1, "expected ", what, ", got ", quoted(word), ", which is too large for float32");
  return static_cast<float>(wide);
}

}  // namespace torchext::io
