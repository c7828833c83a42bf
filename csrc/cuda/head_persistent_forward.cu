// The head's forward pass for small batches, in one launch. head_tiles.cuh describes the scheme.
#include "cuda/head_dispatch.h"
#include "cuda/head_tiles.cuh"

namespace deepembed::cuda {
namespace {

using namespace head;

// One Linear, with the BatchNorm, activation and dropout before it.
struct ForwardStage {
  int task_count;  // the tiles, then one that records the statistics if `norm` has any to record
  int tile_count, column_tile_count;
  Matrix input, weight, output;  // weight.data is null in an absent Linear
  const float* bias;             // may be null
  StageDropout dropout;
  MomentPartials input_moments, output_moments;  // data is null where the batch is not measured
  HeadNorm norm;                                 // gamma is null in an absent BatchNorm
  Activation activation;
  bool is_output_rectified;  // by the next stage's BatchNorm
};

// Four columns' arguments of compute_norm_output.
struct alignas(16) OutputCoefficients {
  float mean[4], scale[4], beta[4];
};

struct SharedOperands {
  Chunk input, weight;

  // One entry for each four columns of the input.
  DE_DEVICE OutputCoefficients* get_coefficients() {
    return reinterpret_cast<OutputCoefficients*>(this + 1);
  }
};

// Calls `function(column, moments, inverse_deviation, gamma, beta)` once for each input column.
template <class Function>
DE_DEVICE void for_each_input_column(const ForwardStage& stage, Function function) {
  const HeadNorm& norm = stage.norm;
  const MomentPartials partials = stage.input_moments;
  for_each_column(0, stage.input.column_count, [&](int column, int lane_count, bool is_writer) {
    const float gamma = norm.gamma[column], beta = norm.beta[column];
    Moments<float> moments = {};
    float variance;
    if (partials.data) {
      moments = partials.merge(column, lane_count, partials.get(0, column).x);
      variance = moments.squared_deviations * partials.inverse_row_count;
    } else {
      moments.mean = norm.running_mean[column];
      variance = norm.running_variance[column];
    }
    const float inverse = compute_inverse_deviation(variance, norm.epsilon);
    if (is_writer) function(column, moments, inverse, gamma, beta);
  });
}

DE_DEVICE void compute_coefficients(const ForwardStage& stage, OutputCoefficients* coefficients) {
  for_each_input_column(
      stage, [&](int column, Moments<float> moments, float inverse, float gamma, float beta) {
        OutputCoefficients& entry = coefficients[column / 4];
        entry.mean[column % 4] = moments.mean;
        entry.scale[column % 4] = gamma * inverse;
        entry.beta[column % 4] = beta;
      });
}

DE_DEVICE void record_statistics(const ForwardStage& stage) {
  const HeadNorm& norm = stage.norm;
  const int64_t batch_count = *norm.batches_tracked + 1;
  for_each_input_column(stage,
                        [&](int column, Moments<float> moments, float inverse, float, float) {
                          norm.mean[column] = moments.mean;
                          norm.inverse_deviation[column] = inverse;
                          if (stage.input_moments.data) {
                            update_running_moments(norm, column, moments, batch_count);
                          }
                        });
  __syncthreads();
  if (norm.uses_batch && threadIdx.x == 0) *norm.batches_tracked = batch_count;
}

// Turns four values of the stage's input, from `column`, into those that its Linear takes.
DE_DEVICE void transform_input(const ForwardStage& stage, const OutputCoefficients* coefficients,
                               int column, uint32_t keep_bits, float (&values)[4]) {
  if (stage.norm.gamma) {
    const OutputCoefficients entry = coefficients[column / 4];
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      values[index] = compute_norm_output(values[index], stage.norm.rectifies_input,
                                          entry.mean[index], entry.scale[index], entry.beta[index]);
    }
  }
  apply_activation(values, stage.activation);
  if (stage.dropout.seed) apply_keep_bits(values, keep_bits, stage.dropout);
}

// Each lane holds one row of the columns from `column`. Sums are taken about the first row's value,
// which keeps a constant column's mean exact.
DE_DEVICE void write_tile_moments(const ForwardStage& stage, int first_row, int column,
                                  const float (&preactivations)[4]) {
  const int lane = threadIdx.x % kWarpSize;
  const int row_count = get_min(stage.output.row_count - first_row, kTile);
  const float inverse_count = 1.0f / row_count;
  float pivots[4], deviations[4], sums[4], squares[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const float value = compute_norm_input(preactivations[index], stage.is_output_rectified);
    pivots[index] = __shfl_sync(kFullWarpMask, value, 0);
    sums[index] = deviations[index] = lane < row_count ? value - pivots[index] : 0.0f;
  }
  sum_over_warp(sums);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const float deviation = deviations[index] - sums[index] * inverse_count;
    squares[index] = lane < row_count ? deviation * deviation : 0.0f;
  }
  sum_over_warp(squares);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if (lane == index && column + index < stage.output.column_count) {
      stage.output_moments.get(first_row / kTile, column + index) =
          make_float2(pivots[index] + sums[index] * inverse_count, squares[index]);
    }
  }
}

