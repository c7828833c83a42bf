// The backward pass of the tensor-core LSTM and GRU. Each row starts from its own last step. A
// fused config also computes grad_input and the weight gradients. Any other writes the gate
// gradients, and leaves those to cuBLAS. Blocks write partial sums, which a second launch adds in a
// fixed order.
#include "cuda/cublas.cuh"
#include "cuda/entry_points.h"
#include "cuda/tensor_core_weights.cuh"

namespace deepembed::cuda {
namespace {

// A chunk is one warp's gate gradients: 8 units x 4 gates, with one power-of-two scale per row.
template <class Config>
struct BackwardShared {
  static constexpr int kChunks = Config::kHidden / 8;
  static constexpr int kFeatureChunks = Config::kIsFused ? 2 * Config::kHidden / 32 : 1;
  alignas(16) uint2 grads[2][kChunks][kTileRows][8];  // scaled float16
  alignas(16) float scales[2][kTileRows][kChunks + 4];
  alignas(16) uint32_t features[2][kFeatureChunks][8][kTileRows][4];  // TF32: previous h, then x
  // Thread-private slots. The values are grad_output, then previous h and x.
  uint4 record_ring[Config::kStages][Config::kThreads];
  uint32_t value_ring[Config::kStages][Config::kIsFused ? 3 : 1][Config::kThreads];
  TransactionBarrier barriers[2];
};

struct BackwardBuffers {
  SavedState saved;
  PackedWeights weights;
  Sequence grad_output, input, previous_h;
  Sequence result;  // grad_input if fused, or else the gate gradients, in kGateCount blocks
  float* partials;  // [clusters, weight accumulators + kGateCount, cells]
};

// The gate in a block of the gate gradients. A GRU's last three blocks are in the order of
// weight_ih.
[[maybe_unused]] DE_INLINE constexpr int get_gate_of_block(CellType cell, int block) {
  return cell == CellType::kGru && block % 3 == 0 ? 3 - block : block;
}

template <class Config>
DE_DEVICE void run_backward(const TensorCoreBackward& args, const BackwardBuffers& buffers,
                            DataErrors* errors) {
  using Cell = typename Config::Cell;
  using Shared = BackwardShared<Config>;
  constexpr bool kIsFused = Config::kIsFused;
  constexpr int kChunks = Shared::kChunks, kMmaChunks = kIsFused ? kChunks : kChunks / 2;
  constexpr int kFeatureChunks = Shared::kFeatureChunks, kStages = Config::kStages;
  Shared& shared = *get_shared_memory<Shared>();
  const int hidden_size = args.hidden_size, input_size = args.input_size;
  const int unit = Config::get_cell() / kTileRows;
  const int lane_in_group = threadIdx.x % 4, group = unit % 8, chunk = unit / 8;

  uint4 weights[2 * kMmaChunks];
  float2 descales;
  if constexpr (Config::kHidden > kMaxUnpackedHidden) {
    descales.x = buffers.weights.load<Config>(weights);
  } else {
    const WeightReader<Config::kIsHalf> reader = {args, Cell::kType, unit, lane_in_group};
    descales = make_fragments<kTileRows, kIsFused>(weights, [&](int index, int half) {
      return reader.read_backward(index, half, {Config::kHidden, kIsFused});
    });
  }
  float grad_weights[2][4 * kFeatureChunks][4] = {}, grad_bias[kGateCount] = {};

  constexpr int kBytesPerStep = sizeof(shared.grads[0]) + kTileRows * kChunks * sizeof(float);
  StepBarrier<Config::kClusterSize, kBytesPerStep> barrier(shared.barriers);
  const auto publish_chunk = [&](int buffer, uint2 scaled_grads, float descale) {
    uint2* destination = &shared.grads[buffer][chunk][lane_in_group][group];
    if constexpr (Config::kClusterSize == 1) {
      *destination = scaled_grads;
      shared.scales[buffer][lane_in_group][chunk] = descale;
    } else {
      // Neighboring units join their gradients into 16 bytes, and each sends to half of the ranks.
      const uint2 other = {__shfl_xor_sync(kFullWarpMask, scaled_grads.x, 4),
                           __shfl_xor_sync(kFullWarpMask, scaled_grads.y, 4)};
      const uint2 even = group % 2 ? other : scaled_grads, odd = group % 2 ? scaled_grads : other;
#pragma unroll
      for (int rank = 0; rank < Config::kClusterSize; rank += 2) {
        RemoteShared(rank + group % 2)
            .store_if(true, reinterpret_cast<uint4*>(destination - group % 2),
                      uint4{even.x, even.y, odd.x, odd.y}, shared.barriers[buffer]);
      }
      RemoteShared(group % Config::kClusterSize)
          .store_if(group < Config::kClusterSize, &shared.scales[buffer][lane_in_group][chunk],
                    descale, shared.barriers[buffer]);
    }
  };

  for (int64_t tile = blockIdx.x / Config::kClusterSize; tile * kTileRows < args.batch_size;
       tile += gridDim.x / Config::kClusterSize) {
    const CellIndex<Config> cell(args, tile, errors);
    const int length = cell.row_length;
    const bool has_cell = unit < hidden_size, has_grad_output = has_cell && args.grad_output;
    const bool has_input = unit < input_size;
    const bool has_result = kIsFused ? has_input && args.grad_input : has_cell;
    auto grad_output = cell.make_cursor(buffers.grad_output),
         input = cell.make_cursor(buffers.input);
    auto saved_h = cell.make_cursor(buffers.previous_h), result = cell.make_cursor(buffers.result);
    uintptr_t record_address =
        buffers.saved.get_record_address<Config>(tile * args.step_count + length - 1);

    // `iteration` counts from the row's last step. Past its first, zero records give zero
    // gradients.
    const auto prefetch_step = [&](int iteration) {
      const int stage = iteration & (kStages - 1);
      const bool is_running = iteration < length;
      copy_async<16>(&shared.record_ring[stage][threadIdx.x],
                     reinterpret_cast<const void*>(record_address), has_cell && is_running);
      auto& ring_entries = shared.value_ring[stage];
      grad_output.prefetch_if(has_grad_output && is_running, &ring_entries[0][threadIdx.x]);
      if constexpr (kIsFused) {
        saved_h.prefetch_if(has_cell && is_running, &ring_entries[1][threadIdx.x]);
        input.prefetch_if(has_input && is_running, &ring_entries[2][threadIdx.x]);
        saved_h.advance(), input.advance();
      }
      commit_copies();
      grad_output.advance();
      record_address -= Config::kCells * sizeof(uint4);
    };
    uint4 record;
    float grad_output_value, features[2];
    const auto load_step = [&](int iteration) {
      const int stage = iteration & (kStages - 1);
      wait_for_copies<kStages - 1>();
      record = shared.record_ring[stage][threadIdx.x];
      grad_output_value = grad_output.decode(iteration, shared.value_ring[stage][0][threadIdx.x]);
      if constexpr (kIsFused) {
        features[0] = saved_h.decode(iteration, shared.value_ring[stage][1][threadIdx.x]);
        features[1] = input.decode(iteration, shared.value_ring[stage][2][threadIdx.x]);
      }
    };
    float grad_c, grads[kGateCount];
    const auto publish_gate_grads = [&](int iteration, float grad_h) {
      float previous_grad_c = grad_c;
      Cell::apply_record(record, grad_h, previous_grad_c, grads);
      if (iteration < length) grad_c = previous_grad_c;
      const float maximum = reduce_max<kTileRows, kWarpSize>(
          compute_max_magnitude({grads[0], grads[1], grads[2], grads[3]}));
      // Scaling the chunk's maximum into [2, 4) lets gradients of 1e-20 or 1e15 pass as float16.
      const uint32_t exponent = __float_as_uint(fmaxf(maximum, 0x1p-125f)) & 0x7F800000u;
      const float scale = __uint_as_float(0x7F800000u - exponent);
      publish_chunk(iteration & 1,
                    {pack_halves(grads[0] * scale, grads[1] * scale),
                     pack_halves(grads[2] * scale, grads[3] * scale)},
                    __uint_as_float(exponent - 0x00800000u));
      if constexpr (kIsFused) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          shared.features[iteration & 1][side * kFeatureChunks / 2 + unit / 32][unit % 32 / 4]
                         [lane_in_group][unit % 4] = round_to_tf32(features[side]);
        }
      }
    };
    // Everything that the next gate gradients need, but for the recurrent GEMM.
    const auto prepare_next_step = [&](int iteration) {
      prefetch_step(iteration + kStages);
      load_step(iteration + 1);
      auto block_result = result;
#pragma unroll
      for (int block = 0; block < kGateCount; ++block) {
        grad_bias[block] += grads[block];
        if constexpr (!kIsFused) {
          if (block > 0) block_result.skip(hidden_size);
          block_result.store_if(has_result && iteration < length,
                                grads[get_gate_of_block(Cell::kType, block)]);
        }
      }
    };

