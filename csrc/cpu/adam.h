#pragma once

#include "core/adam.h"

namespace deepembed::DEEPEMBED_ISA {

// A scalar loop that the compiler vectorizes.
DE_INLINE void update_values(const AdamCoefficients coefficients, float* __restrict values,
                             float* __restrict first_moments, float* __restrict second_moments,
                             const float* __restrict grads, float grad_scale, int64_t count) {
  for (int64_t index = 0; index < count; ++index) {
    float value = values[index], first_moment = first_moments[index];
    float second_moment = second_moments[index];
    coefficients.update_value(value, first_moment, second_moment, grad_scale * grads[index]);
    first_moments[index] = first_moment;
    second_moments[index] = second_moment;
    values[index] = value;
  }
}

}  // namespace deepembed::DEEPEMBED_ISA
