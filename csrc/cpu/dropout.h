#pragma once

#include "core/dropout.h"
#include "cpu/simd.h"

namespace deepembed::DEEPEMBED_ISA {

// Factors are drawn in full vectors of Philox blocks, so a buffer needs this many extra floats.
constexpr int64_t kDropoutPadding = 8 * kLanes + kDrawsPerBlock;

// Returns the factors of elements [first, first + count) of `stream`, as a pointer into `buffer`.
const float* draw_dropout_factors(const Dropout& dropout, uint32_t stream, int64_t first,
                                  int64_t count, float* buffer);

}  // namespace deepembed::DEEPEMBED_ISA
