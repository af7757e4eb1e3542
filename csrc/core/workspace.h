// Where a pass runs, and the scratch memory that it has taken there.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/backend.h"
#include "core/views.h"

namespace torchext {

// Memory comes from PyTorch's allocator, is uninitialised, and lasts until it is released or the workspace
// ends. Releasing is safe as soon as the last kernel that uses the memory has been queued. One thread at a
// time may use a workspace.
class Workspace {
 public:
  // On the CPU. An operator has its Call, which is a workspace on its tensors' device.
  Workspace() = default;

  Queue queue() const { return queue_; }

  // Another on the same device and queue, for memory that should go at the end of a scope.
  Workspace nested() const { return {device_, queue_}; }

  // Null for a count of 0.
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count, sizeof(T)));
  }
  // These raise from 2^31 entries on.
  template <class T>
  Array<T> scratch(int64_t count) {
    const int32_t size = array_size(count);
    return {allocate<T>(size), size};
  }
  // Every byte is `byte`: 0 gives zeros, and 0xff gives -1.
  template <class T>
  Array<T> filled(int64_t count, int byte) {
    const Array<T> array = scratch<T>(count);
    backend::fill_bytes(array.data, byte, count * sizeof(T), queue_);
    return array;
  }
  // A copy of host memory. A CUDA graph cannot capture it.
  template <class T>
  Array<T> upload(std::span<const T> values) {
    const Array<T> array = scratch<T>(std::ssize(values));
    backend::copy_bytes(array.data, values.data(), values.size_bytes(), queue_);
    return array;
  }
  // Does nothing for an address that is not the start of one of this workspace's allocations.
  void release(const void* data);

  // These wait for the queue.
  template <class T>
  T read(const T* at) const {
    T value{};
    backend::copy_to_host(&value, at, sizeof(T), queue_);
    return value;
  }
  template <class T>
  std::vector<std::remove_const_t<T>> read(Array<T> array) const {
    std::vector<std::remove_const_t<T>> values(array.size);
    backend::copy_to_host(values.data(), array.data, values.size() * sizeof(T), queue_);
    return values;
  }

  // Raises unless an Array can have this many entries.
  static int32_t array_size(int64_t count);

 protected:
  Workspace(int32_t device, Queue queue) : device_(device), queue_(queue) {}

  int32_t device_ = -1;  // the GPU's number, or -1
  Queue queue_;

 private:
  struct Allocation {
    void* data;
    std::unique_ptr<void, void (*)(void*)> tensor;
  };

  void* allocate_bytes(int64_t count, int64_t element_bytes);

  std::vector<Allocation> allocations_;
};

}  // namespace torchext
