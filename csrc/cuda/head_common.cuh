// The arithmetic of a block, and the reductions over the batch, for both implementations of the
// head. Both save each block's preactivations, and recompute its output whenever they read them.
#pragma once

#include "core/batch_norm.h"
#include "cuda/runtime.cuh"

// For the two kernels that need more than 128 registers before sm_90.
#if __CUDA_ARCH__ >= 900
#define DE_HEAD_BACKWARD_BOUNDS __launch_bounds__(kThreads, 2)
#else
#define DE_HEAD_BACKWARD_BOUNDS __launch_bounds__(kThreads, 1)
#endif

namespace deepembed::cuda::head {

// The value whose moments BatchNorm takes.
DE_DEVICE float compute_norm_input(float preactivation, bool is_rectified) {
  return is_rectified && preactivation < 0.0f ? 0.0f : preactivation;
}

// `scale` is gamma * inverse deviation. An absent BatchNorm has mean 0, scale 1 and beta 0.
DE_DEVICE float compute_norm_output(float preactivation, bool is_rectified, float mean, float scale,
                                    float beta) {
  return (compute_norm_input(preactivation, is_rectified) - mean) * scale + beta;
}

struct ActivationMath {
  static DE_INLINE float clamp(float x, float limit) {
    return x < -limit ? -limit : (x > limit ? limit : x);  // unlike fminf, keeps NaN
  }
  static DE_INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
};

// A copy in each iteration of the unrolled loops would multiply the code size and the compile time.
static __device__ __attribute__((noinline, unused)) ActivationResult<float>
evaluate_activation_out_of_line(Activation activation, float input) {
  return evaluate_activation<ActivationMath>(activation, input);
}

// Calls `function(index, result)` with the activation's result for `get_input(index)`, for each
// index below kCount. The type is tested once.
template <int kCount, class Input, class Function>
DE_DEVICE void for_each_activation(Activation activation, Input get_input, Function function) {
  const auto evaluate_all = [&](auto evaluate) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) function(index, evaluate(get_input(index)));
  };
  if (activation.is_identity()) {
    evaluate_all([](float input) { return ActivationResult<float>{input, 1}; });
  } else if (activation.type == ActivationType::kRelu) {
    evaluate_all([](float input) {
      return evaluate_activation<ActivationMath>({ActivationType::kRelu}, input);
    });
  } else {
    evaluate_all([&](float input) { return evaluate_activation_out_of_line(activation, input); });
  }
}

template <int kCount>
DE_DEVICE void apply_activation(float (&values)[kCount], Activation activation) {
  for_each_activation<kCount>(
      activation, [&](int index) { return values[index]; },
      [&](int index, ActivationResult<float> result) { values[index] = result.value; });
}

// Each row's weight in the moments that a block normalizes by.
inline float get_batch_weight(const HeadNorm& norm, int64_t row_count) {
  return norm.uses_batch && row_count > 0 ? 1.0f / row_count : 0.0f;
}

// One column's coefficients for the backward pass through a block.
struct alignas(16) GradientCoefficients {
  float mean, scale, mean_grad, slope;

  // `sums` holds the column's grad_beta and grad_gamma. `batch_weight` is from `get_batch_weight`.
  static DE_DEVICE GradientCoefficients from_sums(float2 sums, float mean, float inverse_deviation,
                                                  float gamma, float batch_weight) {
    return {mean, gamma * inverse_deviation, batch_weight > 0 ? sums.x * batch_weight : 0.0f,
            batch_weight > 0 ? sums.y * batch_weight * inverse_deviation : 0.0f};
  }

  // `grad` is the gradient of the BatchNorm's output.
  DE_DEVICE float compute_preactivation_grad(float grad, float preactivation,
                                             bool is_rectified) const {
    const float deviation = compute_norm_input(preactivation, is_rectified) - mean;
    const float input_grad = compute_norm_input_grad(grad, deviation, scale, mean_grad, slope);
    return is_rectified && preactivation <= 0.0f ? 0.0f : input_grad;
  }
};

