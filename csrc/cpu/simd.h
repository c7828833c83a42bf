// The vector type of one instruction set. The build compiles this directory once for each, setting
// DEEPEMBED_ISA to its namespace and DEEPEMBED_LANES to its width.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/common.h"

namespace deepembed::DEEPEMBED_ISA {

constexpr int kLanes = DEEPEMBED_LANES;

template <class Element, int count>
using VectorOf __attribute__((vector_size(count * sizeof(Element)))) = Element;
using Vec = VectorOf<float, kLanes>;

// Unlike memcpy, an access through this type tells the compiler that only floats can change.
template <int kWidth>
struct FloatVector {
  using Value = VectorOf<float, kWidth>;
  typedef float Unaligned __attribute__((vector_size(sizeof(Value)), aligned(alignof(float))));
};
template <>
struct FloatVector<1> {
  using Value = float;
  using Unaligned = float;
};

template <int kWidth = kLanes>
DE_INLINE typename FloatVector<kWidth>::Value load(const float* source) {
  return *reinterpret_cast<const typename FloatVector<kWidth>::Unaligned*>(source);
}
template <int kWidth = kLanes>
DE_INLINE void store(float* target, typename FloatVector<kWidth>::Value value) {
  *reinterpret_cast<typename FloatVector<kWidth>::Unaligned*>(target) = value;
}
DE_INLINE Vec broadcast(float value) { return value - Vec{}; }

DE_INLINE int64_t pad_to_vector(int64_t width) { return round_up(width, kLanes); }

// An odd number of cache lines, so that walking down a column uses every cache set.
DE_INLINE int64_t get_scratch_stride(int64_t width) { return round_up(width, 16) | 16; }

// For rows so short that a call of memcpy would cost more than the copy.
template <int kWidth = kLanes>
DE_INLINE void copy_row(float* target, const float* source, int64_t count) {
  if (count >= kWidth) {
    store<kWidth>(target, load<kWidth>(source));
    for (int64_t index = kWidth; kWidth == kLanes && index < count - kWidth; index += kWidth) {
      asm("" : "+r"(index));  // keeps the compiler from emitting memcpy
      store<kWidth>(target + index, load<kWidth>(source + index));
    }
    store<kWidth>(target + count - kWidth, load<kWidth>(source + count - kWidth));
  } else if constexpr (kWidth > 1) {
    copy_row<kWidth / 2>(target, source, count);
  }
}

DE_INLINE void copy_rows(float* target, int64_t target_stride, const float* source,
                         int64_t source_stride, int64_t row_count, int64_t count) {
  for (int64_t row = 0; row < row_count; ++row) {
    copy_row(target + row * target_stride, source + row * source_stride, count);
  }
}

template <int kWidth = kLanes>
DE_INLINE void add_row(float* __restrict target, const float* __restrict source, int64_t count) {
  int64_t index = 0;
  for (; index + kWidth <= count; index += kWidth) {
    store<kWidth>(target + index, load<kWidth>(target + index) + load<kWidth>(source + index));
  }
  if constexpr (kWidth > 1) {
    if (index < count) add_row<kWidth / 2>(target + index, source + index, count - index);
  }
}

DE_INLINE void multiply_row(float* __restrict target, const float* __restrict source,
                            int64_t count) {
  for (int64_t index = 0; index < count; ++index) target[index] *= source[index];
}

// Copies `count` floats, or none from a null source, and zeroes the rest of the last vector.
DE_INLINE void copy_padded(float* target, const float* source, int64_t count) {
  if (!source) {
    std::fill_n(target, pad_to_vector(count), 0.0f);
    return;
  }
  if (count % kLanes) store(target + pad_to_vector(count) - kLanes, Vec{});
  copy_row(target, source, count);
}

}  // namespace deepembed::DEEPEMBED_ISA
