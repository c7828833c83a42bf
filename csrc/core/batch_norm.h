// BatchNorm's arithmetic for one column. Value is a float or a vector of floats.
#pragma once

#include <cmath>

#include "core/head.h"

namespace deepembed {

// Sums of squares are taken about the mean, because E[x^2] - E[x]^2 cancels when the mean is large.
template <class Value>
struct Moments {
  Value count, mean, squared_deviations;

  // The pairwise update of Chan, Golub and LeVeque. `other` must hold at least one value.
  DE_INLINE void merge(const Moments& other) {
    const Value mean_delta = other.mean - mean;
    const Value fraction = other.count / (count + other.count);
    squared_deviations += other.squared_deviations + mean_delta * mean_delta * count * fraction;
    mean += mean_delta * fraction;
    count += other.count;
  }
};

// Computed in double, because a rounding error here would bias a whole column.
DE_INLINE float compute_inverse_deviation(float variance, float epsilon) {
#ifdef __CUDA_ARCH__
  return rsqrt(static_cast<double>(variance) + epsilon);  // a fifth of the instructions
#else
  return 1 / sqrt(static_cast<double>(variance) + epsilon);
#endif
}

// As in torch, the running variance is unbiased. `batch_count` includes this batch.
DE_INLINE void update_running_moments(const HeadNorm& norm, int64_t column,
                                      const Moments<float>& batch, int64_t batch_count) {
  const float weight = norm.momentum < 0 ? 1.0f / batch_count : norm.momentum;
  const float variance = batch.squared_deviations / (batch.count - 1);
  norm.running_mean[column] = (1 - weight) * norm.running_mean[column] + weight * batch.mean;
  norm.running_variance[column] = (1 - weight) * norm.running_variance[column] + weight * variance;
}

// The gradient of a BatchNorm's input. `scale` is gamma * inverse deviation. The two means are
// those of grad and grad * standardized over the batch, or zero under running statistics.
template <class Value>
DE_INLINE Value compute_norm_input_grad(Value grad, Value standardized, Value scale,
                                        Value mean_grad, Value mean_grad_standardized) {
  // With running statistics the coefficient is zero, and an infinite input must not give NaN.
  standardized = mean_grad_standardized == 0.0f ? Value{} : standardized;
  return (grad - mean_grad - standardized * mean_grad_standardized) * scale;
}

}  // namespace deepembed
