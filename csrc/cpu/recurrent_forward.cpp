#include "cpu/recurrent_forward.h"

#include "cpu/activations.h"
#include "cpu/entry_points.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

// Advances `row_count` rows by one step. Overwrites `preactivations`, and updates c and h in place.
template <class Cell>
void advance_cells(const RecurrentPlan& plan, int64_t row_count, float* preactivations, float* c,
                   float* h, float* records) {
  const int64_t unit_count = plan.unit_count;
  float* activated = records ? records : preactivations;
  const int64_t gates_stride = plan.gates_stride;
  const int64_t stride = records ? plan.record_size : gates_stride;
  // Two loops, because the dependency chain of one would exceed the out-of-order window.
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t unit = 0; unit < unit_count; unit += kLanes) {
      Vec gates[kGateCount];
      for (int gate = 0; gate < kGateCount; ++gate) {
        gates[gate] = load(preactivations + row * gates_stride + gate * unit_count + unit);
      }
      Cell::activate_gates(gates);
      store(c + row * unit_count + unit, Cell::compute_c(gates, load(c + row * unit_count + unit)));
      for (int gate = 0; gate < kGateCount; ++gate) {
        store(activated + row * stride + gate * unit_count + unit, gates[gate]);
      }
    }
  }
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t unit = 0; unit < unit_count; unit += kLanes) {
      float* record = activated + row * stride + unit;
      Vec gates[kGateCount];
      for (int gate = 0; gate < kGateCount; ++gate) gates[gate] = load(record + gate * unit_count);
      const Vec new_c = load(c + row * unit_count + unit), new_h = Cell::compute_h(gates, new_c);
      store(h + row * unit_count + unit, new_h);
      if (records) {
        store(record + kGateCount * unit_count, new_c);
        store(record + (kGateCount + 1) * unit_count, new_h);
      }
    }
  }
}

class ForwardPass {
 public:
  ForwardPass(const RecurrentForward& args, const RecurrentWeights& weights, Context& context)
      : args_(args),
        plan_(args, context),
        column_count_(plan_.weight_gate_count * plan_.unit_count),
        input_stride_(get_scratch_stride(args.input_size)),
        weights_(weights),
        inputs_(context, plan_.task_count, plan_.chunk_rows * input_stride_),
        preactivations_(context, plan_.task_count, plan_.chunk_rows * plan_.gates_stride),
        c_(context, plan_.task_count, plan_.tile_rows * plan_.unit_count),
        h_(context, plan_.task_count, plan_.tile_rows * plan_.unit_count) {
    dispatch_cell<VectorMath>(args.cell,
                              [&](auto cell) { advance_cells_ = advance_cells<decltype(cell)>; });
  }

  void run(Context& context) const {
    run_tasks(context, plan_.task_count, [&](int64_t task) {
      plan_.for_each_tile(task, [&](Range tile) { run_tile(task, tile); });
    });
  }

 private:
  // Projects the inputs from `step` on until the chunk is full, and returns the next step.
  int64_t project_inputs(int64_t task, Range tile, int64_t step, Prefetcher& prefetcher) const {
    int64_t row_count = 0;
    const int64_t first_step = step;
    for (int64_t active_count; (active_count = plan_.count_active_rows(tile, step)) > 0; ++step) {
      if (row_count + active_count > plan_.chunk_rows) break;
      for (int64_t sorted_index = tile.begin; sorted_index < tile.begin + active_count;
           ++sorted_index, ++row_count) {
        copy_row(
            inputs_[task] + row_count * input_stride_,
            static_cast<const float*>(args_.input) + plan_.get_input_offset(step, sorted_index),
            args_.input_size);
        // Gates that the input does not feed.
        copy_row(preactivations_[task] + row_count * plan_.gates_stride + column_count_,
                 weights_.bias + column_count_, plan_.get_first_hidden_column());
      }
    }
    plan_.schedule_prefetch(prefetcher, tile, {step, 2 * step - first_step}, args_.saved,
                            args_.output, nullptr,
                            row_count * column_count_ * (args_.input_size + args_.hidden_size));
    plan_.gemm(GemmArgs{row_count,
                        column_count_,
                        args_.input_size,
                        {inputs_[task], input_stride_},
                        weights_.input_side,
                        preactivations_[task],
                        plan_.gates_stride}
                   .set_addend(weights_.bias),
               prefetcher);
    return step;
  }

