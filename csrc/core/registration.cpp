#include "core/registration.h"

#include <utility>

namespace torchext {

// torchext/_ops/errors.py has the same layout.
struct ErrorNote {
  const char* message = nullptr;
  int64_t out_of_memory = 0;
  Culprit culprit;
};

namespace {

thread_local std::string last_message;
thread_local ErrorNote last_note;

void note(const std::exception& error, bool out_of_memory, const Culprit& culprit) {
  last_message = error.what();
  last_note = {last_message.c_str(), out_of_memory ? 1 : 0, culprit};
}

}  // namespace

void run_noting_errors(const Operator& entry, StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    entry.kernel(stack, arguments, results);
  } catch (const InputError& error) {
    note(error, false, error.culprit);
    throw;
  } catch (const OutOfMemory& error) {
    note(error, true, {});
    throw;
  }
}

// Hands over, once, the last error of this library's operators on the calling thread.
extern "C" __attribute__((visibility("default"))) void torchext_take_error(ErrorNote* note) {
  *note = std::exchange(last_note, {});
}

}  // namespace torchext
