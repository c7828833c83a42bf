// Saved activations rarely fit in cache, and the loops that access them do too little arithmetic to
// hide the misses. So the GEMMs, which are compute-bound, prefetch them.
#pragma once

#include <algorithm>

#include "core/common.h"

namespace deepembed::DEEPEMBED_ISA {

class Prefetcher {
 public:
  void clear() { span_count_ = span_index_ = line_count_ = 0; }

  // Queues `size` floats for prefetching. Spans beyond kCapacity are dropped.
  DE_INLINE void add_span(const float* data, int64_t size) {
    if (span_count_ > 0 && spans_[span_count_ - 1].end == data) {
      spans_[span_count_ - 1].end += size;
    } else if (span_count_ < kCapacity) {
      spans_[span_count_++] = {data, data + size};
    }
    line_count_ += ceil_div(size, kFloatsPerLine);
  }

  // Distributes the queued prefetches evenly over the next `multiply_add_count` multiply-adds.
  void set_pace(int64_t multiply_add_count) {
    rate_ = (line_count_ << kRateShift) / std::max<int64_t>(multiply_add_count, 1);
  }

  DE_INLINE void advance(int64_t multiply_add_count) {
    for (int64_t line_count = (multiply_add_count * rate_ >> kRateShift) + 1;
         line_count > 0 && span_index_ < span_count_;) {
      const float *next = spans_[span_index_].next, *end = spans_[span_index_].end;
      for (; line_count > 0 && next < end; --line_count, next += kFloatsPerLine) {
        __builtin_prefetch(next, 0, 2);
      }
      spans_[span_index_].next = next;
      span_index_ += next >= end;
    }
  }

 private:
  static constexpr int64_t kFloatsPerLine = 16, kRateShift = 20, kCapacity = 256;
  struct Span {
    const float *next, *end;
  };
  Span spans_[kCapacity];
  int64_t span_count_ = 0, span_index_ = 0, line_count_ = 0, rate_ = 0;
};

}  // namespace deepembed::DEEPEMBED_ISA
