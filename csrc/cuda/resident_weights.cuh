// A weight matrix that stays in one block's registers and shared memory for a whole sequence, and
// is multiplied by one operand vector for each of the block's four batch rows.
//
// A group of kGroupSize adjacent threads computes four outputs, and lane l of the group takes k =
// l, l + kGroupSize, ... One float4 of weights (four outputs) and one of operands (four rows) then
// feed 16 multiply-adds, which keeps the kernel within shared memory's bandwidth. A thread's first
// kRegisterIterations weights are in registers, and the rest in shared memory.
#pragma once

#include "cuda/runtime.cuh"

namespace deepembed::cuda {

constexpr int kBlockRows = 4;
constexpr int kMaxResidentUnits = 128;

// Thread 4 * unit + row holds the state of that unit in that row.
inline int count_state_threads(int64_t unit_count) {
  return kBlockRows * round_up(unit_count, kWarpSize / kBlockRows);
}

template <int kGroupSize>
class ResidentWeights {
  static constexpr int kRegisterIterations = 16, kUnroll = 4;

  static DE_INLINE int count_iterations(int k_size) {
    return round_up(ceil_div(k_size, kGroupSize), kUnroll);
  }

 public:
  static Grid make_grid(int64_t batch_size, int thread_count, int k_size) {
    // Blocks stride over the tiles, so that a large batch does not reload the weights for each.
    constexpr int64_t kMaxBlocks = 2048;
    const int iteration_count = count_iterations(k_size);
    const int vector_count = 2 * iteration_count * kGroupSize +
                             std::max(iteration_count - kRegisterIterations, 0) * thread_count;
    return {std::min(ceil_div(batch_size, kBlockRows), kMaxBlocks), thread_count,
            vector_count * static_cast<int64_t>(sizeof(float4))};
  }

  // get_weight(k, i) returns the weight from operand k to output i of this thread's group.
  template <class GetWeight>
  DE_DEVICE ResidentWeights(int k_size, GetWeight get_weight)
      : iteration_count_(count_iterations(k_size)), lane_(threadIdx.x % kGroupSize) {
    const auto load_weights = [&](int iteration) {
      const int k = iteration * kGroupSize + lane_;
      return k < k_size ? make_float4(get_weight(k, 0), get_weight(k, 1), get_weight(k, 2),
                                      get_weight(k, 3))
                        : make_float4(0, 0, 0, 0);
    };
#pragma unroll
    for (int iteration = 0; iteration < kRegisterIterations; ++iteration) {
      registers_[iteration] = load_weights(iteration);
    }
    for (int iteration = kRegisterIterations; iteration < iteration_count_; ++iteration) {
      get_shared_weights(iteration) = load_weights(iteration);
    }
    for (int k = k_size + threadIdx.x; k < iteration_count_ * kGroupSize; k += blockDim.x) {
      get_operands(0)[k] = get_operands(1)[k] = make_float4(0, 0, 0, 0);
    }
  }

  // Must be called for every k and row before each `multiply_operands`.
  DE_DEVICE void set_operand(int k, int row, float value) const {
    reinterpret_cast<float*>(get_operands(buffer_) + k)[row] = value;
  }

  // Each thread receives 16 / kGroupSize of the group's sums: all four outputs of row `lane` in a
  // group of 4, or output lane / 4 of row lane % 4 in a group of 16. Operands are double-buffered,
  // so one barrier per step is enough.
  //
  // In a group of 4, the last output sums only k < `last_output_k_size`, if that is positive. Zero
  // weights are not equivalent, because they turn an infinite operand into NaN.
  DE_DEVICE void multiply_operands(float (&result)[16 / kGroupSize], int last_output_k_size = 0) {
    __syncthreads();
    const float4* operands = get_operands(buffer_) + lane_;
    buffer_ ^= 1;
    float sums[16] = {};
    const auto accumulate = [&](float4 weights, float4 operand, int iteration) {
      const bool skips_last =
          last_output_k_size > 0 && iteration * kGroupSize >= last_output_k_size - lane_;
      kGroupSize == 4 ? add_outer_product(sums, operand, weights, skips_last)
                      : add_outer_product(sums, weights, operand);
    };
#pragma unroll
    for (int first = 0; first < kRegisterIterations; first += kUnroll) {
      if (first >= iteration_count_) break;
#pragma unroll
      for (int iteration = first; iteration < first + kUnroll; ++iteration) {
        accumulate(registers_[iteration], operands[iteration * kGroupSize], iteration);
      }
    }
#pragma unroll 2
    for (int iteration = kRegisterIterations; iteration < iteration_count_; ++iteration) {
      accumulate(get_shared_weights(iteration), operands[iteration * kGroupSize], iteration);
    }

    exchange_halves<kGroupSize / 2, 8>(sums);
#pragma unroll
    for (int index = 0; index < 16 / kGroupSize; ++index) result[index] = sums[index];
  }

 private:
  // One step of a reduce-scatter: lanes kDistance apart each keep half of the sums, and send the
  // rest.
  template <int kDistance, int kHalfCount>
  DE_DEVICE void exchange_halves(float (&sums)[16]) const {
    const bool is_upper = lane_ & kDistance;
#pragma unroll
    for (int index = 0; index < kHalfCount; ++index) {
      const float low = sums[index], high = sums[index + kHalfCount];
      sums[index] = (is_upper ? high : low) +
                    __shfl_xor_sync(kFullWarpMask, is_upper ? low : high, kDistance);
    }
    if constexpr (kDistance > 1) exchange_halves<kDistance / 2, kHalfCount / 2>(sums);
  }

  DE_DEVICE float4* get_operands(int buffer) const {
    return get_shared_memory<float4>() + buffer * iteration_count_ * kGroupSize;
  }
  DE_DEVICE float4& get_shared_weights(int iteration) const {
    return get_operands(2)[(iteration - kRegisterIterations) * blockDim.x + threadIdx.x];
  }

  float4 registers_[kRegisterIterations];
  const int iteration_count_, lane_;
  int buffer_ = 0;
};

}  // namespace deepembed::cuda
