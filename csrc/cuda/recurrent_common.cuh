// What both passes of a recurrent layer share.
//
// Saved records, projected inputs and gate gradients all have one row for each position of the
// input, in the input's order, so that GEMMs with the input need no transposition. A record holds
// the four activated gates of each unit, then every previous c, then every previous h. A `step`
// counts a row's iterations, and a `time` is the corresponding index in the tensors.
#pragma once

#include "core/recurrent.h"
#include "cuda/convert.cuh"
#include "cuda/data_errors.cuh"
#include "cuda/gemm.cuh"
#include "cuda/resident_weights.cuh"

namespace deepembed::cuda {

struct DeviceMath {
  using Value = float;
  // The fast intrinsics are accurate to a few ULP here, and return 0 on overflow.
  static DE_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1.0f, 1.0f + __expf(-x));
#else
    return 1.0f / (1.0f + expf(-x));
#endif
  }
  static DE_INLINE float tanh(float x) { return tanhf(x); }
};

DE_INLINE int64_t get_record_size(const RecurrentLayer& layer) {
  return kSavedPerUnit * get_saved_width(layer.hidden_size);
}
DE_INLINE int64_t get_previous_c_offset(const RecurrentLayer& layer) {
  return kGateCount * layer.hidden_size;
}
DE_INLINE int64_t get_previous_h_offset(const RecurrentLayer& layer) {
  return (kGateCount + 1) * layer.hidden_size;
}

// Steps are counted in 32 bits, because the on-chip kernels have no registers to spare.
inline void check_steps(const RecurrentInput& layer) {
  if (layer.step_count > INT32_MAX / 2) {
    throw std::runtime_error("the sequence is too long for one launch");
  }
}

inline void check_saved_alignment(const float* saved) {
  if (reinterpret_cast<uintptr_t>(saved) % alignof(float4)) {
    throw std::runtime_error("saved must be aligned as the forward op returned it");
  }
}

// The input in `storage`, with zeros past each row's length, for the weight gradient's GEMM.
// Padding may hold NaN, which its zero gradient would not cancel.
const void* mask_padded_input(const RecurrentInput& layer, Storage storage, Context& context);

// Returns 0 for a row outside the batch, and for a length outside [0, step_count], which it
// reports.
DE_DEVICE int get_row_length(const RecurrentInput& layer, int64_t row, DataErrors* errors) {
  if (row >= layer.batch_size) return 0;
  if (!layer.lengths) return layer.step_count;
  const int64_t length = layer.lengths[row];
  if (length >= 0 && length <= layer.step_count) return length;
  report_error(errors->length, length, row, layer.step_count);
  return 0;
}

// Returns the same value in every thread, because any four adjacent lanes hold all the block's
// rows.
DE_DEVICE int get_max_length_in_block(int length) {
  for (int distance = 1; distance < kBlockRows; distance *= 2) {
    const int other = __shfl_xor_sync(kFullWarpMask, length, distance);
    length = other > length ? other : length;
  }
  return length;
}

// Identifies one hidden unit of one batch row.
struct StateIndex {
  const RecurrentLayer& layer;
  int64_t row;
  int unit;
  int length;

  DE_DEVICE bool is_valid() const { return row < layer.batch_size && unit < layer.hidden_size; }
  DE_DEVICE bool is_active_at(int step) const { return step < length && unit < layer.hidden_size; }
  DE_DEVICE int64_t get_state_offset() const { return row * layer.hidden_size + unit; }
  DE_DEVICE float read_state(const float* states) const {
    return states && is_valid() ? states[get_state_offset()] : 0.0f;
  }
  // Steps past the length map to the padding, in either direction.
  DE_DEVICE int get_time(int step) const {
    return layer.reverse && step < length ? length - 1 - step : step;
  }
  DE_DEVICE int64_t get_position(int step) const { return layer.get_position(get_time(step), row); }
  DE_DEVICE int64_t get_output_offset(int step) const {
    return layer.get_output_offset(get_time(step), row) + unit;
  }
};

// For kernels with a thread per unit of each row, in flat order.
DE_DEVICE StateIndex get_flat_state_index(const RecurrentLayer& layer, DataErrors* errors) {
  const int64_t row = get_global_thread_index() / layer.hidden_size;
  return {layer, row, static_cast<int>(get_global_thread_index() % layer.hidden_size),
          get_row_length(layer, row, errors)};
}

DE_DEVICE StateIndex get_resident_state_index(const RecurrentLayer& layer, int64_t tile,
                                              DataErrors* errors) {
  const int64_t row = tile * kBlockRows + threadIdx.x % kBlockRows;
  return {layer, row, static_cast<int>(threadIdx.x / kBlockRows),
          get_row_length(layer, row, errors)};
}

inline LinearGemms get_input_gemms(const RecurrentLayer& layer) {
  return {layer.step_count * layer.batch_size, layer.input_size,
          count_weight_gates(layer.cell) * layer.hidden_size, layer.weight_ih};
}

inline LinearGemms get_hidden_gemms(const RecurrentLayer& layer, int64_t row_count) {
  return {row_count, layer.hidden_size, count_weight_gates(layer.cell) * layer.hidden_size,
          layer.weight_hh};
}

}  // namespace deepembed::cuda
