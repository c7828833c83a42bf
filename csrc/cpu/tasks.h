// Splitting work between threads. The split depends only on the sizes and the thread count, which
// is what makes results repeat bit for bit.
#pragma once

#include <algorithm>

#include "cpu/task_scratch.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace deepembed::DEEPEMBED_ISA {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }

  // Chunk `index` of `chunk_count` chunks of nearly equal size.
  Range get_chunk(int64_t index, int64_t chunk_count) const {
    return {begin + size() * index / chunk_count, begin + size() * (index + 1) / chunk_count};
  }
};

// `cycles` is the estimated cost of all tasks together.
inline int64_t choose_task_count(const ThreadPool& pool, int64_t cycles, int64_t max_task_count) {
  constexpr int64_t kMinCyclesPerTask = 12000;
  return std::max<int64_t>(
      1, std::min({pool.get_thread_count(), max_task_count, cycles / kMinCyclesPerTask}));
}

// Vanishing gradients of a long sequence pass through the denormal range, where x86 is many times
// slower. Flushing them changes a value by under 1e-38.
class FlushDenormals {
#ifdef __SSE2__
 public:
  FlushDenormals() { _mm_setcsr(previous_ | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(previous_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  const unsigned previous_ = _mm_getcsr();
#endif
};

// A single task runs on the calling thread, and so may use the context.
template <class Task>
void run_tasks(ThreadPool& pool, int64_t count, const Task& task) {
  const std::function<void(int64_t)> run_task = [&task](int64_t index) {
    [[maybe_unused]] const FlushDenormals flush;
    task(index);
  };
  count == 1 ? run_task(0) : pool.run_tasks(count, run_task);
}

// Calls body(range) on disjoint ranges that cover [0, count).
template <class Body>
void run_ranges(Context& context, int64_t count, int64_t cycles_per_item, const Body& body) {
  const int64_t task_count = choose_task_count(context, count * cycles_per_item, count);
  run_tasks(context, task_count,
            [&](int64_t task) { body(Range{0, count}.get_chunk(task, task_count)); });
}

}  // namespace deepembed::DEEPEMBED_ISA
