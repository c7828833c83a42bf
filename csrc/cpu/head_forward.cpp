#include "cpu/entry_points.h"
#include "cpu/head_plan.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

// The second pass corrects the first one's rounding, which keeps a constant column's mean exact.
Moments<Vec> compute_column_moments(const float* column, int64_t row_count, int64_t stride) {
  const Vec count = broadcast(row_count);
  Vec mean = {};
  const auto load_deviation = [&](int64_t row) { return load(column + row * stride) - mean; };
  for (int pass = 0; pass < 2; ++pass) mean += sum_rows(row_count, load_deviation) / count;
  return {count, mean, sum_rows(row_count, [&](int64_t row) {
            return load_deviation(row) * load_deviation(row);
          })};
}

class ForwardPass {
 public:
  ForwardPass(const HeadForward& args, Context& context)
      : args_(args),
        plan_(args, context),
        moments_(context, plan_.task_count, 3 * plan_.stride),
        scratch_preactivations_(context, plan_.task_count, plan_.block_rows * plan_.stride) {}

  void run(Context& context) const {
    // Consecutive stages are fused up to the next BatchNorm that needs the batch's moments.
    for (Range stages = {0, 0}; stages.end <= plan_.block_count; stages.begin = stages.end) {
      while (stages.end < plan_.block_count && !uses_batch(stages.end)) set_moments(stages.end++);
      const int64_t last_stage = stages.end++;
      run_tasks(context, plan_.task_count, [&](int64_t task) {
        plan_.for_each_row_block(task, [&](Range rows, bool is_first) {
          for (int64_t stage = stages.begin; stage < stages.end; ++stage) {
            apply_stage(task, stage, rows);
          }
          if (last_stage < plan_.block_count) accumulate_moments(task, last_stage, rows, is_first);
        });
      });
      if (last_stage < plan_.block_count) set_moments(last_stage);
    }
    // torch counts an empty batch too.
    for (const HeadBlock& block : args_.blocks) {
      if (block.norm.uses_batch) ++*block.norm.batches_tracked;
    }
  }

 private:
  bool uses_batch(int64_t block) const { return args_.blocks[block].norm.uses_batch; }

  Moments<Vec>& get_moments(int64_t task, int64_t column) const {
    return reinterpret_cast<Moments<Vec>*>(moments_[task])[column / kLanes];
  }

  float* get_preactivations(int64_t task, int64_t block, Range rows) const {
    float* saved = args_.blocks[block].preactivations;
    return saved ? saved + rows.begin * get_saved_width(plan_.get_linear(block).output_width)
                 : scratch_preactivations_[task];
  }

  void apply_stage(int64_t task, int64_t stage, Range rows) const {
    const HeadLinear& linear = plan_.get_linear(stage);
    const float* preactivations = stage > 0 ? get_preactivations(task, stage - 1, rows) : nullptr;
    const bool reads_input_directly = stage == 0 && linear.tap_count == 1 && !linear.dropout.seed;
    const MatrixA input =
        reads_input_directly
            ? MatrixA{static_cast<const float*>(args_.input) + rows.begin * linear.input_width,
                      linear.input_width}
            : MatrixA{plan_.build_stage_input(task, stage, rows, preactivations).data,
                      plan_.stride};
    const bool is_last = stage == plan_.block_count;
    const int64_t width = linear.output_width;
    const int64_t output_stride = is_last ? width : get_saved_width(width);
    float* output = is_last ? static_cast<float*>(args_.output) + rows.begin * width
                            : get_preactivations(task, stage, rows);
    if (!linear.weight) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        const float* source = input.data + row * input.stride;
        is_last ? copy_row(output + row * output_stride, source, width)
                : copy_padded(output + row * output_stride, source, width);
      }
      return;
    }
    GemmArgs gemm_args = {rows.size(),
                          width,
                          linear.input_width,
                          input,
                          MatrixB::from_columns(linear.weight, linear.input_width),
                          output,
                          output_stride};
    gemm_args.pads_result = !is_last;
    gemm_args.applies_relu = !is_last && args_.blocks[stage].norm.rectifies_input;
    plan_.gemm(gemm_args.set_addend(linear.bias));
  }

  void accumulate_moments(int64_t task, int64_t block, Range rows, bool is_first) const {
    const int64_t width = plan_.get_linear(block).output_width;
    for (int64_t column = 0; column < width; column += kLanes) {
      Moments<Vec>& total = get_moments(task, column);
      if (is_first) total = Moments<Vec>{};
      total.merge(compute_column_moments(get_preactivations(task, block, rows) + column,
                                         rows.size(), get_saved_width(width)));
    }
  }

  void set_moments(int64_t block) const {
    const HeadNorm& norm = args_.blocks[block].norm;
    if (!norm.gamma) return;
    const NormCoefficients coefficients = plan_.get_norm_coefficients(block);
    const int64_t width = plan_.get_linear(block).output_width;
    const bool has_batch_moments = norm.uses_batch && args_.row_count > 0;
    copy_padded(coefficients.mean, norm.running_mean, width);
    copy_padded(coefficients.inverse_deviation, norm.running_variance, width);
    float* variance = coefficients.inverse_deviation;
    for (int64_t first_column = 0; has_batch_moments && first_column < width;
         first_column += kLanes) {
      Moments<Vec> total = {};
      for (int64_t task = 0; task < plan_.task_count; ++task) {
        total.merge(get_moments(task, first_column));
      }
      store(coefficients.mean + first_column, total.mean);
      store(variance + first_column, total.squared_deviations / total.count);
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, width - first_column); ++lane) {
        update_running_moments(
            norm, first_column + lane,
            {total.count[lane], total.mean[lane], total.squared_deviations[lane]},
            *norm.batches_tracked + 1);
      }
    }
    for (int64_t column = 0; column < width; ++column) {
      coefficients.inverse_deviation[column] =
          compute_inverse_deviation(variance[column], norm.epsilon);
    }
    plan_.finish_norm_coefficients(block);
    if (norm.mean) {
      copy_row(norm.mean, coefficients.mean, width);
      copy_row(norm.inverse_deviation, coefficients.inverse_deviation, width);
    }
  }

  const HeadForward& args_;
  const HeadPlan plan_;
  const TaskScratch moments_;
  const TaskScratch scratch_preactivations_;
};

}  // namespace

void head_forward(const HeadForward& args, Context& context) {
  ForwardPass(args, context).run(context);
}

}  // namespace deepembed::DEEPEMBED_ISA
