// Each task accumulates private weight gradients, which are added in task order at the end.
#include "cpu/activations.h"
#include "cpu/entry_points.h"
#include "cpu/recurrent_plan.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

struct StridedRows {
  const float* data;
  int64_t stride;
  const float* operator[](int64_t row) const { return data + row * stride; }
};

// Backpropagates one step: writes the preactivations' gradients to `grad_gates`, and updates
// grad_c.
template <class Cell>
void backpropagate_cells(const RecurrentPlan& plan, int64_t row_count, const float* records,
                         StridedRows previous_c, const float* grad_h, float* grad_c,
                         float* grad_gates) {
  const int64_t unit_count = plan.unit_count, record_size = plan.record_size;
  const int64_t stride = plan.gates_stride;
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t unit = 0; unit < unit_count; unit += kLanes) {
      const float* record = records + row * record_size + unit;
      Vec gates[kGateCount], grads[kGateCount], grad_cell = load(grad_c + row * unit_count + unit);
      for (int gate = 0; gate < kGateCount; ++gate) gates[gate] = load(record + gate * unit_count);
      Cell::compute_gradients(gates, load(previous_c[row] + unit),
                              load(record + kGateCount * unit_count),
                              load(grad_h + row * unit_count + unit), grad_cell, grads);
      store(grad_c + row * unit_count + unit, grad_cell);
      for (int gate = 0; gate < kGateCount; ++gate) {
        store(grad_gates + row * stride + gate * unit_count + unit, grads[gate]);
      }
    }
  }
}

// The gradient of weight_ih or weight_hh and its bias. It is accumulated transposed, so that
// vectors run along the gates however narrow the operand, whose extra column of ones gives the
// bias.
class WeightGradient {
 public:
  WeightGradient(const RecurrentPlan& plan, Context& context, bool is_input_side, int64_t width,
                 float* weight, float* bias)
      : plan_(plan),
        is_input_side_(is_input_side),
        width_(width),
        column_count_(plan.weight_gate_count * plan.unit_count),
        stride_(get_scratch_stride(column_count_)),
        operand_stride_(get_scratch_stride(width + 1)),
        weight_(weight),
        bias_(bias),
        operands_(context, plan.task_count, weight ? plan.chunk_rows * operand_stride_ : 0),
        totals_(context, plan.task_count, weight ? (width + 1) * stride_ : 0) {}

  void clear(int64_t task) const { std::fill_n(totals_[task], (width_ + 1) * stride_, 0.0f); }

  void set_operand(int64_t task, int64_t row, const float* values) const {
    float* target = operands_[task] + row * operand_stride_;
    copy_row(target, values, width_);
    target[width_] = 1;
  }

  void accumulate(int64_t task, int64_t row_count, float* grad_gates,
                  Prefetcher& prefetcher) const {
    plan_.gemm(GemmArgs{width_ + 1,
                        column_count_,
                        row_count,
                        {operands_[task], 1, operand_stride_},
                        MatrixB::from_panels(
                            grad_gates + (is_input_side_ ? 0 : plan_.get_first_hidden_column()),
                            plan_.gates_stride),
                        totals_[task],
                        stride_}
                   .accumulate_into_result(),
               prefetcher);
  }

  void write_result(Context& context, int64_t hidden_size) const {
    constexpr int64_t kChunkSize = 64;
    const int64_t chunk_count = ceil_div(hidden_size, kChunkSize);
    run_ranges(
        context, plan_.weight_gate_count * chunk_count, kChunkSize * width_, [&](Range range) {
          for (int64_t chunk = range.begin; chunk < range.end; ++chunk) {
            const int64_t unit = chunk % chunk_count * kChunkSize;
            const int64_t chunk_size = std::min(kChunkSize, hidden_size - unit);
            const int64_t column = chunk / chunk_count * plan_.unit_count + unit;
            float* total = totals_[0] + column;
            for (int64_t task = 1; task < plan_.task_count; ++task) {
              for (int64_t row = 0; row <= width_; ++row) {
                add_row(total + row * stride_, totals_[task] + column + row * stride_, chunk_size);
              }
            }
            const int64_t first_row = plan_.get_weight_row(column, is_input_side_);
            transpose(total, stride_, width_, chunk_size, weight_ + first_row * width_, width_);
            copy_row(bias_ + first_row, total + width_ * stride_, chunk_size);
          }
        });
  }

