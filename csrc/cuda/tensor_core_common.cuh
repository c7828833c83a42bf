// What both passes of the tensor-core LSTM and GRU share.
//
// At these sizes the cost is the latency of one step times the step count, so the design shortens
// the dependent chain: load h, MMA, activations, store h, one barrier. A block, or a cluster that
// splits the hidden units, runs a tile of 4 batch rows through all steps. A warp owns 8 units and a
// thread owns one (unit, row) cell. The weights are the MMA's A operand and stay in registers.
//
// Recurrent operands are float16, which has TF32's mantissa at twice the k per instruction.
// Power-of-two scales supply the range. Inputs, whose range is unknown, are TF32.
#pragma once

#include <type_traits>

#include "cuda/recurrent_common.cuh"
#include "cuda/tensor_core_cells.cuh"

namespace deepembed::cuda {

static_assert(kTileRows == kBlockRows, "longest_in_block reduces over a tile's rows");

// A TileConfig at compile time, with a cell and an element size.
template <class CellClass, bool kIsHalfPrecision, int kHiddenSize, bool kFusesInput, int kCluster>
struct KernelConfig {
  using Cell = CellClass;
  static constexpr bool kIsHalf = kIsHalfPrecision, kIsFused = kFusesInput;
  static constexpr int kHidden = kHiddenSize, kClusterSize = kCluster;
  static constexpr int kCells = kTileRows * kHidden, kThreads = kCells / kClusterSize;
  static constexpr int kStages = kThreads >= 256 ? 4 : 8;  // prefetch ring depth, in steps
  static constexpr int kFragments = kHidden / 8;           // of weight_hh, for each thread
  static constexpr int kMinArchitecture = kClusterSize > 1 ? 90 : 80;
  static_assert(!kIsFused || kClusterSize == 1);

  // This thread's cell in the tile: kTileRows * unit + row.
  static DE_DEVICE int get_cell() {
    return blockIdx.x % kClusterSize * kThreads + reload_thread_index();
  }
};

// Calls function(KernelConfig<...>{}). deepembed_ext/ops/recurrent_dispatch.py lists the same
// configs.
template <class Cell, bool kIsHalf, class Function>
void dispatch_kernel_config(TileConfig tile, Function function) {
  const auto try_config = [&]<int kHidden, bool kIsFused, int kClusterSize>() {
    using Config = KernelConfig<Cell, kIsHalf, kHidden, kIsFused, kClusterSize>;
    if (tile != TileConfig{kHidden, kIsFused, kClusterSize}) return false;
    if (get_device_limits().compute_capability < Config::kMinArchitecture) return false;
    function(Config{});
    return true;
  };
  if (!(try_config.template operator()<32, true, 1>() ||
        try_config.template operator()<64, true, 1>() ||
        try_config.template operator()<64, false, 1>() ||
        try_config.template operator()<96, false, 1>() ||
        try_config.template operator()<128, false, 1>() ||
        try_config.template operator()<128, false, 2>() ||
        try_config.template operator()<128, false, 4>() ||
        try_config.template operator()<256, false, 4>() ||
        try_config.template operator()<256, false, 8>())) {
    throw std::runtime_error("this GPU has no tensor-core kernel for that tile_config");
  }
}

template <class Function>
void dispatch_kernel_config(const TensorCoreLayer& layer, TileConfig tile, Function function) {
  check_steps(layer);
  const auto dispatch_storage = [&]<class Cell>(Cell) {
    if (layer.storage == Storage::kFloat32) {
      return dispatch_kernel_config<Cell, false>(tile, function);
    }
    dispatch_kernel_config<Cell, true>(tile, function);
  };
  if (layer.cell == CellType::kGru) return dispatch_storage(TensorCoreGruCell{});
  dispatch_storage(TensorCoreLstmCell{});
}

// One resident wave, whose blocks stride over the tiles and so load the weights only once.
template <class Config, class Kernel>
Grid make_persistent_grid(Kernel kernel, int64_t batch_size, int64_t shared_bytes) {
  Grid grid = {0, Config::kThreads, shared_bytes, Config::kClusterSize};
  const int resident_count = std::max(count_resident_blocks(kernel, grid), Config::kClusterSize);
  grid.block_count =
      std::min<int64_t>(resident_count, ceil_div(batch_size, kTileRows) * Config::kClusterSize);
  return grid;
}

// The parts of the op's `saved` tensor.
struct SavedState {
  uint4* records;    // [tiles, steps, padded hidden, kTileRows]
  void* previous_h;  // [positions, hidden], in the input's order and storage; zero in the padding

  SavedState(const float* saved, const TensorCoreLayer& layer, TileConfig tile)
      : records(reinterpret_cast<uint4*>(const_cast<float*>(saved))),
        previous_h(saved ? records + round_up(layer.batch_size, kTileRows) * layer.step_count *
                                         tile.hidden_size
                         : nullptr) {}

