#include "ops/op_context.h"
#include "ops/registration.h"

namespace deepembed::ops {
namespace {

void read_pair(FoldedPair& pair, OpContext& context, const Tensor& inner_weight,
               const Tensor& inner_bias, const Tensor& outer_weight) {
  require_rank(inner_weight, "inner_weight", 2);
  require_rank(outer_weight, "outer_weight", 2);
  require(inner_weight.numel() > 0 && outer_weight.numel() > 0,
          "inner_weight and outer_weight must not be empty");
  pair.input_width = inner_weight.size(1);
  pair.middle_width = inner_weight.size(0);
  pair.output_width = outer_weight.size(0);
  pair.inner_weight = context.read_floats(inner_weight, "inner_weight", inner_weight.sizes());
  pair.inner_bias = context.read_floats(inner_bias, "inner_bias", {pair.middle_width});
  pair.outer_weight =
      context.read_floats(outer_weight, "outer_weight", {pair.output_width, pair.middle_width});
}

std::tuple<Tensor, Tensor> fold_forward(const Tensor& inner_weight, const Tensor& inner_bias,
                                        const Tensor& outer_weight,
                                        const OptionalTensor& outer_bias) {
  OpContext context(inner_weight);
  FoldForward args{};
  read_pair(args, context, inner_weight, inner_bias, outer_weight);
  args.outer_bias = context.read_floats(outer_bias, "outer_bias", {args.output_width});
  std::tuple results{context.allocate_result(args.weight, {args.output_width, args.input_width}),
                     context.allocate_result(args.bias, {args.output_width})};
  get_active_kernels().fold_forward(args, context);
  return results;
}

std::tuple<Tensor, Tensor, Tensor> fold_backward(const Tensor& grad_weight, const Tensor& grad_bias,
                                                 const Tensor& inner_weight,
                                                 const Tensor& inner_bias,
                                                 const Tensor& outer_weight) {
  OpContext context(inner_weight);
  FoldBackward args{};
  read_pair(args, context, inner_weight, inner_bias, outer_weight);
  args.grad_weight =
      context.read_floats(grad_weight, "grad_weight", {args.output_width, args.input_width});
  args.grad_bias = context.read_floats(grad_bias, "grad_bias", {args.output_width});
  std::tuple results{context.allocate_result(args.grad_inner_weight, inner_weight.sizes()),
                     context.allocate_result(args.grad_inner_bias, inner_bias.sizes()),
                     context.allocate_result(args.grad_outer_weight, outer_weight.sizes())};
  get_active_kernels().fold_backward(args, context);
  return results;
}

}  // namespace

DE_REGISTER_OP(fold_forward,
               "(Tensor inner_weight, Tensor inner_bias, Tensor outer_weight, Tensor? outer_bias)"
               " -> (Tensor, Tensor)")
DE_REGISTER_OP(fold_backward,
               "(Tensor grad_weight, Tensor grad_bias, Tensor inner_weight, Tensor inner_bias,"
               " Tensor outer_weight) -> (Tensor, Tensor, Tensor)")

}  // namespace deepembed::ops