    wait_for_copies<0>();
#pragma unroll
    for (int iteration = 0; iteration < kStages; ++iteration) prefetch_step(iteration);
    float grad_h0 = cell.load_state(args.grad_h_n);
    grad_c = cell.load_state(args.grad_c_n);
    load_step(0);
    publish_gate_grads(0, grad_output_value + grad_h0);
    const int step_count = get_max_length_in_block(length);
    // A cluster's wait ends the scheduler's basic block anyway, so an exit beside it is free.
    for_each_step<(Config::kClusterSize > 1)>(step_count, [&](int iteration) {
      // A cluster's stores take long enough to arrive to hide this work.
      if constexpr (Config::kClusterSize > 1) prepare_next_step(iteration);
      barrier.wait(iteration);
      const int buffer = iteration & 1;
      float top_sums[2] = {}, bottom_sums[2] = {};
#pragma unroll
      for (int first = 0; first < kMmaChunks; first += 2) {
        const float* scales = shared.scales[buffer][lane_in_group] + first;
        const float2 top_scales = *reinterpret_cast<const float2*>(scales);
        const float2 bottom_scales =
            *reinterpret_cast<const float2*>(scales + kChunks - kMmaChunks);
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          const int index = first + odd, source_chunk = index + group % 2 * (kChunks - kMmaChunks);
          const uint4 operand = reinterpret_cast<uint4*>(
              shared.grads[buffer][source_chunk][group / 2])[lane_in_group];
          float sums[4] = {};
          mma_f16(sums, weights[2 * index], operand.x, operand.y);
          mma_f16(sums, weights[2 * index + 1], operand.z, operand.w);
          top_sums[odd] = fmaf(sums[0], odd ? top_scales.y : top_scales.x, top_sums[odd]);
          bottom_sums[odd] =
              fmaf(sums[3], odd ? bottom_scales.y : bottom_scales.x, bottom_sums[odd]);
        }
      }
      if constexpr (Config::kClusterSize == 1) prepare_next_step(iteration);
      float recurrent_sum = top_sums[0] + top_sums[1];
      if constexpr (kIsFused) {
        result.store_if(has_result && iteration < length,
                        (bottom_sums[0] + bottom_sums[1]) * descales.y);
        // K is the 4 batch rows, so this thread's own gate gradients are already the A fragment.
        uint32_t rounded[kGateCount];
#pragma unroll
        for (int gate = 0; gate < kGateCount; ++gate) rounded[gate] = round_to_tf32(grads[gate]);
#pragma unroll
        for (int first = 0; first < 4 * kFeatureChunks; first += 4) {
          const uint4 packed =
              *reinterpret_cast<uint4*>(shared.features[buffer][first / 4][group][lane_in_group]);
          const uint32_t operands[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
          for (int index = 0; index < 8; ++index) {
            const int m = index % 2;
            mma_tf32_k4(grad_weights[m][first + index / 2], rounded[2 * m], rounded[2 * m + 1],
                        operands[index / 2]);
          }
        }
      } else {
        recurrent_sum += bottom_sums[0] + bottom_sums[1];
      }
      result.advance();
      const float grad_h = fmaf(recurrent_sum, descales.x, grad_output_value);
      if (iteration < length) grad_h0 = grad_h;
      publish_gate_grads(iteration + 1, grad_h);
    });
    barrier.wait(step_count);
    const auto final_cell = cell.recompute(tile);
    final_cell.store_state(args.grad_h0, grad_h0);
    final_cell.store_state(args.grad_c0, grad_c);
    final_cell.clear_padding(buffers.result, kIsFused ? input_size : hidden_size,
                             kIsFused ? 1 : kGateCount);
    barrier.finish_tile();
  }

