// Each task accumulates private column sums and weight gradients, which are added in task order.
#include <utility>

#include "cpu/entry_points.h"
#include "cpu/head_plan.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

class BackwardPass {
 public:
  BackwardPass(const HeadBackward& args, Context& context)
      : args_(args),
        plan_(args, context),
        grads_stride_(get_scratch_stride(get_max_block_width())),
        grads_(context.allocate_scratch<float>(plan_.block_count ? args.row_count * grads_stride_
                                                                 : 0)),
        means_(context.allocate_scratch<float>(2 * plan_.stride)),
        grad_linear_(context, plan_.task_count, plan_.block_rows * plan_.stride),
        derivatives_(context, plan_.task_count,
                     has_activation() ? plan_.block_rows * plan_.stride : 0),
        sums_(context, plan_.task_count, kSumCount * plan_.stride),
        grad_weights_(context, plan_.task_count, plan_.task_count > 1 ? get_max_weight_size() : 0) {
    for (int64_t block = 0; block < plan_.block_count; ++block) {
      const HeadNorm& norm = args.blocks[block].norm;
      if (!norm.gamma) continue;
      const int64_t width = plan_.get_linear(block).output_width;
      copy_padded(plan_.get_norm_coefficients(block).mean, norm.mean, width);
      copy_padded(plan_.get_norm_coefficients(block).inverse_deviation, norm.inverse_deviation,
                  width);
      plan_.finish_norm_coefficients(block);
    }
  }

  void run(Context& context) const {
    const int64_t first_stage = plan_.get_linear(0).weight || args_.grad_input ? 0 : 1;
    for (int64_t stage = plan_.block_count; stage >= first_stage; --stage) {
      run_tasks(context, plan_.task_count, [&](int64_t task) {
        std::fill_n(sums_[task], kSumCount * plan_.stride, 0.0f);
        plan_.for_each_row_block(
            task, [&](Range rows, bool is_first) { run_row_block(task, stage, rows, is_first); });
        // A convolution's rows add to the gradients of previous rows, so these are final only now.
        if (stage > 0 && plan_.get_linear(stage).tap_count > 1) {
          plan_.for_each_row_block(task,
                                   [&](Range rows, bool) { add_norm_sums(task, stage, rows); });
        }
      });
      finish_stage(context, stage);
    }
  }

 private:
  // Column sums: of this stage's Linear output gradient, and for the BatchNorm that precedes it.
  enum { kBias, kBeta, kGamma, kSumCount };
  float* get_sums(int64_t task, int sum_index) const {
    return sums_[task] + sum_index * plan_.stride;
  }

  bool has_activation() const {
    return std::ranges::any_of(
        args_.blocks, [](const HeadBlock& block) { return !block.activation.is_identity(); });
  }

  int64_t get_max_block_width() const {
    int64_t width = 0;
    for (const HeadBlock& block : args_.blocks) width = std::max(width, block.linear.output_width);
    return width;
  }

  int64_t get_max_weight_size() const {
    int64_t size = 0;
    for (int64_t stage = 0; stage <= plan_.block_count; ++stage) {
      const HeadLinear& linear = plan_.get_linear(stage);
      if (linear.weight) size = std::max(size, linear.input_width * linear.output_width);
    }
    return size;
  }

  const float* get_preactivations(int64_t block, Range rows) const {
    return args_.blocks[block].preactivations +
           rows.begin * get_saved_width(plan_.get_linear(block).output_width);
  }

