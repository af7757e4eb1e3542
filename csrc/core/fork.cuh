// Work that runs beside a stream's own.
#pragma once

#include <map>
#include <utility>

#include "core/cuda.cuh"
#include "core/workspace.h"

namespace torchext {

// A workspace whose queue starts after all that the parent's holds so far. When it ends, the parent's queue
// waits for it, so a caller sees one stream, and a CUDA graph two branches.
//
// PyTorch's allocator knows only the parent's queue. So while a fork lasts, just one of the two may allocate,
// and the other's memory must stay.
class Fork : public Workspace {
 public:
  // Unless it is `wanted`, its queue is the parent's.
  explicit Fork(const Workspace& parent, bool wanted = true)
      : Workspace(parent.nested()), parent_(stream_of(parent.queue())) {
    if (!wanted) return;
    // A side stream joins its parent's capture, so no other parent or thread may share it.
    thread_local std::map<std::pair<int32_t, cudaStream_t>, Side> sides;
    side_ = &sides[{device_, parent_}];
    check_cuda(cudaEventRecord(side_->event, parent_));
    check_cuda(cudaStreamWaitEvent(side_->stream, side_->event));
    queue_ = {side_->stream};
  }
  Fork(const Fork&) = delete;
  Fork& operator=(const Fork&) = delete;
  // These fail only after an error that lasts, which the next launch reports.
  ~Fork() {
    if (side_ == nullptr) return;
    cudaEventRecord(side_->event, side_->stream);
    cudaStreamWaitEvent(parent_, side_->event);
  }

 private:
  struct Side {
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;

    // It has priority, or its small kernels would wait for all of a large one's blocks.
    Side() {
      int least = 0;
      int greatest = 0;
      check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest));
      check_cuda(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest));
      check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    }
    Side(const Side&) = delete;
    Side& operator=(const Side&) = delete;
    ~Side() {
      cudaEventDestroy(event);
      cudaStreamDestroy(stream);
    }
  };

  cudaStream_t parent_;
  const Side* side_ = nullptr;
};

}  // namespace torchext
