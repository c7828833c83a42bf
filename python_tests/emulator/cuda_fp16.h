#pragma once

#include <torch/headeronly/util/Half.h>

#include "intrinsics.h"

using __half = torch::headeronly::Half;
struct alignas(4) __half2 {
  __half x, y;
};
inline __half __ushort_as_half(uint16_t bits) { return {bits, __half::from_bits()}; }
inline uint16_t __half_as_ushort(__half value) { return value.x; }
inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return value; }
inline __half2 __floats2half2_rn(float low, float high) { return {low, high}; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
