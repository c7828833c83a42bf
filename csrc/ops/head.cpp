// A stage is a block, or the last Linear with its dropout. `stage_flags` and `dropouts` have one
// entry for each stage, and `activations` and `negative_slopes` one for each block. `parameters`
// holds those of weight, bias, gamma and beta that each stage has. For each BatchNorm, `buffers`
// holds the running mean, running variance and batch count, and `momenta` and `epsilons` one entry.
// With `dilations`, one for each block, the input is [batch_size, step_count, width] and each
// weight is that of a causal convolution, as [output_width, tap_count * width].
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

// The bits of `stage_flags`, as in deepembed_ext/reference.py.
enum StageFlag { kHasWeight = 1, kHasBias = 2, kHasNorm = 4, kUsesBatch = 8, kRectifiesInput = 16 };

void check_stage_flags(int64_t flags, int64_t index, bool is_last) {
  int64_t allowed = kHasWeight | (flags & kHasWeight ? kHasBias : 0);
  if (!is_last && flags & kHasNorm) {
    allowed |= kHasNorm | kUsesBatch | (flags & kHasWeight ? kRectifiesInput : 0);
  }
  require((flags & ~allowed) == 0, "stage ", index, " has the invalid flags ", flags);
}

HeadLinear read_linear(OpContext& context, const Tensor& weight, int64_t index, int64_t input_width,
                       bool has_taps) {
  require_rank(weight, {"weight", index}, 2);
  require(weight.numel() > 0, "weight ", index, " is empty");
  HeadLinear linear{};
  linear.tap_count = has_taps ? weight.size(1) / input_width : 1;
  linear.input_width = linear.tap_count * input_width;
  require(weight.size(1) == linear.input_width, "Linear ", index, " takes ", weight.size(1),
          " features, but is given ", input_width);
  linear.output_width = weight.size(0);
  linear.weight = context.read_floats(weight, {"weight", index}, weight.sizes());
  return linear;
}

void read_stack(HeadStack& stack, OpContext& context, const Tensor& input,
                const std::vector<Tensor>& parameters, const std::vector<int64_t>& stage_flags,
                const std::vector<int64_t>& activations, const std::vector<double>& negative_slopes,
                const std::vector<double>& dropouts, const OptionalTensor& seed,
                const std::vector<int64_t>& dilations) {
  const size_t block_count = activations.size();
  require(negative_slopes.size() == block_count,
          "negative_slopes must hold one value for each activation");
  require(stage_flags.size() == block_count + 1 && dropouts.size() == block_count + 1,
          "stage_flags and dropouts must hold one value for each block, and one more");
  require(block_count > 0 || stage_flags[0] & kHasWeight, "a head needs a block or a last Linear");
  const bool has_convolution = !dilations.empty();
  require(!has_convolution || get_active_kernels().has_convolution,
          "this device has no convolution kernel");
  require(!has_convolution || (dilations.size() == block_count && !seed),
          "convolutions need a dilation for each block, and no dropout");
  require_rank(input, "input", 2 + has_convolution);
  stack.step_count = has_convolution ? input.size(1) : 1;
  require(stack.step_count > 0, "the input has no steps");
  stack.storage = context.get_storage(input, "input");
  stack.row_count = input.size(0) * stack.step_count;
  stack.input = context.read_tensor(input, "input", input.sizes(), input.scalar_type());
  int64_t width = input.size(-1);
  require(width > 0, "the input has no features");
  size_t parameter_count = 0;
  const auto get_next_parameter = [&]() -> const Tensor& {
    require(parameter_count < parameters.size(),
            "parameters holds too few tensors for stage_flags");
    return parameters[parameter_count++];
  };
  stack.blocks.resize(block_count);
  for (size_t index = 0; index <= block_count; ++index) {
    const int64_t flags = stage_flags[index];
    const bool is_last = index == block_count, has_taps = has_convolution && !is_last;
    const auto read_vector = [&](const char* name) {
      return context.read_floats(get_next_parameter(), TensorName(name, index), {width});
    };
    check_stage_flags(flags, index, is_last);
    HeadLinear& linear = is_last ? stack.last : stack.blocks[index].linear;
    linear = flags & kHasWeight ? read_linear(context, get_next_parameter(), index, width, has_taps)
                                : HeadLinear{width, width};
    width = linear.output_width;
    if (flags & kHasBias) linear.bias = read_vector("bias");
    linear.dropout = context.make_dropout(seed, dropouts[index]);
    if (is_last) break;

    HeadBlock& block = stack.blocks[index];
    require(activations[index] >= 0 &&
                activations[index] < static_cast<int64_t>(ActivationType::kCount),
            "block ", index, " has the unknown activation ", activations[index]);
    block.activation = {static_cast<ActivationType>(activations[index]),
                        static_cast<float>(negative_slopes[index])};
    if (has_taps) {
      require(dilations[index] > 0, "dilations must be positive");
      require(block.activation.is_identity(), "a convolution's only activation is its ReLU");
      linear.dilation = std::min(dilations[index], stack.step_count);
    }
    if (!(flags & kHasNorm)) continue;
    block.norm.gamma = read_vector("BatchNorm weight");
    block.norm.beta = read_vector("BatchNorm bias");
    block.norm.uses_batch = flags & kUsesBatch;
    block.norm.rectifies_input = flags & kRectifiesInput;
    require<std::invalid_argument>(stack.row_count != 1 || !block.norm.uses_batch,
                                   "BatchNorm needs more than 1 row per batch when training");
  }
  require(parameter_count == parameters.size(),
          "parameters holds too many tensors for stage_flags");
}

