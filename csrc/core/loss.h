// Arguments of the loss op, which computes a batch's mean loss and its gradient together.
#pragma once

#include "core/common.h"

namespace deepembed {

// Numbered as in deepembed_ext/ops/loss.py. The prediction is [row_count, width, inner_size].
enum class LossType {
  kSquaredError,  // the first four take a target of the prediction's shape
  kAbsoluteError,
  kHuber,
  kBinaryCrossEntropy,
  kQuantile,          // the target is [row_count, width, 1], and there are inner_size levels
  kCrossEntropy,      // over `width` classes, with labels of [row_count, 1, inner_size]
  kSoftCrossEntropy,  // the same, with probabilities of the prediction's shape
};

enum class TargetType { kFloat32, kInt64, kInt32, kUInt8 };

struct LossForwardBackward {
  LossType type;
  TargetType target_type;
  int64_t row_count, width, inner_size;  // all positive
  const float* prediction;
  const void* target;
  const float* weights;  // [row_count], or null
  const float* levels;   // [inner_size] for kQuantile
  float* grad;

  // The mean loss goes to losses[*loss_index % loss_count], so graph replays can keep each one.
  float* losses;
  int64_t loss_count;
  const int64_t* loss_index;
  int64_t* arrival_count;  // zero between calls
};

}  // namespace deepembed