  constexpr int kWeightAccumulators = kIsFused ? 2 * Config::kHidden : 0;
  float* partials = buffers.partials + Config::get_cell() +
                    int64_t{blockIdx.x / Config::kClusterSize} *
                        (kWeightAccumulators + kGateCount) * Config::kCells;
  if constexpr (kIsFused) {
#pragma unroll
    for (int index = 0; index < kWeightAccumulators; ++index) {
      partials[index * Config::kCells] = grad_weights[index / 4 % 2][index / 8][index % 4];
    }
  }
#pragma unroll
  for (int gate = 0; gate < kGateCount; ++gate) {
    float sum = grad_bias[gate];
    for (int distance = 1; distance < kTileRows; distance *= 2) {
      sum += __shfl_xor_sync(kFullWarpMask, sum, distance);
    }
    partials[(kWeightAccumulators + gate) * Config::kCells] = sum;
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kHidden == 32 ? 0 : 1)
    tensor_core_backward_kernel(const __grid_constant__ TensorCoreBackward args,
                                const __grid_constant__ BackwardBuffers buffers,
                                DataErrors* errors) {
  if constexpr (DE_ARCHITECTURE >= Config::kMinArchitecture) {
    run_backward<Config>(args, buffers, errors);
  }
}

constexpr int kReducedPerBlock = 4 * kWarpSize, kReductionWarps = kThreads / kWarpSize;

// Adds the partials in a fixed order, and maps MMA fragments to torch's layout. Each warp sums
// every eighth partial of the block's 128 elements.
__global__ void DE_BLOCK_BOUNDS tensor_core_backward_reduce_kernel(
    const __grid_constant__ TensorCoreBackward args, const float4* partials, int partial_count,
    int padded_hidden, int weight_accumulator_count) {
  float4* warp_sums = get_shared_memory<float4>();
  float4 sum = {};
#pragma unroll 8
  for (int partial = threadIdx.x / kWarpSize; partial < partial_count; partial += kReductionWarps) {
    const float4 value =
        partials[(int64_t{partial} * gridDim.x + blockIdx.x) * kWarpSize + threadIdx.x % kWarpSize];
    sum.x += value.x, sum.y += value.y, sum.z += value.z, sum.w += value.w;
  }
  warp_sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kReducedPerBlock) return;
  const float total =
      sum_partials(get_shared_memory<float>() + threadIdx.x, kReductionWarps, kReducedPerBlock);

