// A batch's mean loss and its gradient in one launch. Each block writes the gradients of its items
// and sums their losses. If there are several blocks, the last to finish adds the blocks' sums. The
// grid depends only on the shape, and every sum has a fixed order.
#include "cuda/arrival.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

// Large blocks, so that an ordinary batch takes just one and needs no atomic.
constexpr int kMaxThreads = 1024, kMaxBlocks = 1024;
constexpr int kValuesPerThread = 4;

struct LossParams : LossForwardBackward {
  int64_t item_count;  // the number of losses that are averaged
  int64_t items_per_row;
  float scale;         // 1 / item_count
  int lanes_per_item;  // in cross-entropy: a power of two up to kWarpSize
  float* block_sums;
};

struct SharedSums {
  float warp_sums[kWarpSize];
  bool is_last_block;
};

struct LossAndGrad {
  float loss, grad;
};

DE_DEVICE float load_target(const LossParams& params, int64_t index) {
  if (params.target_type == TargetType::kFloat32) {
    return static_cast<const float*>(params.target)[index];
  }
  if (params.target_type == TargetType::kInt64) {
    return static_cast<const int64_t*>(params.target)[index];
  }
  if (params.target_type == TargetType::kInt32) {
    return static_cast<const int32_t*>(params.target)[index];
  }
  return static_cast<const uint8_t*>(params.target)[index];
}

DE_DEVICE float load_weight(const LossParams& params, int64_t item) {
  return params.weights ? params.weights[item / params.items_per_row] : 1.0f;
}

DE_DEVICE float sum_over_lanes(float value, int lane_count) {
  for (int distance = lane_count / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kFullWarpMask, value, distance);
  }
  return value;
}

// The result is valid in warp 0.
DE_DEVICE float sum_over_block(float value, SharedSums& shared) {
  value = sum_over_lanes(value, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) shared.warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return sum_over_lanes(threadIdx.x < blockDim.x / kWarpSize ? shared.warp_sums[threadIdx.x] : 0.0f,
                        kWarpSize);
}

DE_DEVICE void store_mean_loss(const LossParams& params, float thread_sum, uint64_t loss_index) {
  SharedSums& shared = *get_shared_memory<SharedSums>();
  float total = sum_over_block(thread_sum, shared);
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) {
      params.block_sums[blockIdx.x] = total;
      __threadfence();
      Arrival arrival(params.arrival_count, gridDim.x);
      arrival.arrive();
      shared.is_last_block = arrival.reset_if_last();
      __threadfence();
    }
    __syncthreads();
    if (!shared.is_last_block) return;
    const volatile float* block_sums = params.block_sums;
    total = sum_over_block(threadIdx.x < gridDim.x ? block_sums[threadIdx.x] : 0.0f, shared);
  }
  if (threadIdx.x == 0) params.losses[loss_index % params.loss_count] = total;
}

DE_DEVICE LossAndGrad evaluate_elementwise(LossType type, float prediction, float target,
                                           float level) {
  const float error = prediction - target;
  const float sign = (error > 0) - (error < 0);
  if (type == LossType::kSquaredError) return {error * error, 2 * error};
  if (type == LossType::kAbsoluteError) return {fabsf(error), sign};
  if (type == LossType::kHuber) {
    if (fabsf(error) >= 1) return {fabsf(error) - 0.5f, sign};
    return {0.5f * error * error, error};
  }
  if (type == LossType::kQuantile) {
    const float slope = (error > 0) - level;
    return {error * slope, slope};
  }
  // Expressed in the smaller probability, so that nothing cancels at a confident prediction.
  const float odds = expf(-fabsf(prediction)), smaller_probability = odds / (1 + odds);
  const float slope = (prediction > 0) - target;
  return {slope * prediction + log1pf(odds),
          slope + (prediction > 0 ? -smaller_probability : smaller_probability)};
}

// An item is one value of the prediction. Each thread loads several before it stores any.
__global__ void __launch_bounds__(kMaxThreads, 1)
    elementwise_loss_forward_backward_kernel(const __grid_constant__ LossParams params) {
  const int64_t loss_index = *params.loss_index, stride = int64_t{gridDim.x} * blockDim.x;
  const bool has_levels = params.type == LossType::kQuantile;
  float sum = 0;
  for (int64_t first = get_global_thread_index(); first < params.item_count;
       first += kValuesPerThread * stride) {
    float predictions[kValuesPerThread] = {}, targets[kValuesPerThread] = {};
    float weights[kValuesPerThread] = {}, levels[kValuesPerThread] = {};
#pragma unroll
    for (int index = 0; index < kValuesPerThread; ++index) {
      const int64_t item = first + index * stride;
      if (item >= params.item_count) break;
      const int64_t target_index = has_levels ? item / params.inner_size : item;
      predictions[index] = params.prediction[item];
      weights[index] = load_weight(params, item);
      if (has_levels) levels[index] = params.levels[item - target_index * params.inner_size];
      targets[index] = load_target(params, target_index);
    }
#pragma unroll
    for (int index = 0; index < kValuesPerThread; ++index) {
      const int64_t item = first + index * stride;
      if (item >= params.item_count) break;
      const LossAndGrad result =
          evaluate_elementwise(params.type, predictions[index], targets[index], levels[index]);
      const float factor = weights[index] * params.scale;
      params.grad[item] = result.grad * factor;
      sum += result.loss * factor;
    }
  }
  store_mean_loss(params, sum, loss_index);
}