 private:
  const RecurrentPlan& plan_;
  const bool is_input_side_;
  const int64_t width_, column_count_, stride_, operand_stride_;
  float *const weight_, *const bias_;
  const TaskScratch operands_, totals_;
};

class BackwardPass {
 public:
  BackwardPass(const RecurrentBackward& args, Context& context)
      : args_(args),
        plan_(args, context),
        column_count_(plan_.weight_gate_count * plan_.unit_count),
        input_stride_(get_scratch_stride(args.input_size)),
        weight_ih_(args.grad_input ? pack_rows(context, column_count_, args.input_size,
                                               plan_.get_weight_rows(true))
                                   : MatrixB{}),
        weight_hh_(
            pack_rows(context, column_count_, args.hidden_size, plan_.get_weight_rows(false))),
        grad_ih_(plan_, context, true, args.input_size, args.grad_weight_ih, args.grad_bias_ih),
        grad_hh_(plan_, context, false, args.hidden_size, args.grad_weight_hh, args.grad_bias_hh),
        grad_gates_(context, plan_.task_count, plan_.chunk_rows * plan_.gates_stride),
        grad_inputs_(context, plan_.task_count, plan_.chunk_rows * input_stride_),
        grad_c_(context, plan_.task_count, plan_.tile_rows * plan_.unit_count),
        grad_h_(context, plan_.task_count, plan_.tile_rows * plan_.unit_count),
        initial_states_(context, plan_.task_count, plan_.tile_rows * 2 * plan_.unit_count) {
    dispatch_cell<VectorMath>(
        args.cell, [&](auto cell) { backpropagate_cells_ = backpropagate_cells<decltype(cell)>; });
  }

  void run(Context& context) const {
    run_tasks(context, plan_.task_count, [&](int64_t task) {
      if (args_.grad_weight_ih) {
        grad_ih_.clear(task);
        grad_hh_.clear(task);
      }
      plan_.for_each_tile(task, [&](Range tile) { run_tile(task, tile); });
    });
    if (args_.grad_weight_ih) {
      grad_ih_.write_result(context, args_.hidden_size);
      grad_hh_.write_result(context, args_.hidden_size);
    }
  }

 private:
  void run_tile(int64_t task, Range tile) const {
    const int64_t hidden_size = args_.hidden_size, unit_count = plan_.unit_count;
    for (int64_t tile_row = 0; tile_row < tile.size(); ++tile_row) {
      const int64_t offset = plan_.get_row(tile.begin + tile_row) * hidden_size;
      const auto copy_state = [&](float* target, const float* state) {
        copy_padded(target, state ? state + offset : nullptr, hidden_size);
      };
      copy_state(grad_c_[task] + tile_row * unit_count, args_.grad_c_n);
      copy_state(grad_h_[task] + tile_row * unit_count, args_.grad_h_n);
      copy_state(initial_states_[task] + 2 * tile_row * unit_count, args_.c0);
      copy_state(initial_states_[task] + (2 * tile_row + 1) * unit_count, args_.h0);
    }
    Prefetcher prefetcher;
    for (Range steps = {0, plan_.get_length(tile.begin)}; steps.end > 0; steps.end = steps.begin) {
      const int64_t chunk_steps = plan_.chunk_rows / plan_.count_active_rows(tile, steps.end - 1);
      plan_.schedule_prefetch(prefetcher, tile,
                              {steps.end - 2 * chunk_steps - 1, steps.end - chunk_steps - 1},
                              args_.saved, args_.grad_output, args_.grad_input,
                              chunk_steps * plan_.count_active_rows(tile, steps.end - 1) *
                                  column_count_ * 2 * (args_.input_size + hidden_size));
      int64_t row_count = 0;
      for (steps.begin = steps.end; steps.begin > 0; --steps.begin) {
        const int64_t active_count = plan_.count_active_rows(tile, steps.begin - 1);
        if (row_count + active_count > plan_.chunk_rows) break;
        run_step(task, {tile.begin, tile.begin + active_count}, steps.begin - 1, row_count,
                 prefetcher);
        row_count += active_count;
      }
      if (args_.grad_input) write_grad_input(task, tile, steps, row_count, prefetcher);
      if (args_.grad_weight_ih) {
        grad_ih_.accumulate(task, row_count, grad_gates_[task], prefetcher);
        grad_hh_.accumulate(task, row_count, grad_gates_[task], prefetcher);
      }
    }
    auto* grad_input = static_cast<float*>(args_.grad_input);
    for (int64_t tile_row = 0; tile_row < tile.size(); ++tile_row) {
      const int64_t row = plan_.get_row(tile.begin + tile_row);
      if (args_.grad_c0) {
        copy_row(args_.grad_c0 + row * hidden_size, grad_c_[task] + tile_row * unit_count,
                 hidden_size);
      }
      if (args_.grad_h0) {
        copy_row(args_.grad_h0 + row * hidden_size, grad_h_[task] + tile_row * unit_count,
                 hidden_size);
      }
      for (int64_t time = plan_.get_length(tile.begin + tile_row);
           grad_input && time < args_.step_count; ++time) {
        std::fill_n(grad_input + args_.get_input_offset(time, row), args_.input_size, 0.0f);
      }
    }
  }

