// Vector activation functions. Sigmoid and tanh each take one division, and are accurate to a few
// ULP.
#pragma once

#include "core/activation.h"
#include "cpu/simd.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace deepembed::DEEPEMBED_ISA {

struct VectorMath {
  using Value = Vec;

  // These instructions return their second operand when it is NaN. GCC does not emit them by
  // itself.
  static DE_INLINE Vec clamp(Vec x, float limit) {
    const Vec high = broadcast(limit), low = broadcast(-limit);
#if defined(__AVX512F__)
    return _mm512_maskz_min_ps(0xFFFF, high, _mm512_maskz_max_ps(0xFFFF, low, x));
#elif defined(__AVX2__) && DEEPEMBED_LANES == 8
    return _mm256_min_ps(high, _mm256_max_ps(low, x));
#elif defined(__SSE2__) && DEEPEMBED_LANES == 4
    return _mm_min_ps(high, _mm_max_ps(low, x));
#else
    return x < low ? low : (x > high ? high : x);
#endif
  }

  // exp(x) = power * (even + odd) / (even - odd): a power of two, times the (3, 3) Pade
  // approximant of the remainder. Callers fold that division into their own.
  struct Exponential {
    Vec power, even, odd;
  };

  static DE_INLINE Exponential split_exponential(Vec x) {
    // Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold with the exponent bias.
    constexpr float kRoundingBias = 12582912.0f + 127;
    const Vec rounded = x * 1.44269504f + kRoundingBias;
    const Vec remainder = x - (rounded - kRoundingBias) * 0.693147181f;
    const Vec square = remainder * remainder;
    return {reinterpret_cast<Vec>(reinterpret_cast<VectorOf<uint32_t, kLanes>>(rounded) << 23),
            square * 0.1f + 1.0f, remainder * (square * (1.0f / 120) + 0.5f)};
  }

  static DE_INLINE Vec sigmoid(Vec x) {
    const auto [power, even, odd] = split_exponential(clamp(x, 87));
    const Vec numerator = power * (even + odd);
    return numerator / (numerator + (even - odd));
  }

  // Arranged so that nothing cancels near zero, where power is 1.
  static DE_INLINE Vec tanh(Vec x) {
    const auto [power, even, odd] = split_exponential(clamp(x + x, 40));
    const Vec power_minus_one = power - 1.0f, power_plus_one = power + 1.0f;
    return (power_minus_one * even + power_plus_one * odd) /
           (power_plus_one * even + power_minus_one * odd);
  }
};

// Calls function.operator()<kType>() for the kType that equals `type`, unless that is the identity.
template <ActivationType kType = ActivationType::kRelu, class Function>
DE_INLINE void select_activation(ActivationType type, Function&& function) {
  if constexpr (kType != ActivationType::kCount) {
    if (type == kType) return function.template operator()<kType>();
    select_activation<static_cast<ActivationType>(static_cast<int>(kType) + 1)>(type, function);
  }
}

// Updates `values` in place, and writes `derivatives` unless it is null. The rows of both are
// `stride` apart, and padded to full vectors.
inline void apply_activation(Activation activation, float* values, float* derivatives,
                             int64_t row_count, int64_t width, int64_t stride) {
  select_activation(activation.type, [=]<ActivationType kType>() {
    for (int64_t row = 0; row < row_count; ++row) {
      for (int64_t index = row * stride; index < row * stride + width; index += kLanes) {
        const auto [value, derivative] = evaluate_activation<VectorMath>(
            {kType, activation.negative_slope}, load(values + index));
        store(values + index, value);
        if (derivatives) store(derivatives + index, derivative);
      }
    }
  });
}

}  // namespace deepembed::DEEPEMBED_ISA