// Bit i of the result, for i < count <= 8, is set if dropout keeps element `first_element + i`.
DE_DEVICE uint32_t draw_keep_bits(const Dropout& dropout, uint64_t seed, uint32_t stream,
                                  uint64_t first_element, int count) {
  const int offset = first_element % kDrawsPerBlock;
  uint64_t counter = first_element / kDrawsPerBlock;
  uint32_t bits = 0;
#pragma unroll 1
  for (int shift = 0; shift < offset + count; shift += kDrawsPerBlock) {
    const PhiloxBlock<uint64_t> block = philox(seed, stream, counter++);
    uint32_t block_bits = 0;
#pragma unroll
    for (int index = 0; index < kDrawsPerBlock; ++index) {
      const uint32_t draw = (index < 4 ? block.low : block.high) >> index % 4 * 16 & 0xFFFF;
      if (draw >= dropout.threshold) block_bits |= 1u << index;
    }
    bits |= block_bits << shift;
  }
  return bits >> offset;
}

// Multiplies rather than selects, so that a dropped NaN stays NaN as it does in torch.
template <int kCount>
DE_DEVICE void apply_keep_bits(float (&values)[kCount], uint32_t bits, const Dropout& dropout) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    values[index] *= bits >> index & 1 ? dropout.scale : 0.0f;
  }
}

// Two values for each column of each chunk of rows: the mean and the squared deviations in the
// forward pass, and the terms of grad_beta and grad_gamma in the backward pass.
struct ColumnPartials {
  float2* data;  // [chunk_count, width]
  int chunk_count, width;

  DE_DEVICE float2& get(int chunk, int column) const { return data[chunk * width + column]; }

  // Returns the sum over the chunks of `compute_term(chunk, partial)` to each of the `lane_count`
  // adjacent lanes, a power of two, that share `column`. The whole warp must call it.
  template <class Term>
  DE_DEVICE float2 sum_terms(int column, int lane_count, Term compute_term) const {
    constexpr int kLoadCount = 8;  // in flight at once
    float2 total = {};
#pragma unroll 1
    for (int begin = 0; begin < chunk_count; begin += kLoadCount * lane_count) {
      const int first = begin + (threadIdx.x & (lane_count - 1));
      float2 partials[kLoadCount];
#pragma unroll
      for (int index = 0; index < kLoadCount; ++index) {
        partials[index] = get(get_min(first + index * lane_count, chunk_count - 1), column);
      }
#pragma unroll
      for (int index = 0; index < kLoadCount; ++index) {
        const int chunk = first + index * lane_count;
        const float2 term = compute_term(chunk, partials[index]);
        total.x += chunk < chunk_count ? term.x : 0.0f;
        total.y += chunk < chunk_count ? term.y : 0.0f;
      }
    }
#pragma unroll 1
    for (int distance = 1; distance < lane_count; distance *= 2) {
      total.x += __shfl_xor_sync(kFullWarpMask, total.x, distance);
      total.y += __shfl_xor_sync(kFullWarpMask, total.y, distance);
    }
    return total;
  }

  DE_DEVICE float2 sum(int column, int lane_count) const {
    return sum_terms(column, lane_count, [](int, float2 partial) { return partial; });
  }
};

// Partials that are moments. The first `long_chunk_count` chunks have `long_size` rows, and the
// others have `short_size`.
struct MomentPartials : ColumnPartials {
  int long_chunk_count;
  float long_size, short_size, row_count, inverse_row_count;

  static MomentPartials from_chunks(ColumnPartials partials, int64_t row_count,
                                    int64_t chunk_size) {
    return {partials,
            static_cast<int>(row_count / chunk_size),
            static_cast<float>(chunk_size),
            static_cast<float>(row_count % chunk_size),
            static_cast<float>(row_count),
            1.0f / row_count};
  }

  // Sums about `pivot`, which must be near the mean, because E[x^2] - E[x]^2 cancels otherwise.
  DE_DEVICE Moments<float> merge(int column, int lane_count, float pivot) const {
    const float2 sums = sum_terms(column, lane_count, [*this, pivot](int chunk, float2 partial) {
      const float shift = partial.x - pivot;
      const float weighted_shift = shift * (chunk < long_chunk_count ? long_size : short_size);
      return make_float2(weighted_shift, partial.y + weighted_shift * shift);
    });
    const float shift = sums.x * inverse_row_count;
    return {row_count, pivot + shift, sums.y - shift * sums.x};
  }

  // For any number of chunks, of which the first may be far from the mean.
  DE_DEVICE Moments<float> merge_in_two_passes(int column, int lane_count) const {
    return merge(column, lane_count, merge(column, lane_count, 0).mean);
  }
};

inline bool is_vector_aligned(const void* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(float4) == 0;
}

}  // namespace deepembed::cuda::head
