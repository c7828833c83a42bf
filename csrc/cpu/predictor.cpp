// Each thread runs blocks of rows through the whole network, using the training kernels.
#include <exception>

#include "cpu/activations.h"
#include "cpu/entry_points.h"
#include "cpu/recurrent_forward.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

// Runs tasks on the calling thread, and owns its scratch.
class LocalContext final : public Context {
 public:
  int64_t get_thread_count() const override { return 1; }
  void run_tasks(int64_t count, const std::function<void(int64_t)>& task) override {
    for (int64_t index = 0; index < count; ++index) task(index);
  }

 private:
  void* allocate(int64_t bytes) override {
    // Aligned manually, because the allocator's aligned path is several times slower.
    size_t capacity = bytes + 63;
    void* memory = blocks_.emplace_back(new char[capacity]).get();
    return std::align(64, bytes, memory, capacity);
  }
  std::vector<std::unique_ptr<char[]>> blocks_;
};

class PackedLinear {
 public:
  PackedLinear(const FrozenLinear& linear, Context& storage)
      : input_width(linear.weight.column_count),
        output_width(linear.weight.row_count),
        weight_(
            pack_columns(storage, input_width, output_width,
                         [&](int64_t row) { return &linear.weight.values[row * input_width]; })),
        bias_(linear.bias.data()) {}

  GemmArgs make_gemm_args(int64_t row_count, MatrixA input, float* output, int64_t stride) const {
    return GemmArgs{row_count, output_width, input_width, input, weight_, output, stride}
        .set_addend(bias_);
  }

  const int64_t input_width, output_width;

 private:
  const MatrixB weight_;
  const float* const bias_;
};

class PackedPredictor final : public Predictor {
 public:
  explicit PackedPredictor(FrozenNetwork network) : network_(std::move(network)) {
    for (Matrix& table : network_.tables) {
      lookup_.tables.push_back(
          {table.values.data(), table.row_count, table.column_count, lookup_.width});
      lookup_.width += table.column_count;
    }
    lookup_.table_count = lookup_.tables.size();
    lookup_.cats_are_int64 = true;
    lookup_.numeric_width = network_.numeric_width;
    lookup_.width += network_.numeric_width;
    step_cycles_ = max_width_ = lookup_.width;

    const auto pack_linear = [&](const FrozenLinear& linear, int64_t& cycles) {
      cycles += linear.weight.values.size() / kLanes;
      max_width_ = std::max(max_width_, linear.weight.row_count);
      return PackedLinear(linear, storage_);
    };
    if (network_.projection) projection_.emplace(pack_linear(*network_.projection, step_cycles_));
    for (const FrozenRecurrent& frozen : network_.recurrent) {
      RecurrentForward layer = {};
      layer.cell = frozen.cell;
      layer.input_size = frozen.input_side.weight.column_count;
      layer.hidden_size = frozen.hidden_side.weight.column_count;
      layer.weight_ih = frozen.input_side.weight.values.data();
      layer.weight_hh = frozen.hidden_side.weight.values.data();
      layer.bias_ih = frozen.input_side.bias.data();
      layer.bias_hh = frozen.hidden_side.bias.data();
      recurrent_.emplace_back(layer, RecurrentWeights(layer, storage_));
      step_cycles_ +=
          kGateCount * layer.hidden_size * (layer.input_size + layer.hidden_size) / kLanes;
      max_width_ = std::max(max_width_, layer.hidden_size);
    }
    for (const FrozenConvolution& convolution : network_.convolutions) {
      auto& taps = taps_.emplace_back();
      for (const FrozenLinear& tap : convolution.taps) {
        taps.push_back(pack_linear(tap, step_cycles_));
      }
    }
    for (const FrozenLinear& linear : network_.dense) {
      dense_.push_back(pack_linear(linear, row_cycles_));
    }
  }

