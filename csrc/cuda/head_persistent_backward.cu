// The head's backward pass for small batches, in one launch. head_tiles.cuh describes the scheme.
//
// A stage's tasks are the tiles of its Linear's input gradient and weight gradient. The latter are
// also split by rows, so that both take equally long, and the next stage adds the splits.
#include "cuda/head_dispatch.h"
#include "cuda/head_tiles.cuh"

namespace deepembed::cuda {
namespace {

using namespace head;

constexpr int kMaxSplitCount = 16;
constexpr int kElementsPerSumTask = 4 * kThreads;

// Each split holds a weight gradient and then a bias gradient, to be added in order.
struct SplitGradients {
  const float* data;
  int split_count, split_stride, weight_size, size;
  float *grad_weight, *grad_bias;  // `size` equals `weight_size` if there is no bias
};

// What the forward pass of a block saved.
struct SavedNorm {
  const float *gamma, *beta, *mean, *inverse_deviation;  // all null in an absent BatchNorm
  bool rectifies_input;
};

// One Linear, with the BatchNorm after it, and the BatchNorm, activation and dropout before it.
struct BackwardStage {
  // The tasks are the input gradient's tiles, the weight gradient's, then the sums of `pending`.
  // In place of a weight gradient, an absent Linear has one task that writes its BatchNorm's.
  int task_count, input_task_end, weight_task_end;
  int input_tile_count, output_tile_count;  // along the Linear's inputs and outputs
  int rows_per_split, split_stride;

  Matrix grad;  // of the op's output, or of the activation's input in the Linear's own block
  Matrix preactivations;
  SavedNorm output_norm;
  ColumnPartials output_sums;
  float batch_weight;
  float *grad_gamma, *grad_beta;

  Matrix input, weight;  // weight.data is null in an absent Linear
  SavedNorm input_norm;
  Activation input_activation;
  StageDropout dropout;

  Matrix grad_input, grad_weight;  // grad_weight and grad_bias are those of the first split
  float* grad_bias;                // may be null
  float bias_grad_factor;
  ColumnPartials input_sums;
  SplitGradients pending;
};

struct SharedOperands {
  Chunk grad, b;  // `b` holds the weight, or the Linear's input
  float mean[kTile], inverse_deviation[kTile], scale[kTile], beta[kTile];  // of a tile of inputs
  float bias_sums[kThreads / kWarpSize][kTile];

  // Applies the input's BatchNorm to four preactivations, from `column` of the tile.
  DE_DEVICE void normalize_inputs(const SavedNorm& norm, int column, float (&values)[4]) const {
    if (!norm.gamma) return;
    float means[4], scales[4], betas[4];
    read_vector(means, mean + column);
    read_vector(scales, scale + column);
    read_vector(betas, beta + column);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      values[index] = compute_norm_output(values[index], norm.rectifies_input, means[index],
                                          scales[index], betas[index]);
    }
  }

  // Each group of 32 output columns is stored as a 4 x 8 transpose, to avoid bank conflicts.
  DE_DEVICE GradientCoefficients& get_coefficients(uint32_t column) {
    const int index = column / kTile * kTile + column % 4 * 8 + column % kTile / 4;
    return reinterpret_cast<GradientCoefficients*>(this + 1)[index];
  }
};

// One input column's statistics, in the block's first warp.
struct InputStatistics {
  float mean = 0, inverse_deviation = 0, gamma = 0, beta = 0;

  DE_DEVICE InputStatistics(const BackwardStage& stage, int first_column) {
    const SavedNorm& norm = stage.input_norm;
    const int column = first_column + threadIdx.x;
    if (!norm.gamma || threadIdx.x >= kTile || column >= stage.input.column_count) return;
    mean = norm.mean[column];
    inverse_deviation = norm.inverse_deviation[column];
    gamma = norm.gamma[column];
    beta = norm.beta[column];
  }