// Each block saves its preactivations, then one row of means and one of inverse deviations.
int64_t get_saved_size(const HeadStack& stack) {
  int64_t size = 0;
  for (const HeadBlock& block : stack.blocks) {
    size += (stack.row_count + 2) * get_saved_width(block.linear.output_width);
  }
  return size;
}

void partition_saved(HeadStack& stack, float* saved) {
  for (HeadBlock& block : stack.blocks) {
    const int64_t stride = get_saved_width(block.linear.output_width);
    block.preactivations = saved;
    if (block.norm.gamma) {
      block.norm.mean = saved + stack.row_count * stride;
      block.norm.inverse_deviation = block.norm.mean + stride;
    }
    saved += (stack.row_count + 2) * stride;
  }
}

std::tuple<Tensor, Tensor> head_forward(
    const Tensor& input, const std::vector<Tensor>& parameters, const std::vector<Tensor>& buffers,
    const std::vector<int64_t>& stage_flags, const std::vector<int64_t>& activations,
    const std::vector<double>& negative_slopes, const std::vector<double>& dropouts,
    const std::vector<double>& momenta, const std::vector<double>& epsilons,
    const OptionalTensor& seed, const std::vector<int64_t>& dilations, bool save) {
  OpContext context(input);
  HeadForward args{};
  read_stack(args, context, input, parameters, stage_flags, activations, negative_slopes, dropouts,
             seed, dilations);
  const size_t norm_count =
      std::ranges::count_if(stage_flags, [](int64_t flags) { return flags & kHasNorm; });
  require(buffers.size() == 3 * norm_count && momenta.size() == norm_count &&
              epsilons.size() == norm_count,
          "each BatchNorm needs three buffers, a momentum and an epsilon");
  bool has_dependent_rows = args.step_count > 1;
  size_t index = 0;
  for (HeadBlock& block : args.blocks) {
    HeadNorm& norm = block.norm;
    if (!norm.gamma) continue;
    has_dependent_rows |= norm.uses_batch;
    const int64_t width = block.linear.output_width;
    const Tensor* block_buffers = &buffers[3 * index];
    norm.running_mean = static_cast<float*>(context.get_mutable_data(
        block_buffers[0], TensorName("running_mean", index), {width}, ScalarType::Float));
    norm.running_variance = static_cast<float*>(context.get_mutable_data(
        block_buffers[1], TensorName("running_var", index), {width}, ScalarType::Float));
    norm.batches_tracked = static_cast<int64_t*>(context.get_mutable_data(
        block_buffers[2], TensorName("num_batches_tracked", index), {}, ScalarType::Long));
    norm.momentum = momenta[index];
    norm.epsilon = epsilons[index++];
  }
  Tensor output = context.allocate_result(
      args.output, replace_last_size(input, args.last.output_width), input.scalar_type());
  float* saved_data;
  Tensor saved =
      context.allocate_result(saved_data, {get_saved_size(args)}, ScalarType::Float, save);
  if (!save && has_dependent_rows) {
    saved_data = context.allocate_scratch<float>(get_saved_size(args));
  }
  if (saved_data) partition_saved(args, saved_data);
  get_active_kernels().head_forward(args, context);
  return {output, saved};
}