  // The gradient of the stage's Linear output, in scratch.
  float* compute_linear_grad(int64_t task, int64_t stage, Range rows) const {
    const int64_t width = plan_.get_linear(stage).output_width, stride = plan_.stride;
    float *result = grad_linear_[task], *bias = get_sums(task, kBias);
    for (int64_t row = 0; row < rows.size(); ++row) {
      float* target = result + row * stride;
      if (stage == plan_.block_count) {
        copy_padded(target,
                    static_cast<const float*>(args_.grad_output) + (rows.begin + row) * width,
                    width);
      } else if (!args_.blocks[stage].norm.gamma) {
        copy_padded(target, grads_ + (rows.begin + row) * grads_stride_, width);
      } else {
        const NormCoefficients norm = plan_.get_norm_coefficients(stage);
        const bool is_rectified = args_.blocks[stage].norm.rectifies_input;
        const float* source = get_preactivations(stage, rows) + row * get_saved_width(width);
        const float *grad = grads_ + (rows.begin + row) * grads_stride_, *means = means_;
        for (int64_t column = 0; column < width; column += kLanes) {
          const Vec norm_input = load(source + column);
          const Vec standardized =
              (norm_input - load(norm.mean + column)) * load(norm.inverse_deviation + column);
          const Vec input_grad =
              compute_norm_input_grad(load(grad + column), standardized, load(norm.scale + column),
                                      load(means + column), load(means + stride + column));
          store(target + column, is_rectified ? relu_backward(input_grad, norm_input) : input_grad);
        }
      }
    }
    for (int64_t column = 0; plan_.get_linear(stage).bias && column < width; column += kLanes) {
      const Vec total =
          sum_rows(rows.size(), [&](int64_t row) { return load(result + row * stride + column); });
      store(bias + column, load(bias + column) + total);
    }
    return result;
  }

  void run_row_block(int64_t task, int64_t stage, Range rows, bool is_first) const {
    const HeadLinear& linear = plan_.get_linear(stage);
    const int64_t width = linear.input_width, stride = plan_.stride;
    const float* grad = compute_linear_grad(task, stage, rows);
    const float* preactivations = stage > 0 ? get_preactivations(stage - 1, rows) : nullptr;
    float* derivatives = stage > 0 && !args_.blocks[stage - 1].activation.is_identity()
                             ? derivatives_[task]
                             : nullptr;
    // With so few outputs, a padded copy of the input would cost a large part of the GEMM's time.
    const bool reads_input_directly = stage == 0 && linear.tap_count == 1 && !linear.dropout.seed &&
                                      width % kLanes == 0 && linear.output_width <= 32;
    const auto [input, factors] =
        reads_input_directly
            ? HeadPlan::StageInput{}
            : plan_.build_stage_input(task, stage, rows, preactivations, derivatives);
    if (linear.weight) {
      const MatrixB inputs =
          reads_input_directly
              ? MatrixB::from_panels(static_cast<const float*>(args_.input) + rows.begin * width,
                                     width)
              : MatrixB::from_panels(input, stride);
      plan_.gemm(GemmArgs{linear.output_width,
                          width,
                          rows.size(),
                          {grad, 1, stride},
                          inputs,
                          task == 0 ? linear.grad_weight : grad_weights_[task],
                          width}
                     .accumulate_into_result(!is_first));
    }
    if (stage == 0 && !args_.grad_input) return;

    GemmArgs gemm_args = {rows.size(),
                          width,
                          linear.output_width,
                          {grad, stride},
                          MatrixB::from_rows(linear.weight, width)};
    gemm_args.pads_result = stage > 0;
    gemm_args.result_stride = stage > 0 ? grads_stride_ : linear.get_source_width();
    gemm_args.result = (stage > 0 ? grads_ : static_cast<float*>(args_.grad_input)) +
                       rows.begin * gemm_args.result_stride;
    if (linear.tap_count > 1) return scatter_to_taps(stage, rows, gemm_args, input);
    if (linear.weight) {
      plan_.gemm(gemm_args);
    } else {
      copy_rows(gemm_args.result, gemm_args.result_stride, grad, stride, gemm_args.m,
                stage > 0 ? pad_to_vector(width) : width);
    }
    for (int64_t row = 0; factors && row < rows.size(); ++row) {
      multiply_row(gemm_args.result + row * gemm_args.result_stride, factors + row * width, width);
    }
    for (int64_t row = 0; derivatives && row < rows.size(); ++row) {
      float* target = gemm_args.result + row * gemm_args.result_stride;
      for (int64_t column = 0; column < width; column += kLanes) {
        store(target + column,
              apply_derivative(args_.blocks[stage - 1].activation, load(target + column),
                               load(derivatives + row * stride + column)));
      }
    }
    if (stage > 0) add_norm_sums(task, stage, rows);
  }