  const int element = blockIdx.x * kReducedPerBlock + threadIdx.x, hidden_size = args.hidden_size;
  const int index = element / (kTileRows * padded_hidden);
  const int unit = element / kTileRows % padded_hidden;
  const int lane_in_group = element % kTileRows;
  const auto store_grad = [&](void* grad, int gate, bool is_input_side, int column,
                              int column_count) {
    const int weight_gate = get_weight_gate(args.cell, gate, is_input_side);
    if (unit < hidden_size && weight_gate >= 0 && column < column_count) {
      store(grad, args.storage, (weight_gate * hidden_size + unit) * column_count + column, total);
    }
  };
  if (index >= weight_accumulator_count) {
    // All four lanes of a group hold the sum over the tile's rows.
    const int gate = index - weight_accumulator_count;
    if (lane_in_group < 2) {
      store_grad(lane_in_group ? args.grad_bias_ih : args.grad_bias_hh, gate, lane_in_group, 0, 1);
    }
    return;
  }
  const int gate = index / 4 % 2 * 2 + index % 4 / 2;
  const int feature = index / 32 * 32 + (2 * lane_in_group + index % 2) * 4 + index / 8 % 4;
  if (feature < padded_hidden) {
    store_grad(args.grad_weight_hh, gate, false, feature, hidden_size);
  } else {
    store_grad(args.grad_weight_ih, gate, true, feature - padded_hidden, args.input_size);
  }
}

