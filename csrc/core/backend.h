// What differs between the two libraries. Every op.cpp is compiled once and linked into both.
#pragma once

#include <cstddef>

#include "core/portable.h"

namespace torchext::backend {

bool is_cuda();
Queue current_queue(int32_t device);
void fill_bytes(void* data, int byte, size_t count, Queue queue);
// To the device, from there or from the host.
void copy_bytes(void* to, const void* from, size_t count, Queue queue);
// Waits for the queue.
void copy_to_host(void* host, const void* data, size_t count, Queue queue);

}  // namespace torchext::backend
