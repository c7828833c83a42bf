// Types and helper functions shared by every op on every device.
#pragma once

#include <cstdint>

// Always inlined, so that the linker cannot substitute a copy built for another instruction set.
#ifdef __CUDACC__
#define DE_INLINE __host__ __device__ __forceinline__
#else
#define DE_INLINE inline __attribute__((always_inline))
#endif

namespace deepembed {

// The element type of activations in memory. Arithmetic is always float32, and CPU kernels receive
// only kFloat32.
enum class Storage { kFloat32, kBFloat16, kFloat16 };

DE_INLINE constexpr int64_t get_element_bytes(Storage storage) {
  return storage == Storage::kFloat32 ? 4 : 2;
}

DE_INLINE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

DE_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Rows saved for the backward pass fill whole cache lines, which suits every vector width.
// deepembed_ext/ops/fake.py repeats this rule to give traced tensors their shapes.
DE_INLINE constexpr int64_t get_saved_width(int64_t width) { return round_up(width, 16); }

// Value is a float or a vector of floats. Both comparisons propagate NaN, as torch's do.
template <class Value>
DE_INLINE Value relu(Value value) {
  return value < 0.0f ? Value{} : value;
}

template <class Value>
DE_INLINE Value relu_backward(Value grad, Value activation) {
  return activation <= 0.0f ? Value{} : grad;
}

}  // namespace deepembed