  // This thread's record at index `tile * step_count + step`. It is an integer, as in Cursor.
  template <class Config>
  DE_DEVICE uintptr_t get_record_address(int64_t tile_step) const {
    return reinterpret_cast<uintptr_t>(records) +
           (tile_step * Config::kCells + Config::get_cell()) * sizeof(uint4);
  }
};

// Step loops run in unrolled groups, so that shared addresses are immediates. Groups of 8 were
// slower. Unless kExitsEarly, the last group runs whole, and its steps past the end must store
// nothing.
template <bool kExitsEarly, class Function>
DE_DEVICE void for_each_step(int step_count, Function run_step) {
  constexpr int kUnroll = 4;
#pragma unroll 1
  for (int first = 0; first < step_count; first += kUnroll) {
#pragma unroll
    for (int offset = 0; offset < kUnroll; ++offset) {
      if (kExitsEarly && offset > 0 && first + offset >= step_count) return;
      run_step((first & -kUnroll) | offset);
    }
  }
}

// The barrier between steps, whose operands alternate between two buffers. A cluster counts the
// bytes that arrive in each buffer. No block can run two steps ahead, because it needs every warp's
// operands of the step between.
template <int kClusterSize, int kBytesPerStep>
class StepBarrier {
 public:
  DE_DEVICE explicit StepBarrier(TransactionBarrier* barriers) : barriers_(barriers) {
    if constexpr (kClusterSize > 1) {
      if (threadIdx.x < 2) {
        barriers_[threadIdx.x].initialize();
        barriers_[threadIdx.x].expect_bytes_if(true, kBytesPerStep);
      }
      sync_cluster();
    }
  }

  // Returns when the operands of `step` are visible.
  DE_DEVICE void wait(int step) {
    if constexpr (kClusterSize > 1) {
      barriers_[step & 1].wait(parities_ >> (step & 1) & 1);
      parities_ ^= 1 << (step & 1);
      barriers_[step & 1].expect_bytes_if(threadIdx.x == 0, kBytesPerStep);
    } else {
      __syncthreads();
    }
  }

  // No block may start the next tile, or exit, while another still awaits this tile's operands.
  DE_DEVICE void finish_tile() {
    if constexpr (kClusterSize > 1) sync_cluster();
  }

 private:
  TransactionBarrier* barriers_;
  int parities_ = 0;  // of each buffer's current phase
};

// Converts between float32 and the elements of a tensor. One kernel serves both 16-bit types.
template <bool kIsHalf>
struct Codec {
  using Element = std::conditional_t<kIsHalf, uint16_t, float>;
  Storage storage;

  DE_DEVICE float decode(Element element) const {
    if constexpr (kIsHalf) {
      const float as_float16 = widen_to_float(element, Storage::kFloat16);
      return storage == Storage::kFloat16 ? as_float16
                                          : widen_to_float(element, Storage::kBFloat16);
    } else {
      return element;
    }
  }

  DE_DEVICE Element encode(float value) const {
    if constexpr (kIsHalf) {
      const uint16_t as_float16 = __half_as_ushort(__float2half(value));
      const uint16_t as_bfloat16 = __bfloat16_as_ushort(__float2bfloat16(value));
      return storage == Storage::kFloat16 ? as_float16 : as_bfloat16;
    } else {
      return value;
    }
  }

  // Zero if !is_valid or `data` is null.
  template <class Index>
  DE_DEVICE float load_if(bool is_valid, const void* data, Index index) const {
    return decode(is_valid ? __ldg(static_cast<const Element*>(data) + index) : Element{});
  }

  DE_DEVICE void store(void* data, int64_t index, float value) const {
    static_cast<Element*>(data)[index] = encode(value);
  }
};

// An array with `width` elements at each (row, time), in the order in which a pass visits it. The
// host computes the strides, so that they take no registers.
struct Sequence {
  uintptr_t address;  // 0 if the array is absent
  int64_t row_bytes, time_bytes;
  int64_t step_bytes;  // time_bytes, negated if the pass descends through time

  Sequence(const RecurrentInput& layer, const void* data, int64_t width, Storage storage,
           bool is_batch_first, bool is_backward)
      : address(reinterpret_cast<uintptr_t>(data)),
        row_bytes((is_batch_first ? layer.step_count : 1) * width * get_element_bytes(storage)),
        time_bytes((is_batch_first ? 1 : layer.batch_size) * width * get_element_bytes(storage)),
        step_bytes(layer.reverse != is_backward ? -time_bytes : time_bytes) {}
};

// One element of a Sequence at successive steps. The address is an integer, because it runs past
// the array, or starts from null, wherever accesses are predicated off.
template <bool kIsHalf>
class Cursor {
  using Element = typename Codec<kIsHalf>::Element;

