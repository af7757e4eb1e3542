#include "io/htk/slf_fields.h"

#include "io/input.h"

namespace torchext::io {
namespace {

// The first byte from `at` on that `stop` accepts and no backslash protects, or the size.
template <class Stop>
size_t find_unescaped(std::string_view text, size_t at, const Stop& stop) {
  while (at < text.size() && !stop(text[at])) at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

bool starts_with_octal_byte(std::string_view text) {
  const auto is_octal = [](char letter) { return letter >= '0' && letter <= '7'; };
  return text.size() >= 3 && text[0] <= '3' && std::ranges::all_of(text.substr(0, 3), is_octal);
}

}  // namespace

std::string_view SlfFields::unescape(std::string_view text) {
  if (text.find('\\') == std::string_view::npos) return text;
  const size_t begin = unescaped_.size();
  for (size_t at = 0; at < text.size(); ++at) {
    const bool escaped = text[at] == '\\' && at + 1 < text.size();
    if (escaped) ++at;
    if (escaped && starts_with_octal_byte(text.substr(at))) {
      int byte = 0;
      for (const char digit : text.substr(at, 3)) byte = (byte * 8) + (digit - '0');
      unescaped_ += static_cast<char>(byte);
      at += 2;
    } else {
      unescaped_ += text[at];
    }
  }
  return std::string_view(unescaped_).substr(begin);
}

std::string_view SlfFields::take_value(std::string_view& rest) {
  const std::string_view text = rest;
  if (text.starts_with('"') || text.starts_with('\'')) {
    const size_t close = find_unescaped(text, 1, [&](char letter) { return letter == text[0]; });
    // Otherwise the quote is a letter, as in 'EM.
    if (close + 1 == text.size() || (close < text.size() && is_space(text[close + 1]))) {
      rest.remove_prefix(close + 1);
      return unescape(text.substr(1, close - 1));
    }
  }
  const size_t end = find_unescaped(text, 0, is_space);
  rest.remove_prefix(end);
  return unescape(text.substr(0, end));
}

const std::vector<SlfField>& SlfFields::split(std::string_view line) {
  fields_.clear();
  unescaped_.clear();
  // Values only shrink, so the buffer never moves under the views.
  unescaped_.reserve(line.size());
  while (true) {
    while (!line.empty() && is_space(line.front())) line.remove_prefix(1);
    if (line.empty() || line.front() == '#') return fields_;
    size_t end = 0;
    while (end < line.size() && !is_space(line[end]) && line[end] != '=' && line[end] != '~') ++end;
    const std::string_view name = line.substr(0, end);
    const char separator = end < line.size() ? line[end] : ' ';
    if (separator == '~' && end == 1) {
      fail("the field ", quoted(name), " is binary (~ for =), and only text lattices are read");
    }
    if (separator == '=' && end > 0) {
      line.remove_prefix(end + 1);
      fields_.push_back({name, take_value(line)});
    } else {
      fields_.push_back({{}, take_value(line)});
    }
  }
}

}  // namespace torchext::io