  void run_tile(int64_t task, Range tile) const {
    const int64_t hidden_size = args_.hidden_size, unit_count = plan_.unit_count;
    float *c = c_[task], *h = h_[task], *output = static_cast<float*>(args_.output);
    for (int64_t tile_row = 0; tile_row < tile.size(); ++tile_row) {
      const int64_t offset = plan_.get_row(tile.begin + tile_row) * hidden_size;
      copy_padded(c + tile_row * unit_count, args_.c0 ? args_.c0 + offset : nullptr, hidden_size);
      copy_padded(h + tile_row * unit_count, args_.h0 ? args_.h0 + offset : nullptr, hidden_size);
    }
    Prefetcher prefetcher;
    for (int64_t step = 0; step < plan_.get_length(tile.begin);) {
      float* preactivations = preactivations_[task];
      for (const int64_t end = project_inputs(task, tile, step, prefetcher); step < end; ++step) {
        const int64_t row_count = plan_.count_active_rows(tile, step);
        plan_.gemm(GemmArgs{row_count,
                            column_count_,
                            hidden_size,
                            {h, unit_count},
                            weights_.hidden_side,
                            preactivations + plan_.get_first_hidden_column(),
                            plan_.gates_stride}
                       .accumulate_into_result(),
                   prefetcher);
        advance_cells_(
            plan_, row_count, preactivations, c, h,
            args_.saved ? args_.saved + plan_.get_record_offset(step, tile.begin) : nullptr);
        for (int64_t tile_row = 0; output && tile_row < row_count; ++tile_row) {
          copy_row(output + plan_.get_output_offset(step, tile.begin + tile_row),
                   h + tile_row * unit_count, hidden_size);
        }
        preactivations += row_count * plan_.gates_stride;
      }
    }
    for (int64_t tile_row = 0; tile_row < tile.size(); ++tile_row) {
      const int64_t row = plan_.get_row(tile.begin + tile_row);
      copy_row(args_.c_n + row * hidden_size, c + tile_row * unit_count, hidden_size);
      copy_row(args_.h_n + row * hidden_size, h + tile_row * unit_count, hidden_size);
      for (int64_t time = plan_.get_length(tile.begin + tile_row);
           output && time < args_.step_count; ++time) {
        std::fill_n(output + args_.get_output_offset(time, row), hidden_size, 0.0f);
      }
    }
  }

  const RecurrentForward& args_;
  const RecurrentPlan plan_;
  const int64_t column_count_, input_stride_;
  const RecurrentWeights& weights_;
  const TaskScratch inputs_, preactivations_, c_, h_;
  void (*advance_cells_)(const RecurrentPlan&, int64_t, float*, float*, float*, float*) = nullptr;
};

}  // namespace

RecurrentWeights::RecurrentWeights(const RecurrentForward& args, Context& context) {
  const GateLayout layout(args);
  const int64_t column_count = layout.weight_gate_count * layout.unit_count;
  input_side = pack_columns(context, args.input_size, column_count, layout.get_weight_rows(true));
  hidden_side =
      pack_columns(context, args.hidden_size, column_count, layout.get_weight_rows(false));
  bias = context.allocate_scratch<float>(kGateCount * layout.unit_count);
  std::fill_n(bias, kGateCount * layout.unit_count, 0.0f);
  for (int64_t column = 0; column < column_count; column += layout.unit_count) {
    if (args.bias_ih) {
      add_row(bias + column, args.bias_ih + layout.get_weight_row(column, true), args.hidden_size);
    }
    if (args.bias_hh) {
      add_row(bias + layout.get_first_hidden_column() + column,
              args.bias_hh + layout.get_weight_row(column, false), args.hidden_size);
    }
  }
}

void run_recurrent_layer(const RecurrentForward& args, const RecurrentWeights& weights,
                         Context& context) {
  ForwardPass(args, weights, context).run(context);
}

void recurrent_forward(const RecurrentForward& args, Context& context) {
  run_recurrent_layer(args, RecurrentWeights(args, context), context);
}

}  // namespace deepembed::DEEPEMBED_ISA
