// Arguments of the fold op, which composes two Linears into one: outer(inner(x)).
#pragma once

#include "core/common.h"

namespace deepembed {

struct FoldedPair {
  int64_t input_width, middle_width, output_width;  // all positive
  const float* inner_weight;                        // [middle_width, input_width]
  const float* inner_bias;
  const float* outer_weight;  // [output_width, middle_width]
};

struct FoldForward : FoldedPair {
  const float* outer_bias;  // may be null
  float* weight;            // [output_width, input_width]
  float* bias;
};

// The outer bias's gradient is grad_bias itself.
struct FoldBackward : FoldedPair {
  const float* grad_weight;
  const float* grad_bias;
  float* grad_inner_weight;
  float* grad_inner_bias;
  float* grad_outer_weight;
};

}  // namespace deepembed