  DE_DEVICE void store_to_shared(SharedOperands& shared) const {
    if (threadIdx.x >= kTile) return;
    shared.mean[threadIdx.x] = mean;
    shared.inverse_deviation[threadIdx.x] = inverse_deviation;
    shared.scale[threadIdx.x] = gamma * inverse_deviation;
    shared.beta[threadIdx.x] = beta;
  }
};

DE_DEVICE void compute_coefficients(const BackwardStage& stage, int begin, int end,
                                    bool writes_norm_grads) {
  const SavedNorm& norm = stage.output_norm;
  for_each_column(begin, end, [&](int column, int lane_count, bool is_writer) {
    const float mean = norm.mean[column], inverse = norm.inverse_deviation[column];
    const float gamma = norm.gamma[column];
    const float2 sums = stage.output_sums.sum(column, lane_count);
    if (!is_writer) return;
    get_shared_memory<SharedOperands>()->get_coefficients(column) =
        GradientCoefficients::from_sums(sums, mean, inverse, gamma, stage.batch_weight);
    if (writes_norm_grads) {
      stage.grad_beta[column] = sums.x;
      stage.grad_gamma[column] = sums.y;
    }
  });
}

// Takes four gradients, from `column`, back through the BatchNorm after the Linear.
DE_DEVICE void apply_norm_backward(const BackwardStage& stage, int column,
                                   const float (&preactivations)[4], float (&grads)[4]) {
  if (!stage.output_norm.gamma) return;
  const GradientCoefficients* first =
      &get_shared_memory<SharedOperands>()->get_coefficients(column);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const GradientCoefficients coefficients = first[8 * index];
    grads[index] = coefficients.compute_preactivation_grad(grads[index], preactivations[index],
                                                           stage.output_norm.rectifies_input);
  }
}

// The tile of a task: of the weight gradient, or else of the input gradient.
struct Tile {
  bool is_weight_grad;
  int first_row, first_column, k_begin, k_end, split;

  DE_DEVICE Tile(const BackwardStage& stage, uint32_t task)
      : is_weight_grad(static_cast<int>(task) >= stage.input_task_end) {
    const uint32_t index = is_weight_grad ? task - stage.input_task_end : task;
    const uint32_t row_tile = index / stage.input_tile_count;
    first_column = index % stage.input_tile_count * kTile;
    split = is_weight_grad ? row_tile / stage.output_tile_count : 0;
    first_row = (row_tile - split * stage.output_tile_count) * kTile;
    k_begin = split * stage.rows_per_split;
    k_end = is_weight_grad ? get_min(k_begin + stage.rows_per_split, stage.grad.row_count)
                           : stage.grad.column_count;
  }

  DE_DEVICE bool sums_bias() const { return is_weight_grad && first_column == 0; }
};