  // Runs the GEMM into `buffer`, and adds each tap's columns to the gradient of the row that it
  // read.
  void scatter_to_taps(int64_t stage, Range rows, GemmArgs gemm_args, float* buffer) const {
    const int64_t width = plan_.get_linear(stage).get_source_width(), stride = plan_.stride;
    float* const target = std::exchange(gemm_args.result, buffer);
    const int64_t target_stride = std::exchange(gemm_args.result_stride, stride);
    gemm_args.pads_result = true;
    plan_.gemm(gemm_args);
    plan_.for_each_tap(stage, rows,
                       [&](int64_t row, int64_t column, int64_t lag, bool is_in_sequence) {
                         const float* tap_grad = buffer + row * stride + column;
                         if (lag > 0) {
                           if (is_in_sequence) {
                             add_row(target + (row - lag) * target_stride, tap_grad, width);
                           }
                         } else {
                           stage > 0 ? copy_padded(target + row * target_stride, tap_grad, width)
                                     : copy_row(target + row * target_stride, tap_grad, width);
                         }
                       });
  }

  // Accumulates grad_beta and grad_gamma of the BatchNorm that precedes `stage`, if any.
  void add_norm_sums(int64_t task, int64_t stage, Range rows) const {
    if (!args_.blocks[stage - 1].norm.gamma) return;
    const int64_t width = plan_.get_linear(stage - 1).output_width, stride = grads_stride_;
    const float *grads = grads_ + rows.begin * stride,
                *preactivations = get_preactivations(stage - 1, rows);
    for (int64_t column = 0; column < width; column += kLanes) {
      const NormCoefficients norm = plan_.get_norm_coefficients(stage - 1);
      const Vec mean = load(norm.mean + column);
      const auto load_grad = [&](int64_t row) { return load(grads + row * stride + column); };
      const Vec total = sum_rows(rows.size(), load_grad);
      const Vec weighted_total = sum_rows(rows.size(), [&](int64_t row) {
        return load_grad(row) *
               (load(preactivations + row * get_saved_width(width) + column) - mean);
      });
      float *beta = get_sums(task, kBeta) + column, *gamma = get_sums(task, kGamma) + column;
      store(beta, load(beta) + total);
      store(gamma, load(gamma) + weighted_total * load(norm.inverse_deviation + column));
    }
  }

  void finish_stage(Context& context, int64_t stage) const {
    const HeadLinear& linear = plan_.get_linear(stage);
    const int64_t size = linear.weight ? linear.input_width * linear.output_width : 0;
    const int64_t stride = plan_.stride;
    if (args_.row_count == 0) std::fill_n(linear.grad_weight, size, 0.0f);
    run_ranges(context, size, plan_.task_count - 1, [&](Range range) {
      for (int64_t task = 1; task < plan_.task_count; ++task) {
        add_row(linear.grad_weight + range.begin, grad_weights_[task] + range.begin, range.size());
      }
    });
    for (int64_t task = 1; task < plan_.task_count; ++task) {
      add_row(sums_[0], sums_[task], kSumCount * stride);
    }
    if (linear.bias) {
      const float factor = args_.get_bias_grad_factor(stage), *sums = get_sums(0, kBias);
      for (int64_t column = 0; column < linear.output_width; ++column) {
        linear.grad_bias[column] = sums[column] * factor;
      }
    }
    if (stage == 0 || !args_.blocks[stage - 1].norm.gamma) return;
    const HeadNorm& norm = args_.blocks[stage - 1].norm;
    copy_row(norm.grad_beta, get_sums(0, kBeta), linear.get_source_width());
    copy_row(norm.grad_gamma, get_sums(0, kGamma), linear.get_source_width());
    for (int64_t column = 0; column < 2 * stride; ++column) {
      means_[column] = norm.uses_batch ? get_sums(0, kBeta)[column] / args_.row_count : 0;
    }
  }

  const HeadBackward& args_;
  const HeadPlan plan_;
  const int64_t grads_stride_;
  float* const grads_;  // [row_count, grads_stride_]: of the current block's activation input
  float* const means_;  // [2, stride]: grad_beta and grad_gamma divided by row_count
  const TaskScratch grad_linear_, derivatives_, sums_, grad_weights_;
};

}  // namespace

void head_backward(const HeadBackward& args, Context& context) {
  BackwardPass(args, context).run(context);
}

}  // namespace deepembed::DEEPEMBED_ISA