// Sets `values` to the Linear's outputs at `position` of the tile.
DE_DEVICE void multiply_tile(const ForwardStage& stage, uint64_t seed, int first_row,
                             int first_column, bool needs_coefficients, TilePosition position,
                             float (&values)[4]) {
  SharedOperands& shared = *get_shared_memory<SharedOperands>();
  const int column = first_column + position.column, k_size = stage.input.column_count;
  float bias[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    bias[index] =
        stage.bias ? stage.bias[get_min(column + index, stage.output.column_count - 1)] : 0.0f;
  }

  // Each iteration fetches a chunk, and meanwhile multiplies the one before it.
  Accumulator accumulator;
  Fragment input = {}, weight = {};
#pragma unroll 1
  for (int k = 0;; k += kChunkK) {
    const ChunkIndex input_index = {false, first_row, k, k_size};
    const ChunkIndex weight_index = {false, first_column, k, k_size};
    uint32_t keep_bits = 0;
    if (k < k_size) {
      input.fetch(stage.input, input_index);
      weight.fetch(stage.weight, weight_index);
      keep_bits = stage.dropout.draw_chunk_bits(seed, input_index);
    }
    constexpr Layout kLayout = Layout::kContiguousK;
    const int subtile_count = ChunkIndex::count_subtiles(k - kChunkK, k_size);
    if (k == 0) {
      if (needs_coefficients) compute_coefficients(stage, shared.get_coefficients());
    } else if (stage.output.column_count - first_column <= 8) {
      accumulator.accumulate<kLayout, kLayout, 1>(shared.input, shared.weight, subtile_count);
    } else {
      accumulator.accumulate<kLayout, kLayout>(shared.input, shared.weight, subtile_count);
    }
    __syncthreads();
    if (k >= k_size) break;
    input.widen_values(stage.input.storage);
    input.store_to_shared(shared.input, input_index, [&](int subtile, float (&inputs)[4]) {
      transform_input(stage, shared.get_coefficients(), input_index.get_column(subtile),
                      keep_bits >> 8 * subtile, inputs);
    });
    weight.store_to_shared(shared.weight, weight_index, [](int, float (&)[4]) {});
    __syncthreads();
  }

  accumulator.write_partial_tile(shared.input, Layout::kContiguousK, Layout::kContiguousK);
  __syncthreads();
  Accumulator::sum_partial_tiles(values, shared.input, position);
#pragma unroll
  for (int index = 0; index < 4; ++index) values[index] += bias[index];
}

