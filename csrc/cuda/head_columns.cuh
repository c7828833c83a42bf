// What the head's kernels around cuBLAS share. They are bound by memory bandwidth.
//
// A block takes a chunk of rows of up to 64 columns. A thread keeps to eight adjacent columns,
// which is one Philox block and one or two 16-byte accesses a row. A reduction over the batch
// leaves partials for each chunk, and a small second kernel merges them in order.
#pragma once

#include <type_traits>
#include <vector>

#include "cuda/cublas.cuh"
#include "cuda/head_common.cuh"

namespace deepembed::cuda::head {

constexpr int kVectorWidth = kDrawsPerBlock;
constexpr int kMaxTileWidth = 64;
constexpr int kBlocksPerSm = 2;
constexpr int kBytesInFlight = 128;  // per thread

#define DE_COLUMN_BOUNDS __launch_bounds__(kThreads, kBlocksPerSm)

// A row-major matrix. The columns between its width and its stride may be read and written.
struct RowMajorMatrix {
  void* data;
  int64_t stride;
  bool is_aligned;  // every row, to 16 bytes

  RowMajorMatrix() = default;
  RowMajorMatrix(const void* data, int64_t stride)
      : data(const_cast<void*>(data)),
        stride(stride),
        is_aligned(is_vector_aligned(data) && stride % kVectorWidth == 0) {}

  CublasOperand get_operand() const { return {data, stride, 1}; }
  CublasOperand get_transposed_operand() const { return {data, 1, stride}; }
};

inline RowMajorMatrix allocate_rows(const HeadStack& stack, int64_t width, Context& context) {
  const int64_t stride = get_saved_width(width);
  return {
      context.allocate_scratch<char>(stack.row_count * stride * get_element_bytes(stack.storage)),
      stride};
}

// The preactivations have the op's storage. In half precision, the block's output after dropout
// fills the other half of their buffer. In float32, the backward pass computes it again.
inline RowMajorMatrix get_saved_preactivations(const HeadBlock& block) {
  return {block.preactivations, get_saved_width(block.linear.output_width)};
}

inline RowMajorMatrix get_saved_output(const HeadStack& stack, const HeadBlock& block) {
  if (stack.storage == Storage::kFloat32) return {};
  const int64_t stride = get_saved_width(block.linear.output_width);
  return {block.preactivations + stack.row_count * stride / 2, stride};
}

// Eight adjacent elements as they lie in memory.
template <Storage kStorage>
class Vector {
 public:
  static constexpr int kBytes = kVectorWidth * get_element_bytes(kStorage);

  DE_DEVICE void load_aligned(const RowMajorMatrix& rows, int64_t row, int64_t column) {
    const uint4* source = get_address(rows, row, column);
#pragma unroll
    for (int index = 0; index < kBytes / 16; ++index) {
      const uint4 words = source[index];
      words_[4 * index] = words.x, words_[4 * index + 1] = words.y;
      words_[4 * index + 2] = words.z, words_[4 * index + 3] = words.w;
    }
  }

  DE_DEVICE void load_any(const RowMajorMatrix& rows, int64_t row, int64_t column) {
    if (rows.is_aligned) return load_aligned(rows, row, column);
    uint32_t bits[kVectorWidth] = {};
#pragma unroll
    for (int index = 0; index < kVectorWidth; ++index) {
      if (column + index < rows.stride) {
        bits[index] = load_bits(rows.data, kStorage, row * rows.stride + column + index);
      }
    }
#pragma unroll
    for (int index = 0; index < kBytes / 4; ++index) {
      words_[index] =
          kIsFloat32 ? bits[index] : bits[2 * index % 8] | bits[2 * index % 8 + 1] << 16;
    }
  }

  DE_DEVICE void unpack(float (&values)[kVectorWidth]) const {
#pragma unroll
    for (int index = 0; index < kVectorWidth; ++index) {
      values[index] = widen_to_float(
          kIsFloat32 ? words_[index] : words_[index / 2] >> index % 2 * 16 & 0xFFFF, kStorage);
    }
  }

  static DE_DEVICE void store_aligned(const RowMajorMatrix& rows, int64_t row, int64_t column,
                                      const float (&values)[kVectorWidth]) {
#pragma unroll
    for (int index = 0; index < kBytes / 16; ++index) {
      get_address(rows, row, column)[index] =
          make_uint4(pack_word(values, 4 * index), pack_word(values, 4 * index + 1),
                     pack_word(values, 4 * index + 2), pack_word(values, 4 * index + 3));
    }
  }

