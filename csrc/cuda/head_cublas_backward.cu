// The head's backward pass for large batches. cuBLAS computes each Linear's input gradient and
// weight gradient. For a block, one pass takes BatchNorm's sums, and a second goes back through
// dropout, the activation and BatchNorm, and sums the bias gradient.
#include <array>

#include "cuda/head_columns.cuh"
#include "cuda/head_dispatch.h"

namespace deepembed::cuda {
namespace {

using namespace head;

struct BatchNormGradParams {
  ColumnGrid grid;
  RowMajorMatrix grad;  // of the block's output after dropout
  ColumnPartials sums;
  HeadNorm norm;
  Activation activation;
  float batch_weight;
  OutputDropout dropout;
  RowMajorMatrix preactivations, grad_preactivations;
  RowMajorMatrix output;  // after dropout; data is null unless it must be recomputed
};

// Calls `function(row, grads, preactivations, keep_bits)` for each of the thread's rows. `grads`
// are the gradients of the block's output before dropout. `function` may overwrite both arrays.
template <Storage kStorage, class Function>
DE_DEVICE void for_each_grad_row(const BatchNormGradParams& params, const ColumnTile& tile,
                                 uint64_t seed, Function function) {
  struct Vectors {
    Vector<kStorage> grad, preactivation;
  };
  tile.for_each_row(
      [&](int64_t row) {
        Vectors vectors;
        vectors.preactivation.load_aligned(params.preactivations, row, tile.column);
        vectors.grad.load_any(params.grad, row, tile.column);
        return vectors;
      },
      [&](int64_t row, const Vectors& vectors) {
        const uint32_t keep_bits =
            params.dropout.draw_bits(seed, row * params.grid.width + tile.column);
        float grads[kVectorWidth], preactivations[kVectorWidth];
        vectors.grad.unpack(grads);
        vectors.preactivation.unpack(preactivations);
        params.dropout.apply_bits(grads, keep_bits);
        function(row, grads, preactivations, keep_bits);
      });
}

// The last Linear's bias gradient. Reads only `grid`, `grad` and `sums`.
template <Storage kStorage>
__global__ void DE_COLUMN_BOUNDS
head_backward_bias_kernel(const __grid_constant__ BatchNormGradParams params) {
  const ColumnTile tile(params.grid);
  float2 sums[kVectorWidth] = {};
  tile.for_each_row(
      [&](int64_t row) {
        Vector<kStorage> vector;
        vector.load_any(params.grad, row, tile.column);
        return vector;
      },
      [&](int64_t, const Vector<kStorage>& vector) {
        float grads[kVectorWidth];
        vector.unpack(grads);
#pragma unroll
        for (int index = 0; index < kVectorWidth; ++index) sums[index].x += grads[index];
      });
  tile.sum_over_block(sums, params.sums);
}

// The terms of grad_beta and grad_gamma.
template <Storage kStorage>
__global__ void DE_COLUMN_BOUNDS
head_backward_sums_kernel(const __grid_constant__ BatchNormGradParams params) {
  const ColumnTile tile(params.grid);
  const uint64_t seed = params.dropout.load_seed();
  const HeadNorm& norm = params.norm;
  const auto get_column = [&](int index) {
    return get_min(tile.column + index, params.grid.width - 1);
  };
  OutputCoefficients coefficients[kVectorWidth];
#pragma unroll
  for (int index = 0; index < kVectorWidth; ++index) {
    const int column = get_column(index);
    coefficients[index] = {norm.mean[column], norm.gamma[column] * norm.inverse_deviation[column],
                           norm.beta[column]};
  }
  float2 sums[kVectorWidth] = {};
  for_each_grad_row<kStorage>(
      params, tile, seed, [&](int64_t, auto& grads, auto& preactivations, uint32_t) {
        for_each_activation<kVectorWidth>(
            params.activation,
            [&](int index) {
              const OutputCoefficients& entry = coefficients[index];
              return compute_norm_output(preactivations[index], norm.rectifies_input, entry.mean,
                                         entry.scale, entry.beta);
            },
            [&](int index, ActivationResult<float> result) {
              grads[index] = apply_derivative(params.activation, grads[index], result.derivative);
            });
#pragma unroll
        for (int index = 0; index < kVectorWidth; ++index) {
          const float input = compute_norm_input(preactivations[index], norm.rectifies_input);
          sums[index].x += grads[index];
          sums[index].y += grads[index] * (input - coefficients[index].mean);
        }
      });
#pragma unroll
  for (int index = 0; index < kVectorWidth; ++index) {
    sums[index].y *= norm.inverse_deviation[get_column(index)];
  }
  tile.sum_over_block(sums, params.sums);
}

// Where the two totals of each column go.
struct ColumnTotals {
  float *first, *second;  // `second` may be null
  float first_factor = 1;
};

__global__ void head_backward_merge_kernel(const __grid_constant__ ColumnPartials partials,
                                           ColumnTotals totals) {
  const int64_t column = get_global_thread_index() / kWarpSize;
  if (column >= partials.width) return;
  const float2 sums = partials.sum(column, kWarpSize);
  if (threadIdx.x % kWarpSize != 0) return;
  totals.first[column] = sums.x * totals.first_factor;
  if (totals.second) totals.second[column] = sums.y;
}

// Leaves the terms of the block's bias gradient in `sums`.
template <Storage kStorage>
__global__ void DE_HEAD_BACKWARD_BOUNDS
head_backward_normalize_kernel(const __grid_constant__ BatchNormGradParams params) {
  const HeadNorm& norm = params.norm;
  const ColumnTile tile(params.grid);
  const uint64_t seed = params.dropout.load_seed();
  const bool writes_output = kStorage == Storage::kFloat32 && params.output.data;
  GradientCoefficients coefficients[kVectorWidth];
  tile.broadcast_columns(coefficients, [&](int column) -> GradientCoefficients {
    if (!norm.gamma) return {0, 1};
    return GradientCoefficients::from_sums(
        make_float2(norm.grad_beta[column], norm.grad_gamma[column]), norm.mean[column],
        norm.inverse_deviation[column], norm.gamma[column], params.batch_weight);
  });
  // The tile's betas stay in shared memory, because registers would spill.
  float* betas = get_shared_memory<float>();
  const int beta_column = get_min<int>(tile.first_column + threadIdx.x, params.grid.width - 1);
  if (threadIdx.x < kMaxTileWidth) betas[threadIdx.x] = norm.gamma ? norm.beta[beta_column] : 0.0f;
  __syncthreads();
  float2 sums[kVectorWidth] = {};
  for_each_grad_row<kStorage>(
      params, tile, seed, [&](int64_t row, auto& grads, auto& values, uint32_t keep_bits) {
        for_each_activation<kVectorWidth>(
            params.activation,
            [&](int index) {
              const GradientCoefficients& entry = coefficients[index];
              return compute_norm_output(values[index], norm.rectifies_input, entry.mean,
                                         entry.scale,
                                         betas[tile.column - tile.first_column + index]);
            },
            [&](int index, ActivationResult<float> result) {
              float& grad = grads[index] =
                  apply_derivative(params.activation, grads[index], result.derivative);
              if (norm.gamma) {
                grad = coefficients[index].compute_preactivation_grad(grad, values[index],
                                                                      norm.rectifies_input);
              }
              sums[index].x += grad;
              values[index] = result.value;
            });
        Vector<kStorage>::store_aligned(params.grad_preactivations, row, tile.column, grads);
        if (writes_output) {
          params.dropout.apply_bits(values, keep_bits);
          Vector<kStorage>::store_aligned(params.output, row, tile.column, values);
        }
      });
  __syncthreads();  // the sum overwrites the betas
  tile.sum_over_block(sums, params.sums);
}

// Runs `kernel`, and adds its partials into `totals` unless `totals.first` is null.
void reduce_columns(void (*kernel)(BatchNormGradParams), BatchNormGradParams params,
                    ColumnTotals totals, Context& context) {
  params.sums = params.grid.allocate_partials(context);
  launch(kernel, params.grid.get_grid(), context, params);
  if (!totals.first) return;
  launch(head_backward_merge_kernel, make_merge_grid(params.grid.width), context, params.sums,
         totals);
}

}  // namespace

void run_cublas_head_backward(const HeadBackward& args, Context& context) {
  const GemmInputs inputs = prepare_gemm_inputs(args, context);
  Cublas cublas(context);
  const auto compute_input_grad = [&](size_t index, const RowMajorMatrix& grad,
                                      const RowMajorMatrix& grad_input) {
    const HeadLinear& linear = args.get_linear(index);
    cublas.run_gemm({args.row_count, linear.input_width, linear.output_width, grad.get_operand(),
                     CublasOperand{inputs.weights[index], 1, linear.input_width}, grad_input.data,
                     grad_input.stride, args.storage, args.storage});
  };
  const auto compute_weight_grad = [&](size_t index, const RowMajorMatrix& grad,
                                       const RowMajorMatrix& input) {
    const HeadLinear& linear = args.get_linear(index);
    cublas.run_gemm({linear.output_width, linear.input_width, args.row_count,
                     grad.get_transposed_operand(), input.get_transposed_operand(),
                     linear.grad_weight, linear.input_width, args.storage, Storage::kFloat32});
  };
  const auto [bias_kernel, sums_kernel, normalize_kernel] =
      select_storage(args.storage, [](auto type) {
        return std::array{head_backward_bias_kernel<type()>, head_backward_sums_kernel<type()>,
                          head_backward_normalize_kernel<type()>};
      });

  RowMajorMatrix grad(args.grad_output, args.last.output_width);  // of the output of Linear `index`
  if (args.last.bias) {
    reduce_columns(bias_kernel, {ColumnGrid(args.row_count, args.last.output_width), grad},
                   {args.last.grad_bias}, context);
  }
  RowMajorMatrix float32_output = {};
  for (size_t index = args.blocks.size(); index > 0; --index) {
    const HeadBlock& block = args.blocks[index - 1];
    const int64_t width = block.linear.output_width;
    const bool has_linear = args.get_linear(index).weight;
    BatchNormGradParams params = {ColumnGrid(args.row_count, width), grad};
    params.norm = block.norm;
    params.activation = block.activation;
    params.batch_weight = get_batch_weight(block.norm, args.row_count);
    params.dropout = get_output_dropout(args, index - 1);
    params.preactivations = get_saved_preactivations(block);
    params.grad_preactivations = allocate_rows(args, width, context);
    RowMajorMatrix output = get_saved_output(args, block);
    if (has_linear) {
      params.grad = params.grad_preactivations;
      compute_input_grad(index, grad, params.grad);
      if (!output.data) {
        if (float32_output.stride < width) float32_output = allocate_rows(args, width, context);
        output = params.output = {float32_output.data, get_saved_width(width)};
      }
    }
    if (block.norm.gamma) {
      reduce_columns(sums_kernel, params, {block.norm.grad_beta, block.norm.grad_gamma}, context);
    }
    reduce_columns(normalize_kernel, params,
                   {block.linear.grad_bias, nullptr, args.get_bias_grad_factor(index - 1)},
                   context);
    if (has_linear) compute_weight_grad(index, grad, output);
    grad = params.grad_preactivations;
  }
  const HeadLinear& first = args.get_linear(0);
  if (first.weight) compute_weight_grad(0, grad, inputs.input);
  if (!args.grad_input) return;
  const RowMajorMatrix grad_input(args.grad_input, first.input_width);
  first.weight ? compute_input_grad(0, grad, grad_input)
               : copy_input_rows(args, grad, grad_input, context);
  apply_input_dropout(args, args.grad_input, context);
}

}  // namespace deepembed::cuda
