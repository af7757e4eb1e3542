// Errors for bad input. Python raises them as torchext._ops.InputError, a ValueError with the same fields.
#pragma once

#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace torchext {

// Parts of a message that also say which item of a batch is at fault, so that Python can add its key.
// Item reads "item 3". The other two read as their number, and point to the item that needs so many.
struct Item {
  int64_t index;
};
struct NeededFrames {
  int64_t count;
};
struct NeededPdfs {
  int64_t count;
};

// What those parts said, or -1. `item_at` is where "item 3" begins in the message.
struct Culprit {
  int64_t item = -1;
  int64_t item_at = -1;
  int64_t frames = -1;
  int64_t pdfs = -1;
};

struct InputError : std::invalid_argument {
  InputError(const std::string& message, const Culprit& at_fault)
      : std::invalid_argument(message), culprit(at_fault) {}
  Culprit culprit;
};

// Python raises it as torch.OutOfMemoryError.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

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

template <class Part>
void append_part(std::string& text, Culprit& culprit, const Part& part) {
  if constexpr (std::is_same_v<Part, Item>) {
    culprit.item = part.index;
    culprit.item_at = static_cast<int64_t>(text.size());
    text += "item " + std::to_string(part.index);
  } else if constexpr (std::is_same_v<Part, NeededFrames>) {
    append_text(text, culprit.frames = part.count);
  } else if constexpr (std::is_same_v<Part, NeededPdfs>) {
    append_text(text, culprit.pdfs = part.count);
  } else {
    append_text(text, part);
  }
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::string text;
  Culprit culprit;
  (append_part(text, culprit, parts), ...);
  throw InputError(text, culprit);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(parts...);
  }
}

}  // namespace torchext
