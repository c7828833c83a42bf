// Arguments of the gather op, which starts a training step. It reads everything that differs
// between steps from device memory, so replaying a graph needs no copy or fill.
#pragma once

#include <vector>

#include "core/common.h"

namespace deepembed {

// Sample i is the `window_length` rows from starts[i], or row i if `starts` is null.
struct GatherSource {
  const void* data;
  int64_t row_count, row_bytes;
  const int64_t* starts;
  int64_t sample_count, window_length;
  void* output;  // [batch_size, window_length, row_bytes]
};

struct StepCursor {
  int64_t step_index;     // each call adds 1
  int64_t order_offset;   // each call adds batch_size
  int64_t arrival_count;  // zero between calls
};

struct StepInputs {
  StepCursor* cursor;
  int64_t batch_size;
  const int64_t* order;  // sample indices, or null for 0, 1, 2...
  int64_t order_size;

  // A ring buffer: the step's slot is step_index % slot_count.
  const float* learning_rates;
  int64_t slot_count;
  float* learning_rate;
  int64_t* slot;

  // seeds[i] is Philox of (*base_seed, i, step_index).
  const int64_t* base_seed;
  int64_t* seeds;
  int64_t seed_count;
};

// A sample that is out of range is filled with 0xFF bytes: NaN, or the index -1.
struct GatherBatch : StepInputs {
  std::vector<GatherSource> sources;
};

}  // namespace deepembed
