// The head's forward pass for large batches. cuBLAS runs each Linear, bias included. One pass over
// its result takes the moments, and a second applies BatchNorm, the activation and dropout.
#include <array>

#include "cuda/head_columns.cuh"
#include "cuda/head_dispatch.h"

namespace deepembed::cuda {
namespace {

using namespace head;

struct BatchNormParams {
  ColumnGrid grid;
  HeadNorm norm;
  Activation activation;
  RowMajorMatrix preactivations, output;
  OutputDropout dropout;
  MomentPartials moments;  // data is null unless the batch is measured
};

// Welford's update in each thread. Values are taken relative to the chunk's first row, so that a
// large mean costs no precision.
template <Storage kStorage>
__global__ void DE_COLUMN_BOUNDS
head_forward_moments_kernel(const __grid_constant__ BatchNormParams params) {
  const ColumnTile tile(params.grid);
  const auto load_pivot = [&](int column) {
    const int64_t index = tile.first_row * params.preactivations.stride + column;
    return compute_norm_input(load(params.preactivations.data, kStorage, index),
                              params.norm.rectifies_input);
  };
  float pivots[kVectorWidth];
#pragma unroll
  for (int index = 0; index < kVectorWidth; ++index) {
    pivots[index] = load_pivot(get_min(tile.column + index, params.grid.width - 1));
  }
  float2 moments[kVectorWidth] = {};
  float count = 0;
  tile.for_each_row(
      [&](int64_t row) {
        Vector<kStorage> vector;
        vector.load_aligned(params.preactivations, row, tile.column);
        return vector;
      },
      [&](int64_t, const Vector<kStorage>& vector) {
        float values[kVectorWidth];
        vector.unpack(values);
        const float weight = 1 / ++count;
#pragma unroll
        for (int index = 0; index < kVectorWidth; ++index) {
          const float value =
              compute_norm_input(values[index], params.norm.rectifies_input) - pivots[index];
          const float deviation = value - moments[index].x;
          moments[index].x += deviation * weight;
          moments[index].y += deviation * (value - moments[index].x);
        }
      });

  const int step = params.grid.get_row_step();
  const float short_size = tile.row_count / step, row_count = tile.row_count;
  tile.reduce_over_block(
      moments, params.moments, [&](const ColumnPartials& partials, int column, int lane_count) {
        const float pivot = load_pivot(get_min(tile.first_column + column, params.grid.width - 1));
        const MomentPartials thread_moments = {
            partials, tile.row_count % step, short_size + 1, short_size, row_count, 1 / row_count};
        const Moments<float> total = thread_moments.merge_in_two_passes(column, lane_count);
        return make_float2(pivot + total.mean, total.squared_deviations);
      });
}

__global__ void head_forward_statistics_kernel(const __grid_constant__ BatchNormParams params) {
  const HeadNorm& norm = params.norm;
  const int64_t column = get_global_thread_index() / kWarpSize;
  if (column >= params.grid.width) return;
  const int64_t batch_count = *norm.batches_tracked + 1;
  const Moments<float> moments = params.moments.merge_in_two_passes(column, kWarpSize);
  if (threadIdx.x % kWarpSize != 0) return;
  norm.mean[column] = moments.mean;
  norm.inverse_deviation[column] =
      compute_inverse_deviation(moments.squared_deviations / moments.count, norm.epsilon);
  update_running_moments(norm, column, moments, batch_count);
}

template <Storage kStorage>
__global__ void DE_COLUMN_BOUNDS
head_forward_normalize_kernel(const __grid_constant__ BatchNormParams params) {
  const HeadNorm& norm = params.norm;
  const ColumnTile tile(params.grid);
  const uint64_t seed = params.dropout.load_seed();
  OutputCoefficients coefficients[kVectorWidth];
  tile.broadcast_columns(coefficients, [&](int column) -> OutputCoefficients {
    if (!norm.gamma) return {};
    const float gamma = norm.gamma[column], beta = norm.beta[column];
    if (params.moments.data)
      return {norm.mean[column], gamma * norm.inverse_deviation[column], beta};
    const float mean = norm.running_mean[column];
    const float inverse = compute_inverse_deviation(norm.running_variance[column], norm.epsilon);
    if (norm.mean && tile.chunk == 0) {
      norm.mean[column] = mean;
      norm.inverse_deviation[column] = inverse;
    }
    return {mean, gamma * inverse, beta};
  });
  tile.for_each_row(
      [&](int64_t row) {
        Vector<kStorage> vector;
        vector.load_aligned(params.preactivations, row, tile.column);
        return vector;
      },
      [&](int64_t row, const Vector<kStorage>& vector) {
        float values[kVectorWidth];
        vector.unpack(values);
#pragma unroll
        for (int index = 0; index < kVectorWidth; ++index) {
          const OutputCoefficients& entry = coefficients[index];
          values[index] = compute_norm_output(values[index], norm.rectifies_input, entry.mean,
                                              entry.scale, entry.beta);
        }
        apply_activation(values, params.activation);
        params.dropout.apply_bits(
            values, params.dropout.draw_bits(seed, row * params.grid.width + tile.column));
        Vector<kStorage>::store_any(params.output, row, tile.column, values);
      });
  // Every block of the previous launch read the count.
  if (norm.uses_batch && get_global_thread_index() == 0) ++*norm.batches_tracked;
}

}  // namespace

void run_cublas_head_forward(const HeadForward& args, Context& context) {
  const GemmInputs inputs = prepare_gemm_inputs(args, context);
  Cublas cublas(context);
  const auto run_linear = [&](size_t index, const RowMajorMatrix& input,
                              const RowMajorMatrix& output) {
    const HeadLinear& linear = args.get_linear(index);
    if (!linear.bias) {
      return cublas.run_gemm({args.row_count, linear.output_width, linear.input_width,
                              input.get_operand(),
                              CublasOperand{inputs.weights[index], linear.input_width}, output.data,
                              output.stride, args.storage, args.storage});
    }
    cublas.run_linear({args.row_count, linear.input_width, linear.output_width, input.data,
                       input.stride, inputs.weights[index], inputs.biases[index], output.data,
                       output.stride, args.storage});
  };
  const auto [moments_kernel, normalize_kernel] = select_storage(args.storage, [](auto type) {
    return std::array{&head_forward_moments_kernel<type()>, &head_forward_normalize_kernel<type()>};
  });

  std::vector<RowMajorMatrix> linear_outputs;
  for (const HeadBlock& block : args.blocks) {
    linear_outputs.push_back(block.preactivations
                                 ? get_saved_preactivations(block)
                                 : allocate_rows(args, block.linear.output_width, context));
  }
  linear_outputs.emplace_back(args.output, args.last.output_width);
  RowMajorMatrix input = inputs.input, float32_output = {};
  for (size_t index = 0; index < args.blocks.size(); ++index) {
    const HeadBlock& block = args.blocks[index];
    const int64_t width = block.linear.output_width;
    BatchNormParams params = {ColumnGrid(args.row_count, width), block.norm, block.activation};
    params.dropout = get_output_dropout(args, index);
    params.preactivations = linear_outputs[index];
    if (!args.get_linear(index + 1).weight) {
      params.output = linear_outputs[index + 1];
    } else if (!block.preactivations) {
      params.output = params.preactivations;
    } else if (params.output = get_saved_output(args, block); !params.output.data) {
      // The block's GEMM has read the previous output by the time that this one is written.
      if (float32_output.stride < width) float32_output = allocate_rows(args, width, context);
      params.output = {float32_output.data, get_saved_width(width)};
    }

    if (block.linear.weight) {
      run_linear(index, input, params.preactivations);
    } else if (index == 0) {
      copy_input_rows(args, input, params.preactivations, context);
    }
    if (block.norm.uses_batch && args.row_count > 0) {
      params.moments = MomentPartials::from_chunks(params.grid.allocate_partials(context),
                                                   args.row_count, params.grid.rows_per_chunk);
      launch(moments_kernel, params.grid.get_grid(), context, params);
      launch(head_forward_statistics_kernel, make_merge_grid(width), context, params);
    }
    launch(normalize_kernel, params.grid.get_grid(), context, params);
    input = params.output;
  }
  if (args.last.weight) run_linear(args.blocks.size(), input, linear_outputs.back());
}

}  // namespace deepembed::cuda
