// What both passes of the head share.
//
// Each task takes whole sequences, and processes their rows in blocks that stay in cache. Threads
// synchronize only where BatchNorm needs a sum over the batch. A "stage" is one Linear with the
// BatchNorm, activation and dropout before it. A block's output is never stored: each stage
// recomputes its input from the previous block's preactivations.
#pragma once

#include "core/batch_norm.h"
#include "cpu/activations.h"
#include "cpu/dropout.h"
#include "cpu/gemm.h"
#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {

// Four independent sums have less rounding error than one, and hide the latency of addition.
template <class Term>
DE_INLINE Vec sum_rows(int64_t row_count, Term&& compute_term) {
  Vec sums[4] = {};
  int64_t row = 0;
  for (; row + 4 <= row_count; row += 4) {
    for (int index = 0; index < 4; ++index) sums[index] += compute_term(row + index);
  }
  for (; row < row_count; ++row) sums[0] += compute_term(row);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// output = (input - mean) * scale + beta. Every array is padded with zeros.
struct NormCoefficients {
  float *mean, *inverse_deviation, *scale, *beta;
};

class HeadPlan {
 public:
  HeadPlan(const HeadStack& stack, Context& context)
      : block_count(stack.blocks.size()),
        stride(get_scratch_stride(get_max_width(stack))),
        task_count(parallelizes_gemms(stack, context)
                       ? 1
                       : choose_task_count(
                             context, stack.row_count * estimate_row_cycles(stack),
                             stack.row_count / std::max<int64_t>(stack.step_count, kTileRows))),
        block_rows(std::min<int64_t>(kRowBlock, ceil_div(stack.row_count, task_count))),
        stack_(stack),
        context_(context),
        inputs_(context, task_count, block_rows * stride + kLanes),
        factors_(context, task_count, block_rows * stride + kDropoutPadding),
        coefficients_(context.allocate_scratch<float>(block_count * 4 * stride)) {}

  const HeadLinear& get_linear(int64_t stage) const { return stack_.get_linear(stage); }

  void gemm(const GemmArgs& gemm_args) const {
    task_count == 1 ? parallel_gemm(gemm_args, context_) : DEEPEMBED_ISA::gemm(gemm_args);
  }

  NormCoefficients get_norm_coefficients(int64_t block) const {
    float* data = coefficients_ + block * 4 * stride;
    return {data, data + stride, data + 2 * stride, data + 3 * stride};
  }

  // Sets scale and beta, once the mean and the inverse deviation are set.
  void finish_norm_coefficients(int64_t block) const {
    const NormCoefficients coefficients = get_norm_coefficients(block);
    const int64_t width = get_linear(block).output_width;
    copy_padded(coefficients.scale, stack_.blocks[block].norm.gamma, width);
    copy_padded(coefficients.beta, stack_.blocks[block].norm.beta, width);
    for (int64_t column = 0; column < width; ++column) {
      coefficients.scale[column] *= coefficients.inverse_deviation[column];
    }
  }

  template <class Function>
  void for_each_row_block(int64_t task, Function&& function) const {
    const Range sequences =
        Range{0, stack_.row_count / stack_.step_count}.get_chunk(task, task_count);
    const Range rows = {sequences.begin * stack_.step_count, sequences.end * stack_.step_count};
    const int64_t chunk_count = rows.size() ? ceil_div(rows.size(), block_rows) : 0;
    for (int64_t index = 0; index < chunk_count; ++index) {
      function(rows.get_chunk(index, chunk_count), index == 0);
    }
  }

  // Calls function(row, column, lag, is_in_sequence) for each tap of each row. `row` is relative to
  // `rows.begin`, `column` is the tap's first input column, and the tap reads row - lag.
  template <class Function>
  DE_INLINE void for_each_tap(int64_t stage, Range rows, Function&& function) const {
    const int64_t width = get_linear(stage).get_source_width();
    const int64_t dilation = get_linear(stage).dilation;
    const int64_t max_lag = (get_linear(stage).tap_count - 1) * dilation;
    const int64_t step_count = stack_.step_count;
    for (int64_t row = 0, step = rows.begin % step_count; row < rows.size(); ++row) {
      for (int64_t lag = max_lag, column = 0; lag >= 0; lag -= dilation, column += width) {
        function(row, column, lag, lag <= step);
      }
      if (++step == step_count) step = 0;
    }
  }

  struct StageInput {
    float* data;           // [row_count, stride]
    const float* factors;  // [row_count, input_width] of the dropout that was applied, or null
  };

  // `preactivations` are these rows of the previous block's, and are unused by stage 0. Unless
  // `derivatives` is null, it receives those of that block's activation, as [row_count, stride].
  StageInput build_stage_input(int64_t task, int64_t stage, Range rows, const float* preactivations,
                               float* derivatives = nullptr) const {
    const HeadLinear& linear = get_linear(stage);
    const int64_t width = linear.get_source_width();
    const HeadBlock* block = stage > 0 ? &stack_.blocks[stage - 1] : nullptr;
    const bool has_norm = block && block->norm.gamma;
    const NormCoefficients norm = has_norm ? get_norm_coefficients(stage - 1) : NormCoefficients{};
    const float* sources =
        block ? preactivations : static_cast<const float*>(stack_.input) + rows.begin * width;
    const int64_t source_stride = block ? get_saved_width(width) : width;
    StageInput input = {inputs_[task], nullptr};
    for_each_tap(stage, rows, [&](int64_t row, int64_t column, int64_t lag, bool is_in_sequence) {
      float* target = input.data + row * stride + column;
      if (!is_in_sequence) return copy_padded(target, nullptr, width);
      const float* source = sources + (row - lag) * source_stride;
      if (!has_norm) return copy_padded(target, source, width);
      for (int64_t offset = 0; offset < width; offset += kLanes) {
        store(target + offset,
              (load(source + offset) - load(norm.mean + offset)) * load(norm.scale + offset) +
                  load(norm.beta + offset));
      }
    });
    if (block) {
      apply_activation(block->activation, input.data, derivatives, rows.size(), width, stride);
    }
    if (linear.dropout.seed) {
      input.factors = draw_dropout_factors(linear.dropout, stage, rows.begin * width,
                                           rows.size() * width, factors_[task]);
      for (int64_t row = 0; row < rows.size(); ++row) {
        multiply_row(input.data + row * stride, input.factors + row * width, width);
      }
    }
    return input;
  }

  const int64_t block_count;  // the number of blocks, which is also the last stage's index
  const int64_t stride;       // of scratch rows, wide enough for any stage
  const int64_t task_count, block_rows;

 private:
  static int64_t get_max_width(const HeadStack& stack) {
    int64_t width = std::max(stack.last.input_width, stack.last.output_width);
    for (const HeadBlock& block : stack.blocks) width = std::max(width, block.linear.input_width);
    return width;
  }

  // With few rows relative to the width, reading all weights and reducing their gradients would
  // dominate each task's time. A single task then runs each GEMM in parallel instead.
  static bool parallelizes_gemms(const HeadStack& stack, const Context& context) {
    return stack.row_count * 10 < get_max_width(stack) * context.get_thread_count();
  }

  static int64_t estimate_row_cycles(const HeadStack& stack) {
    const auto estimate_cycles = [](const HeadLinear& linear) {
      return linear.input_width * (pad_to_vector(linear.output_width) / kLanes + 2);
    };
    int64_t total = estimate_cycles(stack.last);
    for (const HeadBlock& block : stack.blocks) total += estimate_cycles(block.linear);
    return total / (stack.blocks.size() + 1);
  }

  const HeadStack& stack_;
  Context& context_;
  const TaskScratch inputs_, factors_;
  float* const coefficients_;
};

}  // namespace deepembed::DEEPEMBED_ISA