  static DE_DEVICE void store_any(const RowMajorMatrix& rows, int64_t row, int64_t column,
                                  const float (&values)[kVectorWidth]) {
    if (rows.is_aligned) return store_aligned(rows, row, column, values);
#pragma unroll
    for (int index = 0; index < kVectorWidth; ++index) {
      if (column + index < rows.stride) {
        store(rows.data, kStorage, row * rows.stride + column + index, values[index]);
      }
    }
  }

 private:
  static constexpr bool kIsFloat32 = kStorage == Storage::kFloat32;

  static DE_DEVICE uint4* get_address(const RowMajorMatrix& rows, int64_t row, int64_t column) {
    const int64_t offset = (row * rows.stride + column) * get_element_bytes(kStorage);
    return reinterpret_cast<uint4*>(static_cast<char*>(rows.data) + offset);
  }

  static DE_DEVICE uint32_t pack_word(const float (&values)[kVectorWidth], int index) {
    if constexpr (kIsFloat32) {
      return __float_as_uint(values[index]);
    } else if constexpr (kStorage == Storage::kFloat16) {
      return __half_as_ushort(__float2half(values[2 * index])) |
             uint32_t{__half_as_ushort(__float2half(values[2 * index + 1]))} << 16;
    } else {
      return __bfloat16_as_ushort(__float2bfloat16(values[2 * index])) |
             uint32_t{__bfloat16_as_ushort(__float2bfloat16(values[2 * index + 1]))} << 16;
    }
  }

  uint32_t words_[kBytes / 4];
};

// How a matrix is divided among the blocks.
struct ColumnGrid {
  int64_t row_count, rows_per_chunk;
  int width, tile_count, chunk_count;  // an empty batch has one chunk
  int lane_shift = 0;                  // 1 << lane_shift threads cover a row of a tile

  ColumnGrid(int64_t row_count, int64_t width) : row_count(row_count), width(width) {
    while (get_tile_width() < std::min<int64_t>(width, kMaxTileWidth)) ++lane_shift;
    tile_count = ceil_div(width, get_tile_width());
    // One wave of blocks, with at least four rows a thread.
    const int max_chunk_count =
        std::max(get_device_limits().sm_count * kBlocksPerSm / tile_count, 1);
    const int64_t rows_per_thread = ceil_div(row_count, max_chunk_count * get_row_step());
    rows_per_chunk = std::max<int64_t>(rows_per_thread, 4) * get_row_step();
    chunk_count = std::max<int64_t>(ceil_div(row_count, rows_per_chunk), 1);
  }

  DE_INLINE int get_tile_width() const { return kVectorWidth << lane_shift; }
  DE_INLINE int get_row_step() const { return kThreads >> lane_shift; }

  Grid get_grid() const {
    return {chunk_count * tile_count, kThreads, kThreads * kVectorWidth * sizeof(float2)};
  }

  ColumnPartials allocate_partials(Context& context) const {
    return {context.allocate_scratch<float2>(int64_t{chunk_count} * width), chunk_count, width};
  }
};

// One thread's columns and rows of its block's chunk.
class ColumnTile {
 public:
  DE_DEVICE explicit ColumnTile(const ColumnGrid& grid)
      : chunk(blockIdx.x / grid.tile_count),
        first_column(blockIdx.x % grid.tile_count * grid.get_tile_width()),
        column(first_column + threadIdx.x * kVectorWidth % grid.get_tile_width()),
        first_row(chunk * grid.rows_per_chunk),
        row_count(get_min(grid.rows_per_chunk, grid.row_count - first_row)),
        grid_(grid) {}

  // Each of the block's first threads calls `compute_entry(column)` for one column. Every thread
  // then receives the results for its own columns.
  template <class Entry, class Function>
  DE_DEVICE void broadcast_columns(Entry (&entries)[kVectorWidth], Function compute_entry) const {
    Entry* shared = get_shared_memory<Entry>();
    const int offset = threadIdx.x;
    if (offset < grid_.get_tile_width()) {
      shared[offset] =
          first_column + offset < grid_.width ? compute_entry(first_column + offset) : Entry{};
    }
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kVectorWidth; ++index) {
      entries[index] = shared[column - first_column + index];
    }
    __syncthreads();
  }