void run_gradient_gemms(const TensorCoreBackward& args, const char* gate_grads,
                        const void* previous_h, Context& context) {
  const int64_t position_count = args.step_count * args.batch_size, hidden_size = args.hidden_size;
  const int64_t element_bytes = get_element_bytes(args.storage);
  const int weight_gate_count = count_weight_gates(args.cell);
  const auto get_gate_grads = [&](int block) {
    return gate_grads + block * hidden_size * element_bytes;
  };
  Cublas cublas(context);
  const auto run_gemm = [&](int64_t row_count, int64_t column_count, int64_t k_size,
                            CublasOperand a, const void* b, void* result) {
    cublas.run_gemm({row_count,
                     column_count,
                     k_size,
                     a,
                     {b, 1, column_count},
                     result,
                     column_count,
                     args.storage,
                     args.storage,
                     true});
  };
  const auto compute_weight_grad = [&](int first_block, int block_count, const void* features,
                                       int64_t feature_count, void* result) {
    run_gemm(block_count * hidden_size, feature_count, position_count,
             {get_gate_grads(first_block), 1, kGateCount * hidden_size}, features, result);
  };
  if (args.grad_input) {
    run_gemm(position_count, args.input_size, weight_gate_count * hidden_size,
             {get_gate_grads(kGateCount - weight_gate_count), kGateCount * hidden_size, 1},
             args.weight_ih, args.grad_input);
  }
  if (!args.grad_weight_ih) return;
  compute_weight_grad(kGateCount - weight_gate_count, weight_gate_count,
                      mask_padded_input(args, args.storage, context), args.input_size,
                      args.grad_weight_ih);
  if (args.cell != CellType::kGru) {
    return compute_weight_grad(0, kGateCount, previous_h, hidden_size, args.grad_weight_hh);
  }
  // The hidden half of the candidate is block 0 here, and the last gate of weight_hh.
  compute_weight_grad(1, 2, previous_h, hidden_size, args.grad_weight_hh);
  compute_weight_grad(
      0, 1, previous_h, hidden_size,
      static_cast<char*>(args.grad_weight_hh) + 2 * hidden_size * hidden_size * element_bytes);
}

}  // namespace

void tensor_core_backward(const TensorCoreBackward& args, TileConfig tile, Context& context) {
  check_saved_alignment(args.saved);
  const SavedState saved(args.saved, args, tile);
  const auto make_sequence = [&](const void* data, int64_t width, bool is_batch_first) {
    return Sequence(args, data, width, args.storage, is_batch_first, true);
  };
  const int64_t gate_grad_count = args.step_count * args.batch_size * kGateCount * args.hidden_size;
  char* gate_grads =
      tile.is_fused
          ? nullptr
          : context.allocate_scratch<char>(gate_grad_count * get_element_bytes(args.storage));
  BackwardBuffers buffers = {
      saved,
      {},
      make_sequence(args.grad_output, args.hidden_size, false),
      make_sequence(args.input, args.input_size, args.batch_first),
      make_sequence(saved.previous_h, args.hidden_size, args.batch_first),
      tile.is_fused ? make_sequence(args.grad_input, args.input_size, args.batch_first)
                    : make_sequence(gate_grads, kGateCount * args.hidden_size, args.batch_first)};
  const int weight_accumulator_count = tile.is_fused ? 2 * tile.hidden_size : 0;
  const int64_t partial_size =
      (weight_accumulator_count + kGateCount) * kTileRows * tile.hidden_size;
  int partial_count;
  dispatch_kernel_config(args, tile, [&]<class Config>(Config) {
    const auto kernel = tensor_core_backward_kernel<Config>;
    const Grid grid =
        make_persistent_grid<Config>(kernel, args.batch_size, sizeof(BackwardShared<Config>));
    partial_count = grid.block_count / Config::kClusterSize;
    buffers.partials = context.allocate_scratch<float>(partial_count * partial_size);
    buffers.weights = pack_weights(args, tile, true, context);
    launch(kernel, grid, context, args, buffers, get_data_errors(args, true));
  });
  if (args.grad_weight_ih) {
    launch(tensor_core_backward_reduce_kernel,
           {partial_size / kReducedPerBlock, kThreads, kThreads * sizeof(float4)}, context, args,
           reinterpret_cast<const float4*>(buffers.partials), partial_count, tile.hidden_size,
           weight_accumulator_count);
  }
  if (!tile.is_fused) run_gradient_gemms(args, gate_grads, saved.previous_h, context);
}

}  // namespace deepembed::cuda
