// One float array per task, for the duration of a call.
//
// Hardware prefetchers read tens of kilobytes past the end of an array. If another core writes
// there, the two contend for the cache lines, which was measured to cost a third of an LSTM's time.
// So a task's arrays are adjacent, and padded from other tasks', in a thread-local arena. Reusing
// the arena also keeps them in the same core's cache between calls.
#pragma once

#include <memory>
#include <new>

#include "core/context.h"

namespace deepembed::DEEPEMBED_ISA {

class TaskScratch {
 public:
  TaskScratch(Context& context, int64_t task_count, int64_t size)
      : arena_(get_thread_arena()), previous_used_size_(arena_.used_size) {
    size = round_up(size, 16);
    if (arena_.used_size == 0 && arena_.task_count < context.get_thread_count()) {
      arena_.data.reset(new CacheLine[context.get_thread_count() * kArenaStride / 16]);
      arena_.task_count = context.get_thread_count();
    }
    if (task_count <= arena_.task_count && arena_.used_size + size <= kArenaSize) {
      data_ = reinterpret_cast<float*>(arena_.data.get()) + arena_.used_size;
      stride_ = kArenaStride;
      arena_.used_size += size;
    } else {
      stride_ = size + kPadding;
      data_ = context.allocate_scratch<float>(task_count ? task_count * stride_ - kPadding : 0);
    }
  }
  // Scopes end in reverse order, so the arena is a stack.
  ~TaskScratch() { arena_.used_size = previous_used_size_; }
  TaskScratch(const TaskScratch&) = delete;

  float* operator[](int64_t task) const { return data_ + task * stride_; }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr int64_t kArenaSize = 0;  // so that each array's bounds are checked
#else
  static constexpr int64_t kArenaSize = 384 * 1024;
#endif
  static constexpr int64_t kPadding = 32 * 1024, kArenaStride = kArenaSize + kPadding;

  struct alignas(64) CacheLine {
    float floats[16];
  };
  struct Arena {
    std::unique_ptr<CacheLine[]> data;
    int64_t task_count = 0, used_size = 0;
  };
  static Arena& get_thread_arena() {
    thread_local Arena arena;
    return arena;
  }

  Arena& arena_;
  const int64_t previous_used_size_;
  float* data_;
  int64_t stride_;
};

}  // namespace deepembed::DEEPEMBED_ISA