// Leaves each group's partial tile in `grad` of the shared memory, and the sums in `bias_sums`.
DE_DEVICE void multiply_tile(const BackwardStage& stage, uint64_t seed, const Tile& tile,
                             bool needs_coefficients) {
  SharedOperands& shared = *get_shared_memory<SharedOperands>();
  const Matrix& b_matrix = tile.is_weight_grad ? stage.input : stage.weight;
  const bool has_dropout = tile.is_weight_grad && stage.dropout.seed;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  Accumulator accumulator;
  float bias_sum = 0;

  // Each iteration fetches a chunk, and meanwhile multiplies the one before it.
  Fragment grad = {}, preactivations = {}, b = {};
#pragma unroll 1
  for (int k = tile.k_begin;; k += kChunkK) {
    const ChunkIndex grad_index = {tile.is_weight_grad, tile.first_row, k, tile.k_end};
    const ChunkIndex b_index = {true, tile.first_column, k, tile.k_end};
    uint32_t keep_bits = 0;
    if (k < tile.k_end) {
      grad.fetch(stage.grad, grad_index);
      if (stage.output_norm.gamma) preactivations.fetch_vectors(stage.preactivations, grad_index);
      b.fetch(b_matrix, b_index);
      if (has_dropout) keep_bits = stage.dropout.draw_chunk_bits(seed, b_index);
    }
    const int subtile_count = ChunkIndex::count_subtiles(k - kChunkK, tile.k_end);
    if (k == tile.k_begin) {
      const InputStatistics statistics(stage, tile.first_column);
      if (needs_coefficients) {
        const int begin = tile.is_weight_grad ? tile.first_row : 0;
        const int end = stage.grad.column_count;
        compute_coefficients(stage, begin, tile.is_weight_grad ? get_min(begin + kTile, end) : end,
                             tile.sums_bias() && tile.split == 0);
      }
      statistics.store_to_shared(shared);
    } else if (tile.is_weight_grad) {
      accumulator.accumulate<Layout::kStridedK, Layout::kStridedK>(shared.grad, shared.b,
                                                                   subtile_count);
#pragma unroll 1
      for (int subtile = 0; tile.sums_bias() && subtile < subtile_count; ++subtile) {
        const auto rows = shared.grad[subtile] + 4 * warp;
        bias_sum += (rows[0][lane] + rows[1][lane]) + (rows[2][lane] + rows[3][lane]);
      }
    } else {
      accumulator.accumulate<Layout::kContiguousK, Layout::kStridedK>(shared.grad, shared.b,
                                                                      subtile_count);
    }
    __syncthreads();
    if (k >= tile.k_end) break;

    grad.widen_values(stage.grad.storage);
    grad.store_to_shared(shared.grad, grad_index, [&](int subtile, float (&values)[4]) {
      apply_norm_backward(stage, grad_index.get_column(subtile), preactivations.values[subtile],
                          values);
    });
    b.widen_values(b_matrix.storage);
    b.store_to_shared(shared.b, b_index, [&](int subtile, float (&values)[4]) {
      if (!tile.is_weight_grad) return;
      shared.normalize_inputs(stage.input_norm, TilePosition::get_row_major().column, values);
      apply_activation(values, stage.input_activation);
      if (has_dropout) apply_keep_bits(values, keep_bits >> 8 * subtile, stage.dropout);
    });
    __syncthreads();
  }
  accumulator.write_partial_tile(shared.grad,
                                 tile.is_weight_grad ? Layout::kStridedK : Layout::kContiguousK,
                                 Layout::kStridedK);
  shared.bias_sums[warp][lane] = bias_sum;
}

// Each lane holds one row of four columns of the tile.
DE_DEVICE void write_tile_sums(const BackwardStage& stage, const Tile& tile,
                               const float (&grads)[4], const float (&preactivations)[4]) {
  const SharedOperands& shared = *get_shared_memory<SharedOperands>();
  const TilePosition position = TilePosition::get_column_major();
  const bool has_row = tile.first_row + position.row < stage.input.row_count;
  float sums[8];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const float deviation =
        compute_norm_input(preactivations[index], stage.input_norm.rectifies_input) -
        shared.mean[position.column + index];
    sums[index] = has_row ? grads[index] : 0.0f;
    sums[4 + index] = has_row ? grads[index] * deviation : 0.0f;
  }
  sum_over_warp(sums);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const int column = tile.first_column + position.column + index;
    if (position.row == index && column < stage.input.column_count) {
      stage.input_sums.get(tile.first_row / kTile, column) = make_float2(
          sums[index], sums[4 + index] * shared.inverse_deviation[position.column + index]);
    }
  }
}