 public:
  DE_DEVICE Cursor(Codec<kIsHalf> codec, const Sequence& sequence, int64_t row, int time,
                   int column)
      : codec_(codec),
        step_bytes_(sequence.step_bytes),
        address_(sequence.address + row * sequence.row_bytes + time * sequence.time_bytes +
                 column * sizeof(Element)),
        first_shift_(address_ % 4 * 8) {}

  DE_DEVICE void advance() { address_ = add_offset(address_, step_bytes_); }
  DE_DEVICE void skip(int64_t count) { address_ = add_offset(address_, count * sizeof(Element)); }

  DE_DEVICE void store_if(bool condition, float value) const {
    cuda::store_if(condition, reinterpret_cast<Element*>(address_), codec_.encode(value));
  }

  // cp.async moves at least 4 aligned bytes, so a 16-bit element may arrive in either half.
  DE_DEVICE void prefetch_if(bool condition, uint32_t* word) const {
    const uintptr_t misalignment = kIsHalf ? address_ & 2 : 0;
    copy_prefix_async<4>(word, reinterpret_cast<const void*>(address_ ^ misalignment),
                         condition ? misalignment + sizeof(Element) : 0);
  }

  // The value in a `word` that was prefetched after `step` advances.
  DE_DEVICE float decode(int step, uint32_t word) const {
    if constexpr (kIsHalf) {
      return codec_.decode(word >> (first_shift_ ^ (step & 1) * uint32_t(step_bytes_ & 2) * 8));
    }
    return __uint_as_float(word);
  }

 private:
  Codec<kIsHalf> codec_;
  const int64_t& step_bytes_;
  uintptr_t address_;
  uint32_t first_shift_;
};

// A thread's cell in one tile.
template <class Config>
struct CellIndex {
  const TensorCoreLayer& layer;
  Codec<Config::kIsHalf> codec;
  int unit;
  int64_t row;
  int row_length;

  DE_DEVICE CellIndex(const TensorCoreLayer& layer, int64_t tile, DataErrors* errors)
      : layer(layer),
        codec{layer.storage},
        unit(Config::get_cell() / kTileRows),
        row(tile * kTileRows + reload_thread_index() % kTileRows),
        row_length(get_row_length(layer, row, errors)) {}

  // The same cell, recomputed so that its indices take no registers during the step loop.
  DE_DEVICE CellIndex recompute(int64_t tile) const {
    CellIndex result = *this;
    result.unit = Config::get_cell() / kTileRows;
    result.row = tile * kTileRows + reload_thread_index() % kTileRows;
    return result;
  }

  // Whether this thread has an element in an array that is `width` wide.
  DE_DEVICE bool is_within(int width) const { return row < layer.batch_size && unit < width; }

  DE_DEVICE float load_state(const void* states) const {
    return codec.load_if(states && is_within(layer.hidden_size), states,
                         row * layer.hidden_size + unit);
  }

  DE_DEVICE void store_state(void* states, float value) const {
    if (states && is_within(layer.hidden_size)) {
      codec.store(states, row * layer.hidden_size + unit, value);
    }
  }

  // At this row's first step in the order of the pass.
  template <bool kIsHalf = Config::kIsHalf>
  DE_DEVICE Cursor<kIsHalf> make_cursor(const Sequence& sequence) const {
    return {{layer.storage}, sequence, row, sequence.step_bytes < 0 ? row_length - 1 : 0, unit};
  }

  // Zeroes the times past the row's length, in `block_count` blocks of `width` elements each.
  DE_DEVICE void clear_padding(const Sequence& sequence, int width, int block_count = 1) const {
    if (!sequence.address || !is_within(width)) return;
#pragma unroll 1
    for (int time = row_length; time < layer.step_count; ++time) {
      for (int block = 0; block < block_count; ++block) {
        Cursor(codec, sequence, row, time, block * width + unit).store_if(true, 0);
      }
    }
  }
};

// The power of two that takes `maximum` into [2^14, 2^15), the top of float16's range.
DE_DEVICE float compute_range_scale(float maximum) {
  const uint32_t exponent = __float_as_uint(maximum) >> 23;
  return __uint_as_float((268 - (exponent < 64 ? 64 : exponent)) << 23);
}

DE_DEVICE float invert_power_of_two(float value) {
  return __uint_as_float((254u << 23) - __float_as_uint(value));
}

DE_DEVICE float compute_max_magnitude(float4 values) {
  return fmaxf(fmaxf(fabsf(values.x), fabsf(values.y)), fmaxf(fabsf(values.z), fabsf(values.w)));
}

// Over the lanes that differ in the bits from kFirstDistance up to, but excluding, kEndDistance.
template <int kFirstDistance, int kEndDistance>
DE_DEVICE float reduce_max(float value) {
#pragma unroll
  for (int distance = kFirstDistance; distance < kEndDistance; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kFullWarpMask, value, distance));
  }
  return value;
}

}  // namespace deepembed::cuda
