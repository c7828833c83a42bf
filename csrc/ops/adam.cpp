#include <algorithm>

#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

void read_row_indices(AdamParameter& parameter, OpContext& context, const Tensor& table,
                      const Tensor& row_indices, int64_t index) {
  require_rank(table, {"parameter", index}, 2);
  require(table.numel() > 0 && row_indices.numel() > 0, "table ", index, " or its rows are empty");
  parameter.width = table.size(1);
  parameter.row_count = row_indices.numel();
  parameter.row_indices = static_cast<const int64_t*>(context.read_tensor(
      row_indices, TensorName("rows", index), {parameter.row_count}, ScalarType::Long));
  const auto [min_index, max_index] =
      std::minmax_element(parameter.row_indices, parameter.row_indices + row_indices.numel());
  require(*min_index >= 0 && *max_index < table.size(0), "rows ", index, " must be from 0 to ",
          table.size(0) - 1, ", but are from ", *min_index, " to ", *max_index);
}

std::pair<float*, float*> get_mutable_state(OpContext& context, const Tensor& parameter,
                                            const Tensor& moments, int64_t index) {
  const auto get_mutable_floats = [&](const Tensor& tensor, const char* name, Shape shape) {
    return static_cast<float*>(
        context.get_mutable_data(tensor, TensorName(name, index), shape, ScalarType::Float));
  };
  return {get_mutable_floats(parameter, "parameter", parameter.sizes()),
          get_mutable_floats(moments, "moments", {2, parameter.numel()})};
}

// The first parameters, one for each of `row_indices`, are tables with a gradient for just those
// rows.
void adam_step(const std::vector<Tensor>& parameters, const std::vector<Tensor>& grads,
               const std::vector<Tensor>& row_indices, const std::vector<Tensor>& moments,
               const std::vector<int64_t>& steps, double learning_rate, double beta1, double beta2,
               double epsilon, double weight_decay) {
  const size_t parameter_count = parameters.size();
  require(get_active_kernels().adam_step != nullptr, "this device has no adam_step kernel");
  require(grads.size() == parameter_count && moments.size() == parameter_count &&
              steps.size() == parameter_count && row_indices.size() <= parameter_count,
          "each parameter needs a gradient, moments and a step number");
  if (parameter_count == 0) return;
  OpContext context(parameters[0]);
  AdamStep args{{beta1, beta2, epsilon, weight_decay}, learning_rate};
  for (size_t index = 0; index < parameter_count; ++index) {
    const Shape shape = parameters[index].sizes();
    const int64_t size = parameters[index].numel();
    require(steps[index] > 0, "steps[", index, "] must be at least 1, but is ", steps[index]);
    const auto [value, moment_data] =
        get_mutable_state(context, parameters[index], moments[index], index);
    AdamParameter parameter = {size, steps[index], value, nullptr, moment_data};
    std::vector<int64_t> grad_shape = shape.vec();
    if (index < row_indices.size()) {
      read_row_indices(parameter, context, parameters[index], row_indices[index], index);
      grad_shape[0] = parameter.row_count;
    }
    parameter.grad = context.read_floats(grads[index], TensorName("gradient", index), grad_shape);
    args.parameters.push_back(parameter);
  }
  get_active_kernels().adam_step(args, context);
}

// Each of `counters` is two int64s: the parameter's step count so far, and zero.
void capturable_adam_step(const std::vector<Tensor>& parameters, const std::vector<Tensor>& grads,
                          const std::vector<Tensor>& moments, const std::vector<Tensor>& counters,
                          const Tensor& learning_rate, double beta1, double beta2, double epsilon,
                          double weight_decay) {
  const size_t parameter_count = parameters.size();
  require(get_active_kernels().capturable_adam_step != nullptr,
          "this device has no capturable_adam_step kernel");
  require(grads.size() == parameter_count && moments.size() == parameter_count &&
              counters.size() == parameter_count,
          "each parameter needs a gradient, moments and counters");
  OpContext context(learning_rate);
  CapturableAdamStep args{{beta1, beta2, epsilon, weight_decay},
                          context.read_floats(learning_rate, "learning_rate", {1})};
  for (size_t index = 0; index < parameter_count; ++index) {
    const Tensor& parameter = parameters[index];
    const auto [value, moment_data] = get_mutable_state(context, parameter, moments[index], index);
    args.parameters.push_back(
        {parameter.numel(), value,
         context.read_floats(grads[index], TensorName("gradient", index), parameter.sizes()),
         moment_data,
         static_cast<AdamCounters*>(context.get_mutable_data(
             counters[index], TensorName("counters", index), {2}, ScalarType::Long))});
  }
  get_active_kernels().capturable_adam_step(args, context);
}