DE_DEVICE void compute_tile(const BackwardStage& stage, uint64_t seed, const Tile& tile,
                            bool needs_coefficients) {
  SharedOperands& shared = *get_shared_memory<SharedOperands>();
  const bool writes_sums = !tile.is_weight_grad && stage.input_norm.gamma;
  const bool has_activation = !tile.is_weight_grad && !stage.input_activation.is_identity();
  const TilePosition position =
      writes_sums ? TilePosition::get_column_major() : TilePosition::get_row_major();
  const int row = tile.first_row + position.row, column = tile.first_column + position.column;
  float values[4] = {}, preactivations[4] = {};
  if ((writes_sums || has_activation) && stage.input.contains(row, column)) {
    read_vector(preactivations,
                static_cast<float*>(stage.input.data) + (row * stage.input.stride + column));
  }
  if (stage.weight.data) {
    multiply_tile(stage, seed, tile, needs_coefficients);
    __syncthreads();
    Accumulator::sum_partial_tiles(values, shared.grad, position);
  } else {
    if (needs_coefficients) {
      compute_coefficients(stage, 0, stage.grad.column_count, tile.is_weight_grad);
    }
    if (tile.is_weight_grad) return;
    InputStatistics(stage, tile.first_column).store_to_shared(shared);
    float outputs[4] = {};
    stage.grad.load_vector(row, column, values);
    if (stage.output_norm.gamma) stage.preactivations.load_vector(row, column, outputs);
    __syncthreads();
    apply_norm_backward(stage, column, outputs, values);
  }

  const int split_offset = tile.split * stage.split_stride;
  if (!tile.is_weight_grad && stage.dropout.seed) {
    apply_keep_bits(values, stage.dropout.draw_bits(seed, row, column, 4), stage.dropout);
  }
  if (has_activation) {
    float inputs[4] = {preactivations[0], preactivations[1], preactivations[2], preactivations[3]};
    shared.normalize_inputs(stage.input_norm, position.column, inputs);
    for_each_activation<4>(
        stage.input_activation, [&](int index) { return inputs[index]; },
        [&](int index, ActivationResult<float> result) {
          values[index] =
              apply_derivative(stage.input_activation, values[index], result.derivative);
        });
  }
  const Matrix& result = tile.is_weight_grad ? stage.grad_weight : stage.grad_input;
  result.store_vector(row, column, values, split_offset);
  if (writes_sums) write_tile_sums(stage, tile, values, preactivations);
  const int bias_index = tile.first_row + threadIdx.x;
  if (tile.sums_bias() && stage.grad_bias && threadIdx.x < kTile &&
      bias_index < stage.grad.column_count) {
    stage.grad_bias[split_offset + bias_index] =
        stage.bias_grad_factor *
        sum_partials(&shared.bias_sums[0][threadIdx.x], kThreads / kWarpSize, kTile);
  }
}

DE_DEVICE void sum_splits(const SplitGradients& splits, int task) {
  const int first = task * kElementsPerSumTask + 4 * threadIdx.x;
  if (first >= splits.size) return;
  float partials[kMaxSplitCount][4];
#pragma unroll
  for (int split = 0; split < kMaxSplitCount; ++split) {
    const int offset = get_min(split, splits.split_count - 1) * splits.split_stride;
    read_vector(partials[split], splits.data + (offset + first));
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    float sum = 0;
#pragma unroll
    for (int split = 0; split < kMaxSplitCount; ++split) {
      if (split < splits.split_count) sum += partials[split][index];
    }
    const int element = first + index;
    if (element < splits.weight_size) {
      splits.grad_weight[element] = sum;
    } else if (element < splits.size) {
      splits.grad_bias[element - splits.weight_size] = sum;
    }
  }
}

__global__ void DE_HEAD_BACKWARD_BOUNDS
head_backward_persistent_kernel(const __grid_constant__ PersistentParams<BackwardStage> params) {
  params.for_each_stage([](const BackwardStage& stage, uint64_t seed) {
#pragma unroll 1
    for (int task = blockIdx.x; task < stage.task_count; task += gridDim.x) {
      if (task >= stage.weight_task_end) {
        sum_splits(stage.pending, task - stage.weight_task_end);
        continue;
      }
      const bool is_first_task = task == static_cast<int>(blockIdx.x);
      if (!is_first_task) __syncthreads();
      // The input gradient's tiles come first and all take the same coefficients.
      const Tile tile(stage, task);
      compute_tile(stage, seed, tile,
                   stage.output_norm.gamma && (is_first_task || tile.is_weight_grad));
    }
  });
}

SavedNorm get_saved_norm(const HeadNorm& norm) {
  return {norm.gamma, norm.beta, norm.mean, norm.inverse_deviation, norm.rectifies_input};
}

