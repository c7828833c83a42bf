// Each pass is a few independent small GEMMs, which share one launch.
#include "cuda/entry_points.h"
#include "cuda/gemm.cuh"

namespace deepembed::cuda {
namespace {

// The outer Linear, applied to `row_count` vectors of the middle width.
LinearGemms get_outer_gemms(const FoldedPair& pair, int64_t row_count) {
  return {row_count, pair.middle_width, pair.output_width, pair.outer_weight};
}

}  // namespace

void fold_forward(const FoldForward& args, Context& context) {
  const GemmArgs weight = {args.output_width,
                           args.input_width,
                           args.middle_width,
                           {args.outer_weight, args.middle_width, 1},
                           {args.inner_weight, 1, args.input_width},
                           args.weight,
                           args.input_width};
  const GemmArgs bias = get_outer_gemms(args, 1).make_forward(args.inner_bias, args.bias,
                                                              args.output_width, args.outer_bias);
  run_gemms({weight, bias}, context);
}

void fold_backward(const FoldBackward& args, Context& context) {
  const GemmArgs inner_weight = {args.middle_width,
                                 args.input_width,
                                 args.output_width,
                                 {args.outer_weight, 1, args.middle_width},
                                 {args.grad_weight, 1, args.input_width},
                                 args.grad_inner_weight,
                                 args.input_width};
  const GemmArgs inner_bias = get_outer_gemms(args, 1).make_input_gradient(
      args.grad_bias, args.output_width, args.grad_inner_bias);
  GemmArgs outer_weight =
      LinearGemms{args.output_width, args.input_width, args.middle_width, args.inner_weight}
          .make_forward(args.grad_weight, args.grad_outer_weight, args.middle_width,
                        args.inner_bias);
  outer_weight.bias_scales = args.grad_bias;
  run_gemms({inner_weight, inner_bias, outer_weight}, context);
}

}  // namespace deepembed::cuda