// Returns the input's gradient, then those of `parameters`.
std::vector<Tensor> head_backward(const Tensor& grad_output, const Tensor& saved,
                                  const Tensor& input, const std::vector<Tensor>& parameters,
                                  const std::vector<int64_t>& stage_flags,
                                  const std::vector<int64_t>& activations,
                                  const std::vector<double>& negative_slopes,
                                  const std::vector<double>& dropouts, const OptionalTensor& seed,
                                  const std::vector<int64_t>& dilations, bool needs_input_grad) {
  OpContext context(input);
  HeadBackward args{};
  read_stack(args, context, input, parameters, stage_flags, activations, negative_slopes, dropouts,
             seed, dilations);
  const ScalarType type = input.scalar_type();
  args.grad_output = context.read_tensor(grad_output, "grad_output",
                                         replace_last_size(input, args.last.output_width), type);
  // GPU kernels read `saved` in 16-byte vectors, but a saved-tensor hook may have moved it.
  const bool is_aligned = reinterpret_cast<uintptr_t>(saved.const_data_ptr()) % 16 == 0;
  const Tensor aligned = is_aligned ? saved : torch::stable::clone(saved);
  partition_saved(
      args, const_cast<float*>(context.read_floats(aligned, "saved", {get_saved_size(args)})));
  std::vector<Tensor> grads = {
      context.allocate_result(args.grad_input, input.sizes(), type, needs_input_grad)};
  const auto add_linear = [&](HeadLinear& linear) {
    if (!linear.weight) return;
    grads.push_back(
        context.allocate_result(linear.grad_weight, {linear.output_width, linear.input_width}));
    if (!linear.bias) return;
    grads.push_back(context.allocate_result(linear.grad_bias, {linear.output_width}));
  };
  for (HeadBlock& block : args.blocks) {
    add_linear(block.linear);
    if (!block.norm.gamma) continue;
    grads.push_back(context.allocate_result(block.norm.grad_gamma, {block.linear.output_width}));
    grads.push_back(context.allocate_result(block.norm.grad_beta, {block.linear.output_width}));
  }
  add_linear(args.last);
  get_active_kernels().head_backward(args, context);
  return grads;
}

}  // namespace

DE_REGISTER_OP(head_forward,
               "(Tensor input, Tensor[] parameters, Tensor(a!)[] buffers, int[] stage_flags,"
               " int[] activations, float[] negative_slopes, float[] dropouts, float[] momenta,"
               " float[] epsilons, Tensor? seed, int[] dilations, bool save) -> (Tensor, Tensor)")
DE_REGISTER_OP(head_backward,
               "(Tensor grad_output, Tensor saved, Tensor input, Tensor[] parameters,"
               " int[] stage_flags, int[] activations, float[] negative_slopes, float[] dropouts,"
               " Tensor? seed, int[] dilations, bool needs_input_grad) -> Tensor[]")

}  // namespace deepembed::ops
