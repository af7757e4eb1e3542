// Errors for bad input. Python sees std::invalid_argument as ValueError.
#pragma once

#include <charconv>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace torchext {

template <class Part>
void append_text(std::string& text, const Part& part) {
  if constexpr (std::is_floating_point_v<Part>) {
    char digits[32];  // to_string would show -1e-9 as -0.000000
    text.append(digits, std::to_chars(digits, digits + sizeof(digits), part).ptr);
  } else if constexpr (std::is_arithmetic_v<Part>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  throw std::invalid_argument(text);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(parts...);
  }
}

}  // namespace torchext
