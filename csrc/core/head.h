// Arguments of the head op: [dropout, Linear, ReLU, BatchNorm, activation] for each block, then
// dropout and a last Linear. Each of these layers is optional. Every array is contiguous. The
// dropout before Linear n is stream n, with element row * input_width + column.
//
// On the CPU, the Linears may be causal convolutions. The input of each is then the concatenation
// of `tap_count` rows of the same sequence, oldest first, with zeros before the sequence's start.
#pragma once

#include <vector>

#include "core/activation.h"
#include "core/dropout.h"

namespace deepembed {

struct HeadLinear {
  int64_t input_width, output_width;  // both positive
  Dropout dropout;                    // of the input
  // [output_width, input_width]. Null in an absent Linear, which is the identity.
  const float* weight;
  const float* bias;   // may be null, and grad_bias with it
  float* grad_weight;  // every grad_ pointer is set only in the backward pass, which overwrites it
  float* grad_bias;
  int64_t tap_count = 1, dilation = 1;  // the rows of one input, and their spacing

  int64_t get_source_width() const { return input_width / tap_count; }
};

// Every field of an absent BatchNorm is zero.
struct HeadNorm {
  const float* gamma;
  const float* beta;
  float* grad_gamma;
  float* grad_beta;
  bool uses_batch;       // normalize by this batch's moments, and update the running moments
  bool rectifies_input;  // a ReLU precedes it; only after a Linear

  // Set only in the forward pass.
  float* running_mean;
  float* running_variance;
  int64_t* batches_tracked;
  float momentum;  // negative for a cumulative average
  float epsilon;

  // Written by the forward pass and read by the backward pass. Null if no backward pass will follow
  // and no row depends on another.
  float* mean;  // [saved width]: the batch's or the running mean, whichever was used
  float* inverse_deviation;
};

struct HeadBlock {
  HeadLinear linear;
  HeadNorm norm;
  Activation activation;

  // [row_count, saved width], under the same conditions as norm.mean: the Linear's output. On the
  // CPU, it is rectified if norm.rectifies_input.
  float* preactivations;
};

struct HeadStack {
  Storage storage;                // of the input, the output and their gradients
  int64_t row_count;              // may be 0; never 1 if a block uses the batch
  const void* input;              // [row_count, input_width of the first Linear]
  std::vector<HeadBlock> blocks;  // may be empty
  HeadLinear last;
  int64_t step_count = 1;  // the rows of each sequence

  const HeadLinear& get_linear(size_t stage) const {
    return stage < blocks.size() ? blocks[stage].linear : last;
  }

  // Subtracting the batch's mean cancels the bias. The sum that gives its gradient is then only
  // rounding error, so kernels multiply the sum by this factor, which still propagates NaN.
  float get_bias_grad_factor(size_t stage) const {
    if (stage == blocks.size()) return 1;
    return blocks[stage].norm.uses_batch && !blocks[stage].norm.rectifies_input ? 0 : 1;
  }
};

struct HeadForward : HeadStack {
  void* output;  // [row_count, last.output_width]
};

struct HeadBackward : HeadStack {
  const void* grad_output;
  void* grad_input;  // null if not required
};

}  // namespace deepembed
