// The forward pass of the FMA kernels. If the weights fit in registers and shared memory, one
// launch runs the whole sequence: a block takes four rows, keeps c in registers, and has one
// barrier per step. A narrow input is projected in that kernel, and a wide one beforehand in a
// single GEMM. Larger layers launch a GEMM and a cell kernel per step.
#include <optional>

#include "cuda/entry_points.h"
#include "cuda/recurrent_common.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kMaxResidentInputs = 64;

struct Preactivations {
  float gates[kGateCount];

  DE_DEVICE void add(const Preactivations& other) {
#pragma unroll
    for (int gate = 0; gate < kGateCount; ++gate) gates[gate] += other.gates[gate];
  }
};

struct PrefetchedInput {
  Preactivations projected;
  uint32_t input;  // as bits
};

// One unit's entries of a row of gates in torch's order, such as a bias. Null is zero.
template <class Cell>
DE_DEVICE Preactivations load_gates(const float* gate_rows, int64_t row, const StateIndex& index,
                                    bool is_input_side) {
  const int64_t hidden_size = index.layer.hidden_size;
  Preactivations preactivations = {};
#pragma unroll
  for (int gate = 0; gate < kGateCount; ++gate) {
    const int weight_gate = get_weight_gate(Cell::kType, gate, is_input_side);
    if (gate_rows && weight_gate >= 0 && index.is_valid()) {
      preactivations.gates[gate] =
          gate_rows[(row * Cell::kWeightGateCount + weight_gate) * hidden_size + index.unit];
    }
  }
  return preactivations;
}

template <class Cell>
DE_DEVICE Preactivations load_biases(const RecurrentForward& args, const StateIndex& index) {
  Preactivations preactivations = load_gates<Cell>(args.bias_ih, 0, index, true);
  preactivations.add(load_gates<Cell>(args.bias_hh, 0, index, false));
  return preactivations;
}

template <class Cell>
DE_DEVICE void advance_cell(const RecurrentForward& args, const StateIndex& index, int step,
                            Preactivations preactivations, float& c, float& h) {
  Cell::activate_gates(preactivations.gates);
  if (args.saved) {
    float* record = args.saved + index.get_position(step) * get_record_size(args);
    reinterpret_cast<float4*>(record)[index.unit] =
        make_float4(preactivations.gates[0], preactivations.gates[1], preactivations.gates[2],
                    preactivations.gates[3]);
    record[get_previous_c_offset(args) + index.unit] = c;
    record[get_previous_h_offset(args) + index.unit] = h;
  }
  c = Cell::compute_c(preactivations.gates, c);
  h = Cell::compute_h(preactivations.gates, c);
  if (args.output) store(args.output, args.storage, index.get_output_offset(step), h);
}

// The weight gradient's GEMM reads the previous h at every position.
DE_DEVICE void clear_padding(const RecurrentForward& args, const StateIndex& index, int step) {
  if (args.output) store(args.output, args.storage, index.get_output_offset(step), 0);
  if (args.saved) {
    args.saved[index.get_position(step) * get_record_size(args) + get_previous_h_offset(args) +
               index.unit] = 0;
  }
}

// The operands are h, then the input unless `projected` already holds its projection.
template <class Cell, bool kIsProjected>
__global__ void __launch_bounds__(kBlockRows* kMaxResidentUnits)
    recurrent_forward_kernel(const __grid_constant__ RecurrentForward args, const float* projected,
                             DataErrors* errors) {
  const int hidden_size = args.hidden_size, input_size = kIsProjected ? 0 : args.input_size;
  const int unit = threadIdx.x / kBlockRows, row = threadIdx.x % kBlockRows;
  ResidentWeights<4> weights(hidden_size + input_size, [&](int k, int gate) {
    const int weight_gate = get_weight_gate(Cell::kType, gate, k >= hidden_size);
    if (weight_gate < 0 || unit >= hidden_size) return 0.0f;
    return k < hidden_size
               ? args.weight_hh[(weight_gate * hidden_size + unit) * hidden_size + k]
               : args.weight_ih[(weight_gate * hidden_size + unit) * input_size + k - hidden_size];
  });
  for (int64_t tile = blockIdx.x; tile * kBlockRows < args.batch_size; tile += gridDim.x) {
    const StateIndex index = get_resident_state_index(args, tile, errors);
    const int step_count = get_max_length_in_block(index.length);
    const Preactivations bias = load_biases<Cell>(args, index);
    float c = index.read_state(args.c0), h = index.read_state(args.h0);
    // Each step's input is fetched a step early, to hide its latency.
    const auto prefetch_input = [&](int step) {
      PrefetchedInput prefetched = {};
      if (kIsProjected && step < index.length) {
        prefetched.projected = load_gates<Cell>(projected, index.get_position(step), index, true);
      } else if (unit < input_size && step < index.length) {
        prefetched.input =
            load_bits(args.input, args.storage, index.get_position(step) * input_size + unit);
      }
      return prefetched;
    };
    PrefetchedInput next = prefetch_input(0);
    for (int step = 0; step < step_count; ++step) {
      const PrefetchedInput current = next;
      if (unit < hidden_size) weights.set_operand(unit, row, h);
      if (unit < input_size) {
        weights.set_operand(hidden_size + unit, row, widen_to_float(current.input, args.storage));
      }
      next = prefetch_input(step + 1);
      Preactivations preactivations;
      weights.multiply_operands(
          preactivations.gates,
          Cell::kWeightGateCount < kGateCount && !kIsProjected ? hidden_size : 0);
      if (kIsProjected) preactivations.add(current.projected);
      preactivations.add(bias);
      if (index.is_active_at(step)) advance_cell<Cell>(args, index, step, preactivations, c, h);
    }
    if (!index.is_valid()) continue;
    args.c_n[index.get_state_offset()] = c;
    args.h_n[index.get_state_offset()] = h;
    for (int step = index.length; step < args.step_count; ++step) clear_padding(args, index, step);
  }
}