  // Calls `function(row, load_row(row))` for each of the thread's rows, with several rows' loads in
  // flight.
  template <class Load, class Function>
  DE_DEVICE void for_each_row(Load load_row, Function function) const {
    using Loaded = decltype(load_row(int64_t{}));
    constexpr int kRowCount = kBytesInFlight / sizeof(Loaded);
    if (column >= grid_.width) return;
    const int step = grid_.get_row_step();
#pragma unroll 1
    for (int first = threadIdx.x >> grid_.lane_shift; first < row_count;
         first += kRowCount * step) {
      Loaded loaded[kRowCount];
#pragma unroll
      for (int index = 0; index < kRowCount; ++index) {
        // Past the chunk's end, an earlier row is loaded and ignored.
        const int offset = first + index * step;
        loaded[index] = load_row(first_row + (offset < row_count ? offset : first));
      }
#pragma unroll
      for (int index = 0; index < kRowCount; ++index) {
        const int offset = first + index * step;
        if (offset < row_count) function(first_row + offset, loaded[index]);
      }
    }
  }

  // Stores `reduce(partials, tile_column, lane_count)` in `result` for each column of the tile.
  // Chunk i of `partials` holds the `values` of the threads that start at row i of the tile.
  template <class Reduce>
  DE_DEVICE void reduce_over_block(const float2 (&values)[kVectorWidth],
                                   const ColumnPartials& result, Reduce reduce) const {
    const ColumnPartials partials = {get_shared_memory<float2>(), grid_.get_row_step(),
                                     grid_.get_tile_width()};
#pragma unroll
    for (int index = 0; index < kVectorWidth; ++index) {
      partials.data[threadIdx.x * kVectorWidth + index] = values[index];
    }
    __syncthreads();
    const int lane_count = kThreads / kVectorWidth >> grid_.lane_shift;
    const int tile_column = threadIdx.x / lane_count;
    const float2 total = reduce(partials, tile_column, lane_count);
    if (threadIdx.x % lane_count == 0 && first_column + tile_column < grid_.width) {
      result.get(chunk, first_column + tile_column) = total;
    }
  }

  DE_DEVICE void sum_over_block(const float2 (&values)[kVectorWidth],
                                const ColumnPartials& result) const {
    reduce_over_block(values, result,
                      [](const ColumnPartials& partials, int tile_column, int lane_count) {
                        return partials.sum(tile_column, lane_count);
                      });
  }

  const int chunk, first_column, column;
  const int64_t first_row;
  const int row_count;

 private:
  const ColumnGrid& grid_;
};

// The dropout of a block's output.
struct OutputDropout : Dropout {
  uint32_t stream;

  DE_DEVICE uint64_t load_seed() const { return seed ? *seed : 0; }

  DE_DEVICE uint32_t draw_bits(uint64_t seed_value, int64_t first_element) const {
    return seed ? draw_keep_bits(*this, seed_value, stream, first_element, kVectorWidth) : 0;
  }
  DE_DEVICE void apply_bits(float (&values)[kVectorWidth], uint32_t bits) const {
    if (seed) apply_keep_bits(values, bits, *this);
  }
};

inline OutputDropout get_output_dropout(const HeadStack& stack, size_t block_index) {
  return {stack.get_linear(block_index + 1).dropout, static_cast<uint32_t>(block_index + 1)};
}

// One column's arguments of compute_norm_output. The defaults are those of an absent BatchNorm.
struct OutputCoefficients {
  float mean = 0, scale = 1, beta = 0;
};

// The kernels that merge partials give each column a warp.
inline Grid make_merge_grid(int64_t width) { return {ceil_div(width * kWarpSize, kThreads)}; }

// Returns `function(constant)`, where `constant()` is `storage` as a constant expression.
template <class Function>
auto select_storage(Storage storage, Function function) {
  using enum Storage;
  if (storage == kFloat16) return function(std::integral_constant<Storage, kFloat16>{});
  if (storage == kBFloat16) return function(std::integral_constant<Storage, kBFloat16>{});
  return function(std::integral_constant<Storage, kFloat32>{});
}

// The operands of the GEMMs, in the op's storage.
struct GemmInputs {
  RowMajorMatrix input;                      // of the first Linear, after its dropout
  std::vector<const void*> weights, biases;  // of each Linear; null where absent
};

GemmInputs prepare_gemm_inputs(const HeadStack& stack, Context& context);

// Takes the place of the GEMM of an absent first Linear.
void copy_input_rows(const HeadStack& stack, const RowMajorMatrix& source,
                     const RowMajorMatrix& target, Context& context);

// Applies the first Linear's dropout, if any, to an array with the shape of the input.
void apply_input_dropout(const HeadStack& stack, void* data, Context& context);

}  // namespace deepembed::cuda::head
