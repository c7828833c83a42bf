// The backward pass of the FMA kernels. As in the forward pass, the recurrence runs in one launch
// if the weights can be resident, or else one step per launch. It writes the gradient of every
// gate's preactivation. The gradients of the input and the weights are then GEMMs over all
// positions, which occupy the GPU even for a small batch.
#include "cuda/entry_points.h"
#include "cuda/recurrent_common.cuh"

namespace deepembed::cuda {
namespace {

// Each is [positions, gates * hidden_size] in torch's gate order. In an LSTM they are one array.
struct GateGradients {
  float* input_side;
  float* hidden_side;
};

struct PrefetchedRecord {
  float4 gates;
  float previous_c;
  uint32_t grad_output;  // as bits
};

DE_DEVICE PrefetchedRecord prefetch_record(const RecurrentBackward& args, const StateIndex& index,
                                           int step) {
  if (step < 0 || !index.is_active_at(step)) return {};
  const float* saved_record = args.saved + index.get_position(step) * get_record_size(args);
  return {reinterpret_cast<const float4*>(saved_record)[index.unit],
          saved_record[get_previous_c_offset(args) + index.unit],
          args.grad_output
              ? load_bits(args.grad_output, args.storage, index.get_output_offset(step))
              : 0};
}

template <class Cell>
DE_DEVICE void backpropagate_cell(PrefetchedRecord record, Storage storage, float grad_h,
                                  float& grad_c, float (&grads)[kGateCount]) {
  const float gates[kGateCount] = {record.gates.x, record.gates.y, record.gates.z, record.gates.w};
  Cell::compute_gradients(gates, record.previous_c, Cell::compute_c(gates, record.previous_c),
                          grad_h + widen_to_float(record.grad_output, storage), grad_c, grads);
}

template <class Cell>
DE_DEVICE void store_gate_gradients(GateGradients grad_gates, const StateIndex& index, int step,
                                    const float (&grads)[kGateCount]) {
  const int64_t hidden_size = index.layer.hidden_size;
  const int64_t first =
      index.get_position(step) * Cell::kWeightGateCount * hidden_size + index.unit;
#pragma unroll
  for (int gate = 0; gate < Cell::kWeightGateCount; ++gate) {
    grad_gates.input_side[first + get_input_weight_gate(Cell::kType, gate) * hidden_size] =
        grads[gate];
    if (Cell::kWeightGateCount < kGateCount) {
      grad_gates.hidden_side[first + gate * hidden_size] =
          grads[kGateCount - Cell::kWeightGateCount + gate];
    }
  }
}

// The operands are the gradients of the gates that h feeds, in the order of weight_hh's rows.
template <class Cell>
__global__ void __launch_bounds__(kBlockRows* kMaxResidentUnits)
    recurrent_backward_kernel(const __grid_constant__ RecurrentBackward args,
                              GateGradients grad_gates, DataErrors* errors) {
  const int hidden_size = args.hidden_size, unit = threadIdx.x / kBlockRows;
  const int row = threadIdx.x % kBlockRows;
  ResidentWeights<16> weights(Cell::kWeightGateCount * hidden_size, [&](int k, int output) {
    const int output_unit = unit / 4 * 4 + output;
    return output_unit < hidden_size ? args.weight_hh[k * hidden_size + output_unit] : 0.0f;
  });
  for (int64_t tile = blockIdx.x; tile * kBlockRows < args.batch_size; tile += gridDim.x) {
    const StateIndex index = get_resident_state_index(args, tile, errors);
    float grad_c = index.read_state(args.grad_c_n), grad_h = index.read_state(args.grad_h_n);
    int step = get_max_length_in_block(index.length) - 1;
    // Each step's record is fetched a step early, to hide its latency.
    for (PrefetchedRecord next = prefetch_record(args, index, step); step >= 0; --step) {
      const PrefetchedRecord current = next;
      next = prefetch_record(args, index, step - 1);
      float grads[kGateCount] = {};
      if (index.is_active_at(step)) {
        backpropagate_cell<Cell>(current, args.storage, grad_h, grad_c, grads);
        store_gate_gradients<Cell>(grad_gates, index, step, grads);
      }
#pragma unroll
      for (int gate = 0; gate < Cell::kWeightGateCount; ++gate) {
        if (unit >= hidden_size) break;
        weights.set_operand(gate * hidden_size + unit, row,
                            grads[kGateCount - Cell::kWeightGateCount + gate]);
      }
      float grad_previous_h[1];
      weights.multiply_operands(grad_previous_h);
      if (index.is_active_at(step)) grad_h = grad_previous_h[0];
    }
    if (!index.is_valid()) continue;
    if (args.grad_c0) args.grad_c0[index.get_state_offset()] = grad_c;
    if (args.grad_h0) args.grad_h0[index.get_state_offset()] = grad_h;
    for (step = index.length; step < args.step_count; ++step) {
      store_gate_gradients<Cell>(grad_gates, index, step, {});
    }
  }
}

// The state between the launches of consecutive steps. Each array has batch_size rows.
struct StepState {
  float* grad_c;
  float* grad_hidden_gates;  // [batch_size, gates * hidden_size]: operand A of this step's GEMM
  float* grad_previous_h;    // the result of that GEMM for step + 1
};

// Step -1 only stores the gradients of the initial state.
template <class Cell>
__global__ void recurrent_backward_step_kernel(const __grid_constant__ RecurrentBackward args,
                                               GateGradients grad_gates, StepState state, int step,
                                               DataErrors* errors) {
  const StateIndex index = get_flat_state_index(args, errors);
  if (!index.is_valid()) return;
  const bool has_started = index.is_active_at(step + 1);
  float grad_c = index.read_state(has_started ? state.grad_c : args.grad_c_n);
  const float grad_h = index.read_state(has_started ? state.grad_previous_h : args.grad_h_n);
  if (step < 0) {
    if (args.grad_c0) args.grad_c0[index.get_state_offset()] = grad_c;
    if (args.grad_h0) args.grad_h0[index.get_state_offset()] = grad_h;
    return;
  }
  float grads[kGateCount] = {};
  if (index.is_active_at(step)) {
    backpropagate_cell<Cell>(prefetch_record(args, index, step), args.storage, grad_h, grad_c,
                             grads);
  }
  store_gate_gradients<Cell>(grad_gates, index, step, grads);
  state.grad_c[index.get_state_offset()] = grad_c;
#pragma unroll
  for (int gate = 0; gate < Cell::kWeightGateCount; ++gate) {
    state.grad_hidden_gates[(index.row * Cell::kWeightGateCount + gate) * args.hidden_size +
                            index.unit] = grads[kGateCount - Cell::kWeightGateCount + gate];
  }
}

template <class Cell>
void run_recurrence(const RecurrentBackward& args, GateGradients grad_gates, Context& context) {
  if (args.hidden_size <= kMaxResidentUnits) {
    const Grid grid =
        ResidentWeights<16>::make_grid(args.batch_size, count_state_threads(args.hidden_size),
                                       Cell::kWeightGateCount * args.hidden_size);
    if (grid.shared_bytes <= get_device_limits().shared_bytes) {
      return launch(recurrent_backward_kernel<Cell>, grid, context, args, grad_gates,
                    get_data_errors(args, true));
    }
  }
  const LinearGemms hidden_gemms = get_hidden_gemms(args, args.batch_size);
  const int64_t state_size = args.batch_size * args.hidden_size;
  const StepState state = {context.allocate_scratch<float>(state_size),
                           context.allocate_scratch<float>(Cell::kWeightGateCount * state_size),
                           context.allocate_scratch<float>(state_size)};
  for (int step = args.step_count - 1; step >= -1; --step) {
    launch(recurrent_backward_step_kernel<Cell>, make_elementwise_grid(state_size), context, args,
           grad_gates, state, step, get_data_errors(args, true));
    if (step < 0) break;
    run_gemms({hidden_gemms.make_input_gradient(state.grad_hidden_gates, hidden_gemms.output_width,
                                                state.grad_previous_h)},
              context);
  }
}

}  // namespace

void recurrent_backward(const RecurrentBackward& args, Context& context) {
  check_steps(args);
  check_saved_alignment(args.saved);
  const LinearGemms input_gemms = get_input_gemms(args);
  const int64_t position_count = input_gemms.row_count, gate_row_count = input_gemms.output_width;
  GateGradients grad_gates;
  grad_gates.input_side = grad_gates.hidden_side =
      context.allocate_scratch<float>(position_count * gate_row_count);
  if (count_weight_gates(args.cell) < kGateCount) {
    grad_gates.hidden_side = context.allocate_scratch<float>(position_count * gate_row_count);
  }
  dispatch_cell<DeviceMath>(
      args.cell, [&](auto cell) { run_recurrence<decltype(cell)>(args, grad_gates, context); });

  const FloatResult grad_input(args.grad_input, args.storage, position_count * args.input_size,
                               context);
  std::vector<GemmArgs> gemms;
  if (args.grad_weight_ih) {
    const float* previous_h = position_count ? args.saved + get_previous_h_offset(args) : nullptr;
    const auto* input =
        static_cast<const float*>(mask_padded_input(args, Storage::kFloat32, context));
    gemms = {
        input_gemms.make_weight_gradient(grad_gates.input_side, input, args.input_size,
                                         args.grad_weight_ih, args.grad_bias_ih),
        get_hidden_gemms(args, position_count)
            .make_weight_gradient(grad_gates.hidden_side, previous_h, get_record_size(args),
                                  args.grad_weight_hh, args.grad_bias_hh),
    };
  }
  if (args.grad_input) {
    gemms.push_back(input_gemms.make_input_gradient(grad_gates.input_side, gate_row_count,
                                                    grad_input.get_data()));
  }
  run_gemms(gemms, context);
  grad_input.store_result(context);
}

}  // namespace deepembed::cuda