  // Runs one step of `active_rows`, whose entries in the chunk's buffers start at `first_row`.
  void run_step(int64_t task, Range active_rows, int64_t step, int64_t first_row,
                Prefetcher& prefetcher) const {
    const int64_t unit_count = plan_.unit_count, row_count = active_rows.size();
    float *grad_h = grad_h_[task], *grad_gates = grad_gates_[task] + first_row * plan_.gates_stride;
    // Each row holds the previous c, then the previous h.
    const StridedRows previous =
        step == 0 ? StridedRows{initial_states_[task], 2 * unit_count}
                  : StridedRows{args_.saved + plan_.get_record_offset(step - 1, active_rows.begin) +
                                    kGateCount * unit_count,
                                plan_.record_size};
    const auto* grad_output = static_cast<const float*>(args_.grad_output);
    for (int64_t tile_row = 0; grad_output && tile_row < row_count; ++tile_row) {
      add_row(grad_h + tile_row * unit_count,
              grad_output + plan_.get_output_offset(step, active_rows.begin + tile_row),
              args_.hidden_size);
    }
    backpropagate_cells_(plan_, row_count,
                         args_.saved + plan_.get_record_offset(step, active_rows.begin), previous,
                         grad_h, grad_c_[task], grad_gates);
    const auto* input = static_cast<const float*>(args_.input);
    for (int64_t tile_row = 0; args_.grad_weight_ih && tile_row < row_count; ++tile_row) {
      grad_ih_.set_operand(task, first_row + tile_row,
                           input + plan_.get_input_offset(step, active_rows.begin + tile_row));
      grad_hh_.set_operand(task, first_row + tile_row, previous[tile_row] + unit_count);
    }
    if (step == 0 && !args_.grad_h0) return;
    plan_.gemm({row_count,
                unit_count,
                column_count_,
                {grad_gates + plan_.get_first_hidden_column(), plan_.gates_stride},
                weight_hh_,
                grad_h,
                unit_count},
               prefetcher);
  }

  void write_grad_input(int64_t task, Range tile, Range steps, int64_t row_count,
                        Prefetcher& prefetcher) const {
    float* grads = grad_inputs_[task];
    plan_.gemm(
        {row_count,
         args_.input_size <= kMaxNarrowColumns ? args_.input_size : pad_to_vector(args_.input_size),
         column_count_,
         {grad_gates_[task], plan_.gates_stride},
         weight_ih_,
         grads,
         input_stride_},
        prefetcher);
    for (int64_t step = steps.end - 1; step >= steps.begin; --step) {
      const int64_t end = tile.begin + plan_.count_active_rows(tile, step);
      for (int64_t sorted_index = tile.begin; sorted_index < end;
           ++sorted_index, grads += input_stride_) {
        copy_row(static_cast<float*>(args_.grad_input) + plan_.get_input_offset(step, sorted_index),
                 grads, args_.input_size);
      }
    }
  }

  const RecurrentBackward& args_;
  const RecurrentPlan plan_;
  const int64_t column_count_, input_stride_;
  const MatrixB weight_ih_, weight_hh_;
  const WeightGradient grad_ih_, grad_hh_;
  const TaskScratch grad_gates_, grad_inputs_, grad_c_, grad_h_, initial_states_;
  void (*backpropagate_cells_)(const RecurrentPlan&, int64_t, const float*, StridedRows,
                               const float*, float*, float*) = nullptr;
};

}  // namespace

void recurrent_backward(const RecurrentBackward& args, Context& context) {
  BackwardPass(args, context).run(context);
}

}  // namespace deepembed::DEEPEMBED_ISA
