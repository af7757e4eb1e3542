#include <cstring>

#include "core/backend.h"

namespace torchext {

bool backend::is_cuda() { return false; }

Queue backend::current_queue(int32_t /*device*/) { return {}; }

void backend::fill_bytes(void* data, int byte, size_t count, Queue /*queue*/) {
  if (count > 0) std::memset(data, byte, count);
}

void backend::copy_bytes(void* to, const void* from, size_t count, Queue /*queue*/) {
  if (count > 0) std::memcpy(to, from, count);
}

void backend::copy_to_host(void* host, const void* data, size_t count, Queue queue) {
  copy_bytes(host, data, count, queue);
}

}  // namespace torchext
