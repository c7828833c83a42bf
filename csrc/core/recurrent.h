// Arguments of the recurrent op: one layer in one direction, over whole sequences. Every array is
// contiguous. Arrays given as void* have the type in `storage`; null marks an absent one.
#pragma once

#include <stdexcept>
#include <string>

#include "core/cells.h"

namespace deepembed {

// Each step saves the gates, c and h of each unit, in a layout that the backend defines.
constexpr int64_t kSavedPerUnit = kGateCount + 2;

struct RecurrentInput {
  CellType cell;
  Storage storage;
  int64_t step_count, batch_size, input_size, hidden_size;  // only batch_size may be 0
  bool batch_first;  // concerns the input and its gradient only
  bool reverse;      // each row runs from its own last step to step 0

  const void* input;       // [step_count, batch_size, input_size], or batch first
  const int64_t* lengths;  // [batch_size], unchecked; padding must not affect any result

  DE_INLINE int64_t get_position(int64_t step, int64_t row) const {
    return batch_first ? row * step_count + step : step * batch_size + row;
  }
  DE_INLINE int64_t get_input_offset(int64_t step, int64_t row) const {
    return get_position(step, row) * input_size;
  }
  DE_INLINE int64_t get_output_offset(int64_t step, int64_t row) const {
    return (step * batch_size + row) * hidden_size;
  }
};

// Real is the element type of states and parameters: float, or void for the type in `storage`.
template <class Real>
struct BasicRecurrentLayer : RecurrentInput {
  const Real* h0;  // [batch_size, hidden_size]; null is zero
  const Real* c0;
  const Real* weight_ih;  // [gates * hidden_size, input_size], gates in torch's order
  const Real* weight_hh;  // [gates * hidden_size, hidden_size]
};

template <class Real>
struct BasicRecurrentForward : BasicRecurrentLayer<Real> {
  const Real* bias_ih;  // [gates * hidden_size], or null
  const Real* bias_hh;
  void* output;  // [step_count, batch_size, hidden_size], zero in padding; null if last_only
  Real* h_n;     // [batch_size, hidden_size]
  Real* c_n;
  float* saved;  // [step_count, batch_size, kSavedPerUnit * saved width]; null for inference
};

template <class Real>
struct BasicRecurrentBackward : BasicRecurrentLayer<Real> {
  const float* saved;
  const void* grad_output;  // each of these three may be null, which is zero
  const Real* grad_h_n;
  const Real* grad_c_n;
  void* grad_input;  // null if not required; zero past a row's length
  Real* grad_h0;     // null where h0 is
  Real* grad_c0;
  Real* grad_weight_ih;  // these four are null together if not required
  Real* grad_weight_hh;
  Real* grad_bias_ih;
  Real* grad_bias_hh;
};

using RecurrentLayer = BasicRecurrentLayer<float>;
using RecurrentForward = BasicRecurrentForward<float>;
using RecurrentBackward = BasicRecurrentBackward<float>;

// The tensor-core kernels take tanh cells and a batch of at least one row. Their `saved` is
// [step_count, batch_size rounded up to kTileRows, kTensorCoreSavedPerUnit * padded hidden_size].
using TensorCoreLayer = BasicRecurrentLayer<void>;
using TensorCoreForward = BasicRecurrentForward<void>;
using TensorCoreBackward = BasicRecurrentBackward<void>;
constexpr int kTileRows = 4, kTensorCoreSavedPerUnit = 5;

// Selects a tensor-core kernel. The two passes of a layer must agree on `hidden_size` only.
struct TileConfig {
  int64_t hidden_size;   // padded
  bool is_fused;         // the kernel also does the GEMMs of the input, which is at most as wide
  int64_t cluster_size;  // the blocks that share a tile's hidden units

  bool operator==(const TileConfig&) const = default;
};

inline std::invalid_argument make_length_error(int64_t row, int64_t length, int64_t step_count) {
  return std::invalid_argument("lengths[" + std::to_string(row) + "] is " + std::to_string(length) +
                               ", but must be from 0 to the input's step count, " +
                               std::to_string(step_count));
}

}  // namespace deepembed