// The state is stored in c_n and h_n between launches.
template <class Cell>
__global__ void recurrent_forward_step_kernel(const __grid_constant__ RecurrentForward args,
                                              const float* projected,
                                              const float* hidden_projection, int step,
                                              DataErrors* errors) {
  const StateIndex index = get_flat_state_index(args, errors);
  if (!index.is_valid()) return;
  float c = index.read_state(step ? args.c_n : args.c0);
  float h = index.read_state(step ? args.h_n : args.h0);
  if (index.is_active_at(step)) {
    Preactivations preactivations =
        load_gates<Cell>(projected, index.get_position(step), index, true);
    preactivations.add(load_gates<Cell>(hidden_projection, index.row, index, false));
    preactivations.add(load_biases<Cell>(args, index));
    advance_cell<Cell>(args, index, step, preactivations, c, h);
  } else {
    clear_padding(args, index, step);
  }
  args.c_n[index.get_state_offset()] = c;
  args.h_n[index.get_state_offset()] = h;
}

const float* project_input(const RecurrentForward& args, Context& context) {
  const LinearGemms gemms = get_input_gemms(args);
  const float* input =
      convert_to_float32(args.input, args.storage, gemms.row_count * gemms.input_width, context);
  float* projected = context.allocate_scratch<float>(gemms.row_count * gemms.output_width);
  run_gemms({gemms.make_forward(input, projected, gemms.output_width, nullptr)}, context);
  return projected;
}

template <class Cell>
void run_recurrence(const RecurrentForward& args, Context& context) {
  const auto plan_resident_grid = [&](int64_t input_size) -> std::optional<Grid> {
    if (args.hidden_size > kMaxResidentUnits || input_size > kMaxResidentInputs) return {};
    const Grid grid = ResidentWeights<4>::make_grid(
        args.batch_size, count_state_threads(std::max(args.hidden_size, input_size)),
        args.hidden_size + input_size);
    return grid.shared_bytes <= get_device_limits().shared_bytes ? std::optional(grid)
                                                                 : std::nullopt;
  };
  if (const auto grid = plan_resident_grid(args.input_size)) {
    return launch(recurrent_forward_kernel<Cell, false>, *grid, context, args, nullptr,
                  get_data_errors(args, false));
  }
  const float* projected = project_input(args, context);
  if (const auto grid = plan_resident_grid(0)) {
    return launch(recurrent_forward_kernel<Cell, true>, *grid, context, args, projected,
                  get_data_errors(args, false));
  }
  const LinearGemms gemms = get_hidden_gemms(args, args.batch_size);
  float* hidden_projection = context.allocate_scratch<float>(args.batch_size * gemms.output_width);
  for (int step = 0; step < args.step_count; ++step) {
    const float* h = step ? args.h_n : args.h0;
    if (h)
      run_gemms({gemms.make_forward(h, hidden_projection, gemms.output_width, nullptr)}, context);
    launch(recurrent_forward_step_kernel<Cell>,
           make_elementwise_grid(args.batch_size * args.hidden_size), context, args, projected,
           h ? hidden_projection : nullptr, step, get_data_errors(args, false));
  }
}

}  // namespace

void recurrent_forward(const RecurrentForward& args, Context& context) {
  check_steps(args);
  dispatch_cell<DeviceMath>(args.cell,
                            [&](auto cell) { run_recurrence<decltype(cell)>(args, context); });
}

}  // namespace deepembed::cuda
