// A stream of bytes that arrives in pieces, read as binary values or as words and lines.
//
// Parsers report malformed input with `fail`, and their caller adds `Input::place()`. They never look past
// the end of their object, so an archive gives up all its whole entries before a fault that follows them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/errors.h"
#include "io/limits.h"

namespace torchext::io {

static_assert(std::endian::native == std::endian::little, "binary files are little-endian");

inline bool is_space(int byte) { return byte == ' ' || byte == '\t'; }

struct Place {
  int64_t byte = 0;
  // From 1; 0 where it is unknown, after binary data or a jump.
  int64_t line = 0;
};

// What `Input::Pull` throws if the stream breaks, and again at each later call.
struct StreamFailure : std::exception {};

class Input {
 public:
  static constexpr int kEnd = -1;
  // Gives the next piece, which must last until the following call; an empty one at the end.
  using Pull = std::function<std::string_view()>;

  explicit Input(Pull pull) : pull_(std::move(pull)) {}

  // Where the next byte lies, and where the value that was read last began.
  Place next_place() const { return {position(), line_}; }
  Place place() const { return {last_, line_}; }
  int64_t position() const { return start_ + static_cast<int64_t>(cursor_); }
  // Forgets what is buffered: the next piece begins at this byte of the file.
  void restart(int64_t byte);
  void forget_lines() { line_ = 0; }
  // Moves `place` to a fault that showed only later.
  void blame(Place place) {
    last_ = place.byte;
    line_ = place.line;
  }

  int peek(size_t ahead = 0) {
    return has(ahead + 1) ? static_cast<unsigned char>(buffer_[cursor_ + ahead]) : kEnd;
  }
  // For a look past the end of an object, which is whole even if the stream breaks there.
  int peek_beyond(size_t ahead);
  // The next byte if it has arrived, and otherwise kEnd. This never waits for a pipe.
  int peek_arrived() const { return available() > 0 ? static_cast<unsigned char>(buffer_[cursor_]) : kEnd; }
  // The bytes up to and with the next LF, unread; none at the end. It is for text whose lines Python has
  // already bounded. The view lasts until the next read.
  std::string_view peek_line();
  bool starts_with(std::string_view text);
  // Consumes `text` if it comes next.
  bool accept(std::string_view text);
  void skip(int64_t count);

  template <class T>
  T read() {
    last_ = position();
    if (!has(sizeof(T))) cut_off();
    T value;
    std::memcpy(&value, buffer_.data() + cursor_, sizeof(T));
    cursor_ += sizeof(T);
    return value;
  }

  template <class T>
  void append(std::vector<T>& values, int64_t count) {
    last_ = position();
    for (auto left = static_cast<size_t>(count); left > 0;) {
      if (!has(sizeof(T))) cut_off();
      const size_t ready = std::min(left, available() / sizeof(T));
      values.resize(values.size() + ready);
      std::memcpy(values.data() + values.size() - ready, buffer_.data() + cursor_, ready * sizeof(T));
      cursor_ += ready * sizeof(T);
      left -= ready;
    }
  }

  // In text, spaces and tabs are alike, and a line ends with LF, CRLF, CR or the end of the file.
  void skip_spaces();
  // Skips spaces, and says whether the line ends there.
  bool at_line_end();
  // Consumes the line ending that `at_line_end` found.
  void end_line();
  // Skips spaces and line endings, and says whether there was a line ending.
  bool skip_blank();
  // The bytes up to a space, a line ending or one of `stops`. The view lasts until the next read.
  std::string_view word(std::string_view stops = {}, int64_t most = kMostWordBytes);
  // The rest of the line, without the spaces around it. Its ending stays unread.
  std::string_view rest_of_line();

  [[noreturn]] void cut_off();

 private:
  size_t available() const { return buffer_.size() - cursor_; }
  bool has(size_t count) { return available() >= count || refill(count); }
  bool refill(size_t count);
  void skip_blank_byte();
  std::string_view take_text(size_t size);

  Pull pull_;
  std::vector<char> buffer_;
  size_t cursor_ = 0;
  int64_t start_ = 0;
  int64_t last_ = 0;
  int64_t line_ = 1;
  int64_t blank_begin_ = 0;
  int64_t blank_end_ = 0;
  bool ended_ = false;
};

// The start of `text` in quotes, with unprintable bytes escaped.
std::string quoted(std::string_view text);

// `what` names the value in messages, as in "a word id".
[[noreturn]] void out_of_range(int64_t value, int64_t least, int64_t most, const char* what);
inline int64_t in_range(int64_t value, int64_t least, int64_t most, const char* what) {
  if (value < least || value > most) out_of_range(value, least, most, what);
  return value;
}

// Numbers are spelt as in the C locale, whatever the process's own.
int64_t to_integer(std::string_view word, const char* what);
double to_double(std::string_view word, const char* what);
float to_float(std::string_view word, const char* what);

}  // namespace torchext::io
