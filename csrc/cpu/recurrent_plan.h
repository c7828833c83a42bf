// How both passes of a recurrent layer divide their work.
//
// Rows are independent, so a thread runs a tile of rows through the whole sequence with no barrier
// between steps. Rows are sorted longest first, so the active rows at a step are a prefix of their
// tile. GEMMs that do not feed the recurrence run once for a chunk of steps. A `step` counts a
// row's iterations, and a `time` is the corresponding index in the tensors.
#pragma once

#include "core/recurrent.h"
#include "cpu/gemm.h"
#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {

// Maps the columns of the preactivations to the rows of torch's weights.
class GateLayout {
 public:
  explicit GateLayout(const RecurrentLayer& layer)
      : unit_count(pad_to_vector(layer.hidden_size)),
        weight_gate_count(count_weight_gates(layer.cell)),
        layer_(layer) {}

  // The row of weight_ih or weight_hh that feeds `column`, or -1 for a padding column.
  int64_t get_weight_row(int64_t column, bool is_input_side) const {
    const int64_t gate = column / unit_count, unit = column % unit_count;
    const int64_t weight_gate = is_input_side ? get_input_weight_gate(layer_.cell, gate) : gate;
    return unit < layer_.hidden_size ? weight_gate * layer_.hidden_size + unit : -1;
  }
  VectorSource get_weight_rows(bool is_input_side) const {
    return [this, is_input_side](int64_t column) -> const float* {
      const int64_t row = get_weight_row(column, is_input_side);
      if (row < 0) return nullptr;
      return is_input_side ? layer_.weight_ih + row * layer_.input_size
                           : layer_.weight_hh + row * layer_.hidden_size;
    };
  }
  int64_t get_first_hidden_column() const { return (kGateCount - weight_gate_count) * unit_count; }

  const int64_t unit_count;  // the hidden size, padded to whole vectors
  const int64_t weight_gate_count;

 protected:
  const RecurrentLayer& layer_;
};

class RecurrentPlan : public GateLayout {
 public:
  RecurrentPlan(const RecurrentLayer& layer, Context& context)
      : GateLayout(layer),
        record_size(kSavedPerUnit * unit_count),
        gates_stride(get_scratch_stride(kGateCount * unit_count)),
        order_(context.allocate_scratch<Row>(layer.batch_size)) {
    for (int64_t row = 0; row < layer.batch_size; ++row) {
      const int64_t length = layer.lengths ? layer.lengths[row] : layer.step_count;
      if (length < 0 || length > layer.step_count) {
        throw make_length_error(row, length, layer.step_count);
      }
      order_[row] = {row, length};
    }
    if (layer.lengths) {
      std::stable_sort(order_, order_ + layer.batch_size,
                       [](const Row& a, const Row& b) { return a.length > b.length; });
    }
    // Weights that exceed the L2 cache need larger tiles, to amortize each load over more rows.
    const int64_t weight_count =
        weight_gate_count * unit_count * (layer.input_size + layer.hidden_size);
    const bool is_large = weight_count > 48 * 1024;
    task_count = choose_task_count(
        context, layer.step_count * layer.batch_size * (weight_count / kLanes + 4 * unit_count),
        is_large ? layer.batch_size / kTileRows : layer.batch_size);
    gemm_context_ = is_large && task_count == 1 ? &context : nullptr;
    tile_count_ = round_up(ceil_div(layer.batch_size, is_large ? kRowBlock : kRowBlock / 2),
                           layer.lengths ? 2 * task_count : task_count);
    tile_rows = tile_count_ ? ceil_div(layer.batch_size, tile_count_) : 0;
    chunk_rows = std::min<int64_t>(kRowBlock, tile_rows * layer.step_count);
  }

  // Tiles are assigned to tasks in alternating order, which balances the total sequence length.
  template <class Function>
  void for_each_tile(int64_t task, Function&& function) const {
    for (int64_t pass = 0; pass * task_count < tile_count_; ++pass) {
      const int64_t index = pass * task_count + (pass % 2 ? task_count - 1 - task : task);
      const Range tile = Range{0, layer_.batch_size}.get_chunk(index, tile_count_);
      if (tile.size() > 0) function(tile);
    }
  }

  void gemm(GemmArgs gemm_args, Prefetcher& prefetcher) const {
    if (gemm_context_) return parallel_gemm(gemm_args, *gemm_context_);
    gemm_args.prefetcher = &prefetcher;
    DEEPEMBED_ISA::gemm(gemm_args);
  }

  // `sorted_index` is a row's position after sorting by descending length.
  int64_t get_row(int64_t sorted_index) const { return order_[sorted_index].index; }
  int64_t get_length(int64_t sorted_index) const { return order_[sorted_index].length; }
  int64_t get_time(int64_t step, int64_t sorted_index) const {
    return layer_.reverse ? get_length(sorted_index) - 1 - step : step;
  }
  int64_t get_input_offset(int64_t step, int64_t sorted_index) const {
    return layer_.get_input_offset(get_time(step, sorted_index), get_row(sorted_index));
  }
  int64_t get_output_offset(int64_t step, int64_t sorted_index) const {
    return layer_.get_output_offset(get_time(step, sorted_index), get_row(sorted_index));
  }

  int64_t count_active_rows(Range tile, int64_t step) const {
    while (tile.size() > 0 && get_length(tile.end - 1) <= step) --tile.end;
    return tile.size();
  }

  // A saved record holds the activated gates, then c, then h.
  int64_t get_record_offset(int64_t step, int64_t sorted_index) const {
    return (step * layer_.batch_size + sorted_index) * record_size;
  }

  // Queues the memory of `steps`, to be prefetched during `multiply_add_count` multiply-adds.
  void schedule_prefetch(Prefetcher& prefetcher, Range tile, Range steps, const float* saved,
                         const void* output, const void* grad_input,
                         int64_t multiply_add_count) const {
    prefetcher.clear();
    for (int64_t step = std::max<int64_t>(steps.begin, 0); step < steps.end; ++step) {
      const int64_t row_count = count_active_rows(tile, step);
      if (saved && row_count) {
        prefetcher.add_span(saved + get_record_offset(step, tile.begin), row_count * record_size);
      }
      if (!row_count || layer_.lengths) continue;
      if (output) {
        prefetcher.add_span(static_cast<const float*>(output) + get_output_offset(step, tile.begin),
                            row_count * layer_.hidden_size);
      }
      for (const void* inputs : {layer_.input, grad_input}) {
        if (!inputs || layer_.batch_first) continue;
        prefetcher.add_span(static_cast<const float*>(inputs) + get_input_offset(step, tile.begin),
                            row_count * layer_.input_size);
      }
    }
    prefetcher.set_pace(multiply_add_count);
  }

  const int64_t record_size, gates_stride;
  int64_t task_count, tile_rows, chunk_rows;

 private:
  struct Row {
    int64_t index, length;
  };
  Row* order_;
  int64_t tile_count_;
  Context* gemm_context_;  // set if there is one task, which runs each GEMM in parallel
};

}  // namespace deepembed::DEEPEMBED_ISA