// Adds the weight gradient's tasks to `stage`. Returns what the next stage must sum, if anything.
SplitGradients plan_weight_gradient(BackwardStage& stage, const HeadLinear& linear,
                                    int64_t row_count, bool may_split, Context& context) {
  const int64_t min_rows_per_split =
      may_split ? std::max(linear.output_width, ceil_div(row_count, kMaxSplitCount)) : row_count;
  stage.rows_per_split = round_up(min_rows_per_split, kTile);
  const int split_count = row_count > 0 ? ceil_div(row_count, stage.rows_per_split) : 1;
  stage.weight_task_end += split_count * stage.output_tile_count * stage.input_tile_count;
  if (split_count == 1) {
    stage.grad_weight =
        make_dense_matrix(linear.grad_weight, linear.output_width, linear.input_width);
    stage.grad_bias = linear.grad_bias;
    return {};
  }
  const int weight_size = linear.output_width * linear.input_width;
  const int size = weight_size + (linear.bias ? linear.output_width : 0);
  stage.split_stride = round_up(size, 4);
  float* splits = context.allocate_scratch<float>(split_count * stage.split_stride);
  stage.grad_weight = make_dense_matrix(splits, linear.output_width, linear.input_width);
  stage.grad_bias = linear.bias ? splits + weight_size : nullptr;
  return {splits, split_count,        stage.split_stride, weight_size,
          size,   linear.grad_weight, linear.grad_bias};
}

}  // namespace

void run_persistent_head_backward(const HeadBackward& args, Context& context) {
  // A last stage, with no Linear, sums the first Linear's splits.
  std::vector<BackwardStage> stages(args.blocks.size() + 2);
  stages[0].grad =
      make_dense_matrix(args.grad_output, args.row_count, args.last.output_width, args.storage);
  int64_t max_block_width = 0;
  for (size_t index = 0; index <= args.blocks.size(); ++index) {
    const size_t linear_index = args.blocks.size() - index;
    const HeadLinear& linear = args.get_linear(linear_index);
    BackwardStage &stage = stages[index], &next = stages[index + 1];
    stage.input = get_stage_input(args, linear_index);
    stage.weight = make_dense_matrix(linear.weight, linear.output_width, linear.input_width);
    stage.dropout = get_stage_dropout(args, linear_index);
    stage.bias_grad_factor = args.get_bias_grad_factor(linear_index);
    stage.input_tile_count = ceil_div(linear.input_width, kTile);
    stage.output_tile_count = ceil_div(linear.output_width, kTile);
    if (linear_index == 0) {
      stage.grad_input =
          make_dense_matrix(args.grad_input, args.row_count, linear.input_width, args.storage);
    } else {
      const HeadNorm& norm = args.blocks[linear_index - 1].norm;
      const float* grad =
          context.allocate_scratch<float>(args.row_count * get_saved_width(linear.input_width));
      next.grad = stage.grad_input = make_padded_matrix(grad, args.row_count, linear.input_width);
      if (norm.gamma) {
        next.output_sums = stage.input_sums =
            allocate_tile_partials(args.row_count, linear.input_width, context);
      }
      stage.input_activation = args.blocks[linear_index - 1].activation;
      next.output_norm = stage.input_norm = get_saved_norm(norm);
      next.preactivations = stage.input;
      next.batch_weight = get_batch_weight(norm, args.row_count);
      next.grad_gamma = norm.grad_gamma;
      next.grad_beta = norm.grad_beta;
      max_block_width = std::max(max_block_width, linear.input_width);
    }
    if (stage.grad_input.data) {
      stage.input_task_end = ceil_div(args.row_count, kTile) * stage.input_tile_count;
    }
    stage.weight_task_end = stage.input_task_end;
    if (linear.weight) {
      const bool may_split = linear_index > 0 || args.row_count > kMaxUnsplitRows;
      next.pending = plan_weight_gradient(stage, linear, args.row_count, may_split, context);
    } else if (stage.output_norm.gamma) {
      ++stage.weight_task_end;
    }
  }
  for (BackwardStage& stage : stages) {
    stage.task_count = stage.weight_task_end + ceil_div(stage.pending.size, kElementsPerSumTask);
  }
  if (stages.back().task_count == 0) stages.pop_back();
  const int64_t coefficient_bytes = round_up(max_block_width, kTile) * sizeof(GradientCoefficients);
  launch_stages(head_backward_persistent_kernel, stages, sizeof(SharedOperands) + coefficient_bytes,
                context);
}

}  // namespace deepembed::cuda
