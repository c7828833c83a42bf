// Float32 GEMMs. Small ones are grouped into one launch of gemm_tile_kernel, because at these sizes
// a launch costs as much as the arithmetic. Large ones run on cuBLAS, under torch's precision
// settings.
#pragma once

#include <vector>

#include "core/context.h"
#include "core/gemm.h"

namespace deepembed::cuda {

// result = a * b + bias
struct GemmArgs : BasicGemmArgs<float> {
  const float* bias = nullptr;         // [n]
  float* a_row_sums = nullptr;         // [m]: receives the row sums of A, a bias gradient
  const float* bias_scales = nullptr;  // [m]: multiplies `bias` in each row
};

// The GEMMs run concurrently, so none may read another's result.
void run_gemms(const std::vector<GemmArgs>& gemms, Context& context);

// The three GEMMs of a Linear whose weight is [output_width, input_width].
struct LinearGemms {
  int64_t row_count, input_width, output_width;
  const float* weight;

  GemmArgs make_forward(const float* input, float* output, int64_t stride,
                        const float* bias) const {
    return {row_count, output_width, input_width, {input, input_width, 1}, {weight, input_width, 1},
            output,    stride,       bias};
  }
  GemmArgs make_input_gradient(const float* grad, int64_t stride, float* grad_input) const {
    return {row_count,  input_width, output_width, {grad, stride, 1}, {weight, 1, input_width},
            grad_input, input_width};
  }
  GemmArgs make_weight_gradient(const float* grad, const float* input, int64_t input_stride,
                                float* grad_weight, float* grad_bias) const {
    return {output_width,
            input_width,
            row_count,
            {grad, 1, output_width},
            {input, 1, input_stride},
            grad_weight,
            input_width,
            nullptr,
            grad_bias};
  }
};

}  // namespace deepembed::cuda
