// A trained network in its serving form: eval mode, with consecutive affine layers folded.
#pragma once

#include <optional>
#include <vector>

#include "core/activation.h"
#include "core/cells.h"
#include "core/context.h"

namespace deepembed {

struct Matrix {
  int64_t row_count, column_count;
  std::vector<float> values;
};

struct FrozenLinear {
  Matrix weight;  // [output_width, input_width]
  std::vector<float> bias;
};

struct FrozenRecurrent {
  CellType cell;
  FrozenLinear input_side, hidden_side;
};

// Causal, and followed by ReLU and then output * scale + shift.
struct FrozenConvolution {
  int64_t dilation;
  std::vector<FrozenLinear> taps;  // the current step's first; only its bias is used
  std::vector<float> scale, shift;
};

// The stages run in this order. deepembed_ext/serving.py validates that their sizes agree.
struct FrozenNetwork {
  std::vector<Matrix> tables;
  int64_t numeric_width;
  std::optional<FrozenLinear> projection;
  std::vector<FrozenRecurrent> recurrent;       // the result is the last h
  std::vector<FrozenConvolution> convolutions;  // result: the last step, then the mean
  std::vector<FrozenLinear> dense;
  std::vector<Activation> activations;  // after each of `dense` but the last
};

struct PredictorRequest {
  int64_t row_count, step_count;  // step_count is 1 for tabular input
  const int64_t* cats;            // [row_count, step_count, table count], unchecked
  const float* nums;              // [row_count, step_count, numeric_width]
  const int64_t* lengths;         // [row_count], or null
  float* output;                  // [row_count, output_width]
};

class Predictor {
 public:
  virtual ~Predictor() = default;

  // Any number of threads may call this concurrently.
  virtual void predict(const PredictorRequest& request, ThreadPool& pool) const = 0;
};

}  // namespace deepembed