// An item is one softmax, whose classes are divided among lanes_per_item adjacent lanes.
__global__ void __launch_bounds__(kMaxThreads, 1)
    cross_entropy_forward_backward_kernel(const __grid_constant__ LossParams params) {
  const int64_t loss_index = *params.loss_index, inner_size = params.inner_size;
  const int lane_count = params.lanes_per_item, lane = threadIdx.x % lane_count;
  const int items_per_block = blockDim.x / lane_count;
  const bool has_labels = params.type == LossType::kCrossEntropy;
  float sum = 0;
  for (int64_t first = int64_t{blockIdx.x} * items_per_block; first < params.item_count;
       first += int64_t{gridDim.x} * items_per_block) {
    // Lanes past the end repeat the last item, so that whole warps take part in the shuffles.
    const bool is_active = first + threadIdx.x / lane_count < params.item_count;
    const int64_t item = is_active ? first + threadIdx.x / lane_count : params.item_count - 1;
    const int64_t offset = item / inner_size * inner_size * (params.width - 1) + item;
    const float* logits = params.prediction + offset;
    const float label = has_labels ? load_target(params, item) : 0.0f;
    const float factor = load_weight(params, item) * params.scale;
    const auto get_probability = [&](int64_t index) {
      return has_labels ? static_cast<float>(index == label)
                        : load_target(params, offset + index * inner_size);
    };

    float maximum = -INFINITY;
    for (int64_t index = lane; index < params.width; index += lane_count) {
      maximum = fmaxf(maximum, logits[index * inner_size]);
    }
    for (int distance = lane_count / 2; distance > 0; distance /= 2) {
      maximum = fmaxf(maximum, __shfl_xor_sync(kFullWarpMask, maximum, distance));
    }
    float exp_sum = 0, probability_sum = 0, target_logit = 0;
    for (int64_t index = lane; index < params.width; index += lane_count) {
      const float logit = logits[index * inner_size] - maximum;
      const float probability = get_probability(index);
      exp_sum += expf(logit);
      probability_sum += probability;
      if (!has_labels || probability != 0) target_logit += probability * logit;  // may be -inf
    }
    exp_sum = sum_over_lanes(exp_sum, lane_count);
    probability_sum = sum_over_lanes(probability_sum, lane_count);
    target_logit = sum_over_lanes(target_logit, lane_count);
    if (!is_active) continue;
    if (has_labels && probability_sum == 0) probability_sum = NAN;  // the label is not a class

    if (lane == 0) sum += (probability_sum * logf(exp_sum) - target_logit) * factor;
    const float softmax_scale = probability_sum / exp_sum;
    for (int64_t index = lane; index < params.width; index += lane_count) {
      const float softmax = expf(logits[index * inner_size] - maximum) * softmax_scale;
      params.grad[offset + index * inner_size] = (softmax - get_probability(index)) * factor;
    }
  }
  store_mean_loss(params, sum, loss_index);
}

}  // namespace

void loss_forward_backward(const LossForwardBackward& args, Context& context) {
  const bool has_softmax =
      args.type == LossType::kCrossEntropy || args.type == LossType::kSoftCrossEntropy;
  LossParams params = {args};
  params.items_per_row = has_softmax ? args.inner_size : args.width * args.inner_size;
  params.item_count = args.row_count * params.items_per_row;
  params.scale = 1.0 / params.item_count;
  params.lanes_per_item = 1;
  while (has_softmax && params.lanes_per_item < kWarpSize &&
         params.lanes_per_item * kValuesPerThread < args.width) {
    params.lanes_per_item *= 2;
  }
  const int64_t lane_count = params.item_count * params.lanes_per_item;
  const int thread_count = std::min<int64_t>(round_up(lane_count, kWarpSize), kMaxThreads);
  const int64_t block_count = std::min<int64_t>(
      ceil_div(lane_count, thread_count * (has_softmax ? 1 : kValuesPerThread)), kMaxBlocks);
  if (block_count > 1) params.block_sums = context.allocate_scratch<float>(block_count);
  launch(has_softmax ? cross_entropy_forward_backward_kernel
                     : elementwise_loss_forward_backward_kernel,
         {block_count, thread_count, sizeof(SharedSums)}, context, params);
}

}  // namespace deepembed::cuda
