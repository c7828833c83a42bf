#include "cpu/entry_points.h"
#include "cpu/gemm.h"
#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {

void fold_forward(const FoldForward& args, Context& context) {
  const int64_t input_width = args.input_width, middle_width = args.middle_width;
  run_ranges(context, args.output_width, middle_width * pad_to_vector(input_width) / kLanes,
             [&](Range rows) {
               const MatrixA outer = {args.outer_weight + rows.begin * middle_width, middle_width};
               gemm({rows.size(), input_width, middle_width, outer,
                     MatrixB::from_rows(args.inner_weight, input_width),
                     args.weight + rows.begin * input_width, input_width});
               gemm(GemmArgs{rows.size(), 1, middle_width, outer,
                             MatrixB::from_rows(args.inner_bias, 1), args.bias + rows.begin, 1}
                        .set_addend(args.outer_bias ? args.outer_bias + rows.begin : nullptr, 1));
             });
}

void fold_backward(const FoldBackward& args, Context& context) {
  const int64_t input_width = args.input_width, middle_width = args.middle_width;
  const int64_t output_width = args.output_width;
  const int64_t task_count = choose_task_count(
      context, 2 * output_width * middle_width * pad_to_vector(input_width) / kLanes,
      std::min(output_width, middle_width));
  run_tasks(context, task_count, [&](int64_t task) {
    Range rows = Range{0, output_width}.get_chunk(task, task_count);
    float* grad_outer = args.grad_outer_weight + rows.begin * middle_width;
    gemm({rows.size(),
          middle_width,
          1,
          {args.grad_bias + rows.begin, 1},
          MatrixB::from_rows(args.inner_bias, middle_width),
          grad_outer,
          middle_width});
    gemm(GemmArgs{rows.size(),
                  middle_width,
                  input_width,
                  {args.grad_weight + rows.begin * input_width, input_width},
                  MatrixB::from_columns(args.inner_weight, input_width),
                  grad_outer,
                  middle_width}
             .accumulate_into_result());

    rows = Range{0, middle_width}.get_chunk(task, task_count);
    const float* outer = args.outer_weight + rows.begin;
    gemm({rows.size(),
          input_width,
          output_width,
          {outer, 1, middle_width},
          MatrixB::from_rows(args.grad_weight, input_width),
          args.grad_inner_weight + rows.begin * input_width,
          input_width});
    gemm({1,
          rows.size(),
          output_width,
          {args.grad_bias, 0},
          MatrixB::from_rows(outer, middle_width),
          args.grad_inner_bias + rows.begin,
          0});
  });
}

}  // namespace deepembed::DEEPEMBED_ISA
