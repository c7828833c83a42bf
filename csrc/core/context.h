// The threads, scratch memory and stream that the calling framework provides to a kernel, so that
// no kernel includes torch.
#pragma once

#include <functional>
#include <stdexcept>

#include "core/common.h"

namespace deepembed {

class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  virtual int64_t get_thread_count() const = 0;

  // Calls task(0) ... task(count - 1). Tasks must neither throw nor call back into the pool or its
  // context. Results may depend on the task's index, but never on its thread.
  virtual void run_tasks(int64_t count, const std::function<void(int64_t)>& task) = 0;
};

class Context : public ThreadPool {
 public:
  // Uninitialized, 64-byte aligned memory on the op's device, valid as long as the context.
  template <class T>
  T* allocate_scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  // The CUDA stream. A CPU-only context does not override this.
  virtual void* get_stream() const { throw_no_gpu_error(); }

 private:
  virtual void* allocate(int64_t bytes) = 0;
  [[noreturn]] static void throw_no_gpu_error() {
    throw std::logic_error("this context has no GPU");
  }
};

}  // namespace deepembed
