// The forward pass of the tensor-core LSTM and GRU. The batch rows are the even columns of the
// MMA's B operand, so a thread's accumulators are the four gates of its own cell. A fused config
// projects the input in the kernel, and any other reads the result of one cuBLAS GEMM.
#include "cuda/cublas.cuh"
#include "cuda/entry_points.h"
#include "cuda/tensor_core_weights.cuh"

namespace deepembed::cuda {
namespace {

template <class Config>
struct ForwardShared {
  static constexpr int kInputChunks = Config::kIsFused ? Config::kHidden / 16 : 1;
  alignas(16) uint16_t h[2][Config::kHidden / 32][kTileRows][32];  // scaled float16
  alignas(16) uint32_t x[2][kInputChunks][kTileRows][16];          // TF32
  // Thread-private slots, for an input element or for the projected gates.
  uint32_t ring[Config::kStages][Config::kIsFused ? 1 : Config::Cell::kWeightGateCount]
               [Config::kThreads];
  TransactionBarrier barriers[2];
};

struct ForwardBuffers {
  SavedState saved;  // null for inference
  PackedWeights weights;
  Sequence input;  // if not fused, its float32 projection onto the gates
  Sequence output, previous_h;
};

// The float16 scale for a row of h whose bound is the larger of `maximum` and that row of `states`.
template <class Config>
DE_DEVICE float compute_state_scale(const CellIndex<Config>& cell, const void* states,
                                    float maximum) {
  if (states) {
    const int hidden_size = cell.layer.hidden_size;
#pragma unroll 4
    for (int unit = cell.unit % 8; unit < hidden_size; unit += 8) {
      const bool has_row = cell.row < cell.layer.batch_size;
      maximum =
          fmaxf(maximum, fabsf(cell.codec.load_if(has_row, states, cell.row * hidden_size + unit)));
    }
    maximum = reduce_max<kTileRows, kWarpSize>(maximum);
  }
  return compute_range_scale(maximum);
}

template <class Config>
DE_DEVICE void run_forward(const TensorCoreForward& args, const ForwardBuffers& buffers,
                           DataErrors* errors) {
  using Cell = typename Config::Cell;
  constexpr int kHiddenChunks = Config::kHidden / 32, kStages = Config::kStages;
  constexpr int kInputChunks = ForwardShared<Config>::kInputChunks;
  auto& shared = *get_shared_memory<ForwardShared<Config>>();
  const Codec<Config::kIsHalf> codec = {args.storage};
  const int hidden_size = args.hidden_size, unit = Config::get_cell() / kTileRows;
  const int lane_in_group = threadIdx.x % 4, group = unit % 8, operand_row = group / 2;

  const WeightReader<Config::kIsHalf> reader = {args, Cell::kType, unit, lane_in_group};
  uint4 weight_hh[Config::kFragments], weight_ih[4 * kInputChunks];  // [chunk][k half][m]
  float bias[kGateCount], weight_descale;
#pragma unroll
  for (int gate = 0; gate < kGateCount; ++gate) {
    const auto load_bias = [&](const void* biases, bool is_input_side) {
      const int weight_gate = get_weight_gate(Cell::kType, gate, is_input_side);
      return codec.load_if(biases && weight_gate >= 0, biases, reader.get_gate_row(weight_gate));
    };
    bias[gate] = get_gate_scale(Cell::kType, gate) *
                 (load_bias(args.bias_ih, true) + load_bias(args.bias_hh, false));
  }
  // Choosing the access width outside the loops keeps all of a matrix's loads in flight.
  const auto dispatch_access_width = [&](bool is_input_side, auto load) {
    if (reader.is_vectorizable(is_input_side)) return load.template operator()<true>();
    load.template operator()<false>();
  };
  if constexpr (Config::kHidden > kMaxUnpackedHidden) {
    weight_descale = buffers.weights.load<Config>(weight_hh);
  } else {
    dispatch_access_width(false, [&]<bool kIsVectorized>() {
      const auto read = [&](int index, int half) {
        return reader.template read_forward<kIsVectorized>(index, half);
      };
      weight_descale = make_fragments<kTileRows, false>(weight_hh, read).x;
    });
  }
  if constexpr (Config::kIsFused) {
    dispatch_access_width(true, [&]<bool kIsVectorized>() {
#pragma unroll
      for (int index = 0; index < 2 * kInputChunks; ++index) {
        const int chunk = index / 2, m = index % 2, column = chunk * 16 + lane_in_group * 4;
        const float4 top = reader.template read_row<kIsVectorized>(true, 2 * m, column);
        const float4 bottom = reader.template read_row<kIsVectorized>(true, 2 * m + 1, column);
        weight_ih[4 * chunk + m] = {round_to_tf32(top.x), round_to_tf32(bottom.x),
                                    round_to_tf32(top.y), round_to_tf32(bottom.y)};
        weight_ih[4 * chunk + 2 + m] = {round_to_tf32(top.z), round_to_tf32(bottom.z),
                                        round_to_tf32(top.w), round_to_tf32(bottom.w)};
      }
    });
  }

  StepBarrier<Config::kClusterSize, sizeof(shared.h[0])> barrier(shared.barriers);
  const auto publish_h = [&](int step, float scaled_h) {
    uint16_t* destination = &shared.h[step & 1][unit / 32][lane_in_group][unit % 32];
    if constexpr (Config::kClusterSize == 1) {
      *destination = __half_as_ushort(__float2half(scaled_h));
    } else {
      // Lane group g sends the warp's 8 units of each row to rank g, as one 16-byte store.
      const uint32_t pair = pack_halves(scaled_h, __shfl_xor_sync(kFullWarpMask, scaled_h, 4));
      const auto get_pair = [&](int index) {
        return __shfl_sync(kFullWarpMask, pair, 8 * index + lane_in_group);
      };
      RemoteShared(group % Config::kClusterSize)
          .store_if(group < Config::kClusterSize, reinterpret_cast<uint4*>(destination - group),
                    uint4{get_pair(0), get_pair(1), get_pair(2), get_pair(3)},
                    shared.barriers[step & 1]);
    }
  };

  for (int64_t tile = blockIdx.x / Config::kClusterSize; tile * kTileRows < args.batch_size;
       tile += gridDim.x / Config::kClusterSize) {
    const CellIndex<Config> cell(args, tile, errors);
    const int length = cell.row_length;
    const bool has_cell = unit < hidden_size, has_output = has_cell && args.output;
    const bool has_record = has_cell && args.saved;
    const bool has_input = Config::kIsFused ? unit < args.input_size : has_cell;
    auto input = cell.template make_cursor<(Config::kIsHalf && Config::kIsFused)>(buffers.input);
    auto output = cell.make_cursor(buffers.output), saved_h = cell.make_cursor(buffers.previous_h);
    uintptr_t record_address = buffers.saved.get_record_address<Config>(tile * args.step_count);

    const auto prefetch_input = [&](int step) {
      auto& ring_entries = shared.ring[step & (kStages - 1)];
      auto gate_input = input;
#pragma unroll
      for (int weight_gate = 0; weight_gate < (Config::kIsFused ? 1 : Cell::kWeightGateCount);
           ++weight_gate) {
        if (weight_gate > 0) gate_input.skip(hidden_size);
        gate_input.prefetch_if(has_input && step < length, &ring_entries[weight_gate][threadIdx.x]);
      }
      commit_copies();
      input.advance();
    };
    // A fused config passes each input element through a register to the buffer that all warps
    // read.
    uint32_t next_input;
    const auto read_input = [&](int step) {
      wait_for_copies<kStages - 1>();
      next_input = shared.ring[step & (kStages - 1)][0][threadIdx.x];
    };
    const auto stage_input = [&](int step) {
      shared.x[step & 1][unit / 16][lane_in_group][unit % 16] =
          round_to_tf32(input.decode(step, next_input));
      prefetch_input(step + kStages);
      read_input(step + 1);
    };
    float projected[kGateCount];
    const auto project_input = [&](int step) {
      float sums[2][4] = {{bias[0], 0, bias[1], 0}, {bias[2], 0, bias[3], 0}};
      if constexpr (Config::kIsFused) {
#pragma unroll
        for (int chunk = 0; chunk < kInputChunks; ++chunk) {
          const uint4 x =
              reinterpret_cast<uint4*>(shared.x[step & 1][chunk][operand_row])[lane_in_group];
#pragma unroll
          for (int m = 0; m < 2; ++m) mma_tf32(sums[m], weight_ih[4 * chunk + m], x.x, x.y);
#pragma unroll
          for (int m = 0; m < 2; ++m) mma_tf32(sums[m], weight_ih[4 * chunk + 2 + m], x.z, x.w);
        }
      } else {
        wait_for_copies<kStages - 1>();
      }
#pragma unroll
      for (int gate = 0; gate < kGateCount; ++gate) {
        const int weight_gate = get_weight_gate(Cell::kType, gate, true);
        if (weight_gate < 0) {
          projected[gate] = bias[gate];
        } else if constexpr (Config::kIsFused) {
          projected[gate] = sums[gate / 2][gate % 2 * 2];
        } else {
          const float value =
              __uint_as_float(shared.ring[step & (kStages - 1)][weight_gate][threadIdx.x]);
          projected[gate] = fmaf(get_gate_scale(Cell::kType, gate), value, bias[gate]);
        }
      }
      if constexpr (!Config::kIsFused) prefetch_input(step + kStages);
    };

    wait_for_copies<0>();
#pragma unroll
    for (int step = 0; step < kStages; ++step) prefetch_input(step);
    float c = cell.load_state(args.c0), h = cell.load_state(args.h0);
    // After the first step, an LSTM's h is within [-1, 1], and a GRU's is also bounded by its c0.
    const float initial_scale = compute_state_scale(cell, args.h0, 0);
    const float h_scale =
        compute_state_scale(cell, Cell::kType == CellType::kGru ? args.c0 : nullptr, 1);
    const float steady_descale = weight_descale * invert_power_of_two(h_scale);
    float descale = weight_descale * invert_power_of_two(initial_scale);
    publish_h(0, h * initial_scale);
    if constexpr (Config::kIsFused) read_input(0), stage_input(0), stage_input(1);
    barrier.wait(0);
    project_input(0);
    if constexpr (Config::kIsFused) __syncthreads();

    // The critical path is: load h, MMA, activations, store h, barrier. The previous step's stores
    // and the next step's projection fill its stalls.
    for_each_step<false>(get_max_length_in_block(length), [&](int step) {
      // Two chains of MMAs shorten the step, unless other warps hide their latency anyway.
      constexpr int kLastChain = Config::kThreads <= 256;
      float sums[2][2][4] = {}, gates[kGateCount];
#pragma unroll
      for (int chunk = 0; chunk < kHiddenChunks; ++chunk) {
        const uint4 operand =
            reinterpret_cast<uint4*>(shared.h[step & 1][chunk][operand_row])[lane_in_group];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          mma_f16(sums[m][0], weight_hh[4 * chunk + m], operand.x, operand.y);
          mma_f16(sums[m][kLastChain], weight_hh[4 * chunk + 2 + m], operand.z, operand.w);
        }
      }
#pragma unroll
      for (int gate = 0; gate < kGateCount; ++gate) {
        float sum = sums[gate / 2][0][gate % 2 * 2];
        if (kLastChain) sum += sums[gate / 2][1][gate % 2 * 2];
        const bool is_recurrent = get_weight_gate(Cell::kType, gate, false) >= 0;
        gates[gate] = is_recurrent ? fmaf(sum, descale, projected[gate]) : projected[gate];
      }
      descale = steady_descale;
      if constexpr (Config::kClusterSize == 1) project_input(step + 1);
      if constexpr (Config::kIsFused) stage_input(step + 2);
      Cell::activate_gates(gates);
      const float next_c = Cell::compute_c(gates, c), next_h = Cell::compute_h(gates, next_c);
      publish_h(step + 1, next_h * h_scale);
      // A cluster's stores take long enough to arrive to hide the rest of the step.
      if constexpr (Config::kClusterSize == 1) barrier.wait(step + 1);
      output.store_if(has_output && step < length, next_h);
      store_if(has_record && step < length, reinterpret_cast<uint4*>(record_address),
               Cell::make_record(gates, c, next_c));
      saved_h.store_if(has_record && step < length, h);
      output.advance(), saved_h.advance();
      record_address += Config::kCells * sizeof(uint4);
      if (step < length) c = next_c, h = next_h;
      if constexpr (Config::kClusterSize > 1) project_input(step + 1), barrier.wait(step + 1);
    });
    const auto final_cell = cell.recompute(tile);
    final_cell.store_state(args.c_n, c);
    final_cell.store_state(args.h_n, h);
    final_cell.clear_padding(buffers.output, hidden_size);
    final_cell.clear_padding(buffers.previous_h, hidden_size);
    barrier.finish_tile();
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kHidden == 32 ? 3 : 1)
    tensor_core_forward_kernel(const __grid_constant__ TensorCoreForward args,
                               const __grid_constant__ ForwardBuffers buffers, DataErrors* errors) {
  if constexpr (DE_ARCHITECTURE >= Config::kMinArchitecture) {
    run_forward<Config>(args, buffers, errors);
  }
}

Sequence project_input(const TensorCoreLayer& layer, Context& context) {
  const int64_t position_count = layer.step_count * layer.batch_size;
  const int64_t width = count_weight_gates(layer.cell) * layer.hidden_size;
  float* projection = context.allocate_scratch<float>(position_count * width);
  CublasGemm gemm = {{.m = position_count,
                      .n = width,
                      .k = layer.input_size,
                      .a = {layer.input, layer.input_size},
                      .b = {layer.weight_ih, layer.input_size},
                      .result = projection,
                      .result_stride = width}};
  gemm.operand_storage = layer.storage;
  gemm.forces_tf32 = true;
  Cublas(context).run_gemm(gemm);
  return {layer, projection, width, Storage::kFloat32, layer.batch_first, false};
}

}  // namespace

void tensor_core_forward(const TensorCoreForward& args, TileConfig tile, Context& context) {
  dispatch_kernel_config(args, tile, [&]<class Config>(Config) {
    const auto kernel = tensor_core_forward_kernel<Config>;
    const SavedState saved(args.saved, args, tile);
    const ForwardBuffers buffers = {
        saved, pack_weights(args, tile, false, context),
        tile.is_fused
            ? Sequence(args, args.input, args.input_size, args.storage, args.batch_first, false)
            : project_input(args, context),
        Sequence(args, args.output, args.hidden_size, args.storage, false, false),
        Sequence(args, saved.previous_h, args.hidden_size, args.storage, args.batch_first, false)};
    launch(kernel,
           make_persistent_grid<Config>(kernel, args.batch_size, sizeof(ForwardShared<Config>)),
           context, args, buffers, get_data_errors(args, false));
  });
}

}  // namespace deepembed::cuda