  void predict(const PredictorRequest& request, ThreadPool& pool) const override {
    const int64_t cycles = request.row_count * (request.step_count * step_cycles_ + row_cycles_);
    const int64_t task_count = choose_task_count(pool, cycles, request.row_count);
    // Small enough that a block's activations stay in the L2 cache.
    const int64_t block_rows =
        std::clamp<int64_t>(32768 / (request.step_count * max_width_), 2 * kTileRows, kRowBlock);
    std::vector<std::exception_ptr> errors(task_count);
    run_tasks(pool, task_count, [&](int64_t task) {
      const Range rows = Range{0, request.row_count}.get_chunk(task, task_count);
      const int64_t block_count = ceil_div(rows.size(), block_rows);
      try {
        for (int64_t block = 0; block < block_count; ++block) {
          run_block(request, rows.get_chunk(block, block_count));
        }
      } catch (...) {
        errors[task] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  }

 private:
  // Each stage reads `values`, writes `next_values`, and then swaps the two.
  struct Block {
    int64_t row_count, step_count;
    float *values, *next_values;
    void swap_buffers() { std::swap(values, next_values); }
  };

  void run_block(const PredictorRequest& request, Range rows) const {
    LocalContext context;
    const int64_t size = rows.size() * (request.step_count + 1) * get_scratch_stride(max_width_);
    const TaskScratch first_buffer(context, 1, size), second_buffer(context, 1, size);
    Block block = {rows.size(), request.step_count, first_buffer[0], second_buffer[0]};

    EmbeddingForward lookup = lookup_;
    lookup.row_count = block.row_count * block.step_count;
    lookup.cats = request.cats + rows.begin * block.step_count * lookup.table_count;
    lookup.nums = request.nums + rows.begin * block.step_count * lookup.numeric_width;
    lookup.output = block.values;
    embedding_forward(lookup, context);
    if (projection_) {
      gemm(projection_->make_gemm_args(lookup.row_count, {block.values, lookup.width},
                                       block.next_values, projection_->output_width));
      block.swap_buffers();
    }
    run_recurrent(block, request.lengths ? request.lengths + rows.begin : nullptr, context);
    run_convolutions(block);

    int64_t stride = dense_[0].input_width;
    for (size_t index = 0; index < dense_.size(); ++index) {
      const PackedLinear& linear = dense_[index];
      const bool is_last = index + 1 == dense_.size();
      const Activation activation = is_last ? Activation{} : network_.activations[index];
      GemmArgs gemm_args = linear.make_gemm_args(
          block.row_count, {block.values, stride},
          is_last ? request.output + rows.begin * linear.output_width : block.next_values,
          is_last ? linear.output_width : get_scratch_stride(linear.output_width));
      gemm_args.applies_relu = activation.type == ActivationType::kRelu;
      gemm(gemm_args);
      stride = gemm_args.result_stride;
      if (!gemm_args.applies_relu) {
        apply_activation(activation, gemm_args.result, nullptr, block.row_count,
                         linear.output_width, stride);
      }
      block.swap_buffers();
    }
  }

  void run_recurrent(Block& block, const int64_t* lengths, Context& context) const {
    for (size_t index = 0; index < recurrent_.size(); ++index) {
      RecurrentForward layer = recurrent_[index].first;
      const bool is_last = index + 1 == recurrent_.size();
      const TaskScratch states(context, 1, 2 * block.row_count * layer.hidden_size);
      layer.step_count = block.step_count;
      layer.batch_size = block.row_count;
      layer.batch_first = index == 0;
      layer.input = block.values;
      layer.lengths = lengths;
      layer.output = is_last ? nullptr : block.next_values;
      layer.c_n = states[0];
      layer.h_n = is_last ? block.next_values : states[0] + block.row_count * layer.hidden_size;
      run_recurrent_layer(layer, recurrent_[index].second, context);
      block.swap_buffers();
    }
  }

  void run_convolutions(Block& block) const {
    if (taps_.empty()) return;
    const int64_t width = taps_[0][0].output_width, sequence_size = block.step_count * width;
    for (size_t index = 0; index < taps_.size(); ++index, block.swap_buffers()) {
      const FrozenConvolution& convolution = network_.convolutions[index];
      for (int64_t row = 0; row < block.row_count; ++row) {
        float* output = block.next_values + row * sequence_size;
        int64_t lag = 0;
        for (const PackedLinear& tap : taps_[index]) {
          if (lag >= block.step_count) break;
          GemmArgs gemm_args = tap.make_gemm_args(block.step_count - lag,
                                                  {block.values + row * sequence_size, width},
                                                  output + lag * width, width);
          gemm(lag ? gemm_args.accumulate_into_result() : gemm_args);
          lag += convolution.dilation;
        }
        for (float* step = output; step < output + sequence_size; step += width) {
          for (int64_t column = 0; column < width; ++column) {
            step[column] =
                relu(step[column]) * convolution.scale[column] + convolution.shift[column];
          }
        }
      }
    }
    for (int64_t row = 0; row < block.row_count; ++row) {
      const float* sequence_values = block.values + row * sequence_size;
      float* mean = std::copy_n(sequence_values + sequence_size - width, width,
                                block.next_values + 2 * row * width);
      std::fill_n(mean, width, 0.0f);
      for (int64_t step = 0; step < block.step_count; ++step) {
        add_row(mean, sequence_values + step * width, width);
      }
      for (int64_t column = 0; column < width; ++column) mean[column] /= block.step_count;
    }
    block.swap_buffers();
  }

  FrozenNetwork network_;
  LocalContext storage_;  // of the packed weights
  EmbeddingForward lookup_ = {};
  std::optional<PackedLinear> projection_;
  std::vector<std::pair<RecurrentForward, RecurrentWeights>> recurrent_;
  std::vector<std::vector<PackedLinear>> taps_;
  std::vector<PackedLinear> dense_;
  int64_t max_width_, step_cycles_, row_cycles_ = 0;
};

}  // namespace

std::unique_ptr<Predictor> freeze(FrozenNetwork network) {
  return std::make_unique<PackedPredictor>(std::move(network));
}

}  // namespace deepembed::DEEPEMBED_ISA
