// One launch updates many parameters. A block takes kBlockSize consecutive values of one parameter,
// and issues all its loads before it needs the step count. Of a parameter's blocks, the last to
// read the step count increments it. While a data error is pending, only the counts change.
#include <cmath>

#include "cuda/arrival.cuh"
#include "cuda/data_errors.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

constexpr int kValuesPerThread = 8, kBlockSize = kValuesPerThread * kThreads;
constexpr int kMaxParametersPerLaunch = 80;  // keeps the params within the 4 KB argument limit

struct AdamParams {
  ErrorFlags error_flags;
  const float* learning_rate;
  AdamCoefficients coefficients;  // those that depend on neither the rate nor the step
  float weight_decay, log_beta1, log_beta2;
  int parameter_count;
  uint32_t first_blocks[kMaxParametersPerLaunch + 1];
  CapturableAdamParameter parameters[kMaxParametersPerLaunch];
};

struct StepState {
  int64_t step;
  bool is_skipped;
};

__global__ void DE_BLOCK_BOUNDS adam_step_kernel(const __grid_constant__ AdamParams params) {
  int index = 0;
  for (int end = params.parameter_count; end - index > 1;) {
    const int middle = (index + end) / 2;
    (blockIdx.x >= params.first_blocks[middle] ? index : end) = middle;
  }
  const CapturableAdamParameter& parameter = params.parameters[index];
  const uint32_t first_block = params.first_blocks[index];
  const int64_t offset = int64_t{blockIdx.x - first_block} * kBlockSize + threadIdx.x;
  const int remaining = get_min<int64_t>(parameter.size - offset, kBlockSize);
  float* const value_data = parameter.value + offset;
  float* const first_moment_data = parameter.moments + offset;
  float* const second_moment_data = first_moment_data + parameter.size;

  float values[kValuesPerThread], grads[kValuesPerThread];
  float first_moments[kValuesPerThread], second_moments[kValuesPerThread];
#pragma unroll
  for (int item = 0; item < kValuesPerThread; ++item) {
    const int position = item * kThreads;
    const bool is_valid = position < remaining;
    values[item] = is_valid ? value_data[position] : 0.0f;
    grads[item] = is_valid ? parameter.grad[offset + position] : 0.0f;
    first_moments[item] = is_valid ? first_moment_data[position] : 0.0f;
    second_moments[item] = is_valid ? second_moment_data[position] : 0.0f;
  }
  const float learning_rate = *params.learning_rate;

  StepState& state = *get_shared_memory<StepState>();
  if (threadIdx.x == 0) {
    state = {parameter.counters->step_count + 1, params.error_flags.read_is_pending()};
  }
  __syncthreads();
  const auto [step, is_skipped] = state;
  Arrival arrival(&parameter.counters->arrival_count, params.first_blocks[index + 1] - first_block);
  if (threadIdx.x == 0) arrival.arrive();

  // 1 - beta^step through expm1, because the difference would cancel in float32.
  AdamCoefficients coefficients = params.coefficients;
  coefficients.decay = 1 - learning_rate * params.weight_decay;
  coefficients.step_size = learning_rate / -expm1f(step * params.log_beta1);
  coefficients.second_moment_correction = 1 / sqrtf(-expm1f(step * params.log_beta2));
#pragma unroll
  for (int item = 0; item < kValuesPerThread; ++item) {
    const int position = item * kThreads;
    if (position >= remaining || is_skipped) break;
    coefficients.update_value(values[item], first_moments[item], second_moments[item], grads[item]);
    value_data[position] = values[item];
    first_moment_data[position] = first_moments[item];
    second_moment_data[position] = second_moments[item];
  }
  if (threadIdx.x == 0 && arrival.reset_if_last()) parameter.counters->step_count = step;
}

}  // namespace

void capturable_adam_step(const CapturableAdamStep& args, Context& context) {
  AdamParams params = {get_error_flags(),
                       args.learning_rate,
                       AdamCoefficients::from_settings(args),
                       static_cast<float>(args.weight_decay),
                       static_cast<float>(std::log(args.beta1)),
                       static_cast<float>(std::log(args.beta2))};
  for (size_t first = 0; first < args.parameters.size(); first += kMaxParametersPerLaunch) {
    params.parameter_count =
        std::min<size_t>(args.parameters.size() - first, kMaxParametersPerLaunch);
    int64_t block_count = 0;
    for (int index = 0; index < params.parameter_count; ++index) {
      params.parameters[index] = args.parameters[first + index];
      // An empty parameter counts its steps too.
      block_count += std::max<int64_t>(ceil_div(params.parameters[index].size, kBlockSize), 1);
      params.first_blocks[index + 1] = block_count;
    }
    launch(adam_step_kernel, {block_count, kThreads, sizeof(StepState)}, context, params);
  }
}

}  // namespace deepembed::cuda
