#pragma once

#include <torch/headeronly/util/BFloat16.h>

using __nv_bfloat16 = torch::headeronly::BFloat16;
inline __nv_bfloat16 __float2bfloat16(float value) { return value; }
inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 value) { return value.x; }