// `grads[i]` holds the gradient of rows `row_indices[i]`, of shape [1, row_count], of table i.
void sparse_adam_step(const std::vector<Tensor>& tables, const std::vector<Tensor>& row_indices,
                      const std::vector<Tensor>& grads, const std::vector<Tensor>& first_moments,
                      const std::vector<Tensor>& second_moments,
                      const std::vector<double>& step_sizes, const std::vector<double>& beta1s,
                      const std::vector<double>& beta2s, const std::vector<double>& epsilons,
                      const std::vector<bool>& maximizes) {
  for (const size_t size :
       {row_indices.size(), grads.size(), first_moments.size(), second_moments.size(),
        step_sizes.size(), beta1s.size(), beta2s.size(), epsilons.size(), maximizes.size()}) {
    require(size == tables.size(), "every list must have one entry per table");
  }
  if (tables.empty()) return;
  OpContext context(tables[0]);
  SparseAdamStep args;
  for (size_t index = 0; index < tables.size(); ++index) {
    require_rank(tables[index], TensorName("table", index), 2);
    require_rank(grads[index], TensorName("gradient", index), 2);
    const auto get_mutable_floats = [&](const std::vector<Tensor>& tensors, const char* name) {
      return static_cast<float*>(context.get_mutable_data(
          tensors[index], TensorName(name, index), tables[index].sizes(), ScalarType::Float));
    };
    SparseAdamTable table = {tables[index].size(0),
                             tables[index].size(1),
                             get_mutable_floats(tables, "table"),
                             get_mutable_floats(first_moments, "exp_avg"),
                             get_mutable_floats(second_moments, "exp_avg_sq"),
                             grads[index].size(0)};
    require(table.cardinality > 0 && table.width > 0, "table ", index, " is empty");
    table.row_indices = static_cast<const int64_t*>(context.read_tensor(
        row_indices[index], TensorName("rows", index), {1, table.row_count}, ScalarType::Long));
    table.grad = context.read_floats(grads[index], TensorName("gradient", index),
                                     {table.row_count, table.width});
    table.grad_scale = maximizes[index] ? -1 : 1;
    table.coefficients =
        AdamCoefficients::from_settings({beta1s[index], beta2s[index], epsilons[index]});
    // torch's SparseAdam has both bias corrections in its step size.
    table.coefficients.decay = table.coefficients.second_moment_correction = 1;
    table.coefficients.step_size = step_sizes[index];
    args.tables.push_back(table);
  }
  get_active_kernels().sparse_adam_step(args, context);
}

}  // namespace

DE_REGISTER_OP(capturable_adam_step,
               "(Tensor(a!)[] parameters, Tensor[] grads, Tensor(b!)[] moments,"
               " Tensor(c!)[] counters, Tensor learning_rate, float beta1, float beta2,"
               " float epsilon, float weight_decay) -> ()")
DE_REGISTER_OP(sparse_adam_step,
               "(Tensor(a!)[] tables, Tensor[] rows, Tensor[] grads, Tensor(b!)[] first_moments,"
               " Tensor(c!)[] second_moments, float[] step_sizes, float[] beta1s, float[] beta2s,"
               " float[] epsilons, bool[] maximizes) -> ()")
DE_REGISTER_OP(adam_step,
               "(Tensor(a!)[] parameters, Tensor[] grads, Tensor[] rows, Tensor(b!)[] moments,"
               " int[] steps, float learning_rate, float beta1, float beta2, float epsilon,"
               " float weight_decay) -> ()")

}  // namespace deepembed::ops
