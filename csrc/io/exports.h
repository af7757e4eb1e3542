// The one C interface of all parsers. torchext/io/_parser.py calls it through ctypes, because a parser pulls
// its bytes from Python as it goes.
//
// `torchext_io_call` runs a reader by its name (call.h), and lists its results in the Exchange. The caller
// then allocates the arrays among them, and `torchext_io_take` fills those.
#pragma once

#include "io/input.h"

namespace torchext::io {

struct Parser;

enum Status : uint8_t { kDone, kMalformed, kStreamFailed, kOutOfMemory };

// An argument or a result. Python has a mirror of this layout, and of the next.
struct Value {
  const char* name;
  // kNumber, kText, or an array's element: kTypeOf.
  int64_t type;
  double number;
  // Null for an array that is a result.
  const void* data;
  int64_t count;
};

constexpr int64_t kNumber = 'n';
constexpr int64_t kText = 's';
// The letters of Python's `struct`.
template <class T>
constexpr int64_t kTypeOf =
    std::is_integral_v<T> ? (sizeof(T) == 4 ? 'i' : 'q') : (sizeof(T) == 4 ? 'f' : 'd');

// Python owns this. What the parser sets lasts until the next call.
struct Exchange {
  // Set by the pull callback. A negative size says that the stream failed.
  const char* piece;
  int64_t piece_size;
  const Value* results;
  int64_t num_results;
  // Under kMalformed.
  const char* message;
  // Of the next byte, or of the fault.
  Place place;
};

#pragma GCC visibility push(default)
extern "C" {

Parser* torchext_io_open(Exchange* exchange, void (*pull)());
void torchext_io_close(Parser* parser);
int torchext_io_call(Parser* parser, const char* reader, int64_t amount, const Value* arguments,
                     int64_t count);
// `arrays` has an address for each array among the results, in their order.
void torchext_io_take(Parser* parser, void* const* arrays);

}  // extern "C"
#pragma GCC visibility pop

}  // namespace torchext::io
