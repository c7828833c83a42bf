// Arguments and arithmetic of one AdamW or SparseAdam step over many float32 parameters.
#pragma once

#include <cmath>
#include <vector>

#include "core/common.h"

namespace deepembed {

struct AdamSettings {
  double beta1, beta2, epsilon, weight_decay;
};

struct AdamCoefficients {
  float one_minus_beta1, beta2, one_minus_beta2, epsilon;
  float decay;                     // 1 - learning_rate * weight_decay
  float step_size;                 // learning_rate / (1 - beta1^step)
  float second_moment_correction;  // 1 / sqrt(1 - beta2^step)

  // The caller sets decay, step_size and second_moment_correction, which depend on the step.
  static DE_INLINE AdamCoefficients from_settings(const AdamSettings& settings) {
    return {static_cast<float>(1 - settings.beta1), static_cast<float>(settings.beta2),
            static_cast<float>(1 - settings.beta2), static_cast<float>(settings.epsilon)};
  }

  DE_INLINE void update_value(float& value, float& first_moment, float& second_moment,
                              float grad) const {
    first_moment += one_minus_beta1 * (grad - first_moment);
    second_moment = beta2 * second_moment + one_minus_beta2 * grad * grad;
    value = value * decay -
            step_size * first_moment / (sqrtf(second_moment) * second_moment_correction + epsilon);
  }
};

struct AdamParameter {
  int64_t size;
  int64_t step;  // counts from 1
  float* value;
  const float* grad;
  float* moments;  // [2, size]: running means of the gradient and of its square

  // If `row_indices` is set, the parameter is a table whose gradient is nonzero only in those rows,
  // and `grad` is [row_count, width]. Indices may repeat.
  const int64_t* row_indices;
  int64_t row_count, width;
};

struct AdamStep : AdamSettings {
  double learning_rate;
  std::vector<AdamParameter> parameters;
};

// The capturable step keeps the step counts and learning rate on the device, so a graph can replay
// it.
struct AdamCounters {
  int64_t step_count;     // each call adds 1
  int64_t arrival_count;  // zero between calls
};

struct CapturableAdamParameter {
  int64_t size;
  float* value;
  const float* grad;
  float* moments;
  AdamCounters* counters;
};

struct CapturableAdamStep : AdamSettings {
  const float* learning_rate;
  std::vector<CapturableAdamParameter> parameters;
};

// A table whose gradient is nonzero only in `row_indices`. No other row changes, in the table or
// in its moments.
struct SparseAdamTable {
  int64_t cardinality, width;
  float *values, *first_moments, *second_moments;  // [cardinality, width]
  int64_t row_count;
  const int64_t* row_indices;  // [row_count], unchecked; they may repeat
  const float* grad;           // [row_count, width]
  float grad_scale;            // -1 to maximize
  AdamCoefficients coefficients;
};

// Changes nothing if an index is invalid or, on a GPU, if an earlier op's data error is pending.
struct SparseAdamStep {
  std::vector<SparseAdamTable> tables;
};

}  // namespace deepembed
