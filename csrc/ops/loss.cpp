#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

TargetType get_target_type(ScalarType type) {
  if (type == ScalarType::Float) return TargetType::kFloat32;
  if (type == ScalarType::Long) return TargetType::kInt64;
  if (type == ScalarType::Int) return TargetType::kInt32;
  require(type == ScalarType::Byte || type == ScalarType::Bool,
          "target must be float32, int64, int32, uint8 or bool, but has dtype ", type);
  return TargetType::kUInt8;
}

// Returns the gradient of the mean loss with respect to `prediction`.
Tensor loss_forward_backward(const Tensor& prediction, const Tensor& target,
                             const OptionalTensor& weights, const OptionalTensor& levels,
                             int64_t loss_type, const Tensor& losses, const Tensor& loss_index,
                             const Tensor& arrival_count) {
  require(get_active_kernels().loss_forward_backward != nullptr, "this device has no loss kernel");
  require(loss_type >= 0 && loss_type <= static_cast<int64_t>(LossType::kSoftCrossEntropy),
          "unknown loss_type ", loss_type);
  require_rank(prediction, "prediction", 3);
  require(prediction.numel() > 0 && losses.numel() > 0, "prediction and losses must not be empty");
  OpContext context(prediction);
  LossForwardBackward args = {static_cast<LossType>(loss_type),
                              get_target_type(target.scalar_type()), prediction.size(0),
                              prediction.size(1), prediction.size(2)};
  const bool has_levels = args.type == LossType::kQuantile;
  require(levels.has_value() == has_levels, "the quantile loss takes levels, and no other does");
  args.prediction = context.read_floats(prediction, "prediction", prediction.sizes());
  args.target =
      context.read_tensor(target, "target",
                          {args.row_count, args.type == LossType::kCrossEntropy ? 1 : args.width,
                           has_levels ? 1 : args.inner_size},
                          target.scalar_type());
  args.weights = context.read_floats(weights, "weights", {args.row_count});
  args.levels = context.read_floats(levels, "levels", {args.inner_size});
  args.loss_count = losses.numel();
  args.losses = static_cast<float*>(
      context.get_mutable_data(losses, "losses", {args.loss_count}, ScalarType::Float));
  args.loss_index = static_cast<const int64_t*>(
      context.read_tensor(loss_index, "loss_index", {1}, ScalarType::Long));
  args.arrival_count = static_cast<int64_t*>(
      context.get_mutable_data(arrival_count, "arrival_count", {1}, ScalarType::Long));
  Tensor grad = context.allocate_result(args.grad, prediction.sizes());
  get_active_kernels().loss_forward_backward(args, context);
  return grad;
}

}  // namespace

DE_REGISTER_OP(loss_forward_backward,
               "(Tensor prediction, Tensor target, Tensor? weights, Tensor? levels, int loss_type,"
               " Tensor(a!) losses, Tensor loss_index, Tensor(b!) arrival_count) -> Tensor")

}  // namespace deepembed::ops