// The counterpart of multiply_tile for an absent Linear, which is the identity.
DE_DEVICE void copy_tile(const ForwardStage& stage, uint64_t seed, int row, int column,
                         bool needs_coefficients, float (&values)[4]) {
  OutputCoefficients* coefficients = get_shared_memory<SharedOperands>()->get_coefficients();
  stage.input.load_vector(row, column, values);
  if (needs_coefficients) compute_coefficients(stage, coefficients);
  __syncthreads();
  const uint32_t keep_bits = stage.dropout.seed ? stage.dropout.draw_bits(seed, row, column, 4) : 0;
  transform_input(stage, coefficients, column, keep_bits, values);
}

DE_DEVICE void compute_tile(const ForwardStage& stage, uint64_t seed, int first_row,
                            int first_column, bool needs_coefficients) {
  const TilePosition position =
      stage.output_moments.data ? TilePosition::get_column_major() : TilePosition::get_row_major();
  const int row = first_row + position.row, column = first_column + position.column;
  float values[4] = {};
  if (stage.weight.data) {
    multiply_tile(stage, seed, first_row, first_column, needs_coefficients, position, values);
  } else {
    copy_tile(stage, seed, row, column, needs_coefficients, values);
  }
  stage.output.store_vector(row, column, values);
  if (stage.output_moments.data) write_tile_moments(stage, first_row, column, values);
}

__global__ void __launch_bounds__(kThreads, 2)
    head_forward_persistent_kernel(const __grid_constant__ PersistentParams<ForwardStage> params) {
  params.for_each_stage([](const ForwardStage& stage, uint64_t seed) {
#pragma unroll 1
    for (int task = blockIdx.x; task < stage.task_count; task += gridDim.x) {
      const int first_row = task / stage.column_tile_count * kTile;
      const int first_column = task % stage.column_tile_count * kTile;
      const bool needs_coefficients = stage.norm.gamma && task == static_cast<int>(blockIdx.x);
      if (task == stage.tile_count) {
        record_statistics(stage);
      } else {
        compute_tile(stage, seed, first_row, first_column, needs_coefficients);
      }
    }
  });
}

}  // namespace

void run_persistent_head_forward(const HeadForward& args, Context& context) {
  std::vector<ForwardStage> stages(args.blocks.size() + 1);
  int64_t max_block_width = 0;
  for (size_t index = 0; index < stages.size(); ++index) {
    const HeadLinear& linear = args.get_linear(index);
    ForwardStage& stage = stages[index];
    stage.input = index > 0 ? stages[index - 1].output : get_stage_input(args, 0);
    stage.weight = make_dense_matrix(linear.weight, linear.output_width, linear.input_width);
    stage.bias = linear.bias;
    stage.dropout = get_stage_dropout(args, index);
    stage.column_tile_count = ceil_div(linear.output_width, kTile);
    stage.tile_count = ceil_div(args.row_count, kTile) * stage.column_tile_count;
    stage.task_count = stage.tile_count + (stage.norm.mean != nullptr);
    if (index == args.blocks.size()) {
      stage.output =
          make_dense_matrix(args.output, args.row_count, linear.output_width, args.storage);
      break;
    }
    const HeadBlock& block = args.blocks[index];
    const HeadNorm& norm = block.norm;
    const float* preactivations = block.preactivations
                                      ? block.preactivations
                                      : context.allocate_scratch<float>(
                                            args.row_count * get_saved_width(linear.output_width));
    stage.output = make_padded_matrix(preactivations, args.row_count, linear.output_width);
    if (norm.uses_batch && args.row_count > 0) {
      stage.output_moments = MomentPartials::from_chunks(
          allocate_tile_partials(args.row_count, linear.output_width, context), args.row_count,
          kTile);
    }
    stage.is_output_rectified = norm.rectifies_input;
    stages[index + 1].norm = norm;
    stages[index + 1].activation = block.activation;
    stages[index + 1].input_moments = stage.output_moments;
    max_block_width = std::max(max_block_width, linear.output_width);
  }
  const int64_t coefficient_bytes =
      round_up(max_block_width, kTile) / 4 * sizeof(OutputCoefficients);
  launch_stages(head_forward_persistent_kernel, stages, sizeof(SharedOperands) + coefficient_bytes,
                context);
}

}  // namespace deepembed::cuda
