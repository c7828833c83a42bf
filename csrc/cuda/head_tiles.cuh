// What both persistent kernels of the head share: a 32 x 32 tile of a float32 GEMM, and the launch.
//
// A kernel runs the head's Linears as stages, with a grid barrier between them. The tasks of a
// stage are tiles. A tile's epilogue writes partial sums over its rows. The next stage merges
// those, and applies BatchNorm, the activation and dropout while it loads its operands. So a block
// of the head costs one barrier. Every sum has a fixed order.
//
// An operand passes through registers to shared memory in chunks of four 32 x 32 subtiles along k,
// in its global layout. Four groups of 64 threads each take a quarter of k, at 4 x 4 results a
// thread. Indices have 32 bits, which the limits in head_dispatch.h allow.
#pragma once

#include <vector>

#include "cuda/grid_barrier.cuh"
#include "cuda/head_common.cuh"
#include "cuda/head_dispatch.h"

namespace deepembed::cuda::head {

constexpr int kTile = kPersistentTileSize, kSubtileCount = 4, kChunkK = kSubtileCount * kTile;
constexpr int kPitch = kTile + 4;  // keeps float4 accesses aligned and free of bank conflicts
constexpr int kGroupCount = kThreads / 64;
constexpr int kMaxStagesPerLaunch = 5;  // a deeper head takes several launches
constexpr int kMaxClusterSize = 8;      // the portable limit

using Chunk = float[kSubtileCount][kTile][kPitch];
static_assert(kGroupCount <= kSubtileCount, "a Chunk also holds each group's partial tile");

struct Matrix {
  void* data;
  Storage storage;
  int row_count, column_count, stride;
  bool is_vectorized;  // float32, with rows that are aligned and padded to a float4

  Matrix() = default;
  Matrix(const void* data, Storage storage, int64_t row_count, int64_t column_count, int64_t stride)
      : data(const_cast<void*>(data)),
        storage(storage),
        row_count(row_count),
        column_count(column_count),
        stride(stride),
        is_vectorized(storage == Storage::kFloat32 && stride % 4 == 0 && is_vector_aligned(data)) {}

  DE_DEVICE bool contains(int row, int column) const {
    return row < row_count && column < column_count;
  }

  // Loads those of the four columns from `column` that exist.
  DE_DEVICE void load_vector(int row, int column, float (&values)[4]) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (contains(row, column + index)) {
        values[index] = load(data, storage, row * stride + column + index);
      }
    }
  }

  // Stores those of the four columns from `column` that exist, `offset` elements further on.
  DE_DEVICE void store_vector(int row, int column, const float (&values)[4], int offset = 0) const {
    if (!contains(row, column)) return;
    const uint32_t first = offset + row * stride + column;
    if (is_vectorized) {
      static_cast<float4*>(data)[first / 4] =
          make_float4(values[0], values[1], values[2], values[3]);
      return;
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (column + index < column_count) {
        store(data, storage, first + index, values[index]);
      }
    }
  }
};

inline Matrix make_dense_matrix(const void* data, int64_t row_count, int64_t column_count,
                                Storage storage = Storage::kFloat32) {
  return {data, storage, row_count, column_count, column_count};
}

inline Matrix make_padded_matrix(const float* data, int64_t row_count, int64_t column_count) {
  return {data, Storage::kFloat32, row_count, column_count, get_saved_width(column_count)};
}

// The op's input, or the preactivations of the block before Linear `stage_index`.
inline Matrix get_stage_input(const HeadStack& stack, size_t stage_index) {
  const int64_t width = stack.get_linear(stage_index).input_width;
  if (stage_index == 0) {
    return make_dense_matrix(stack.input, stack.row_count, width, stack.storage);
  }
  return make_padded_matrix(stack.blocks[stage_index - 1].preactivations, stack.row_count, width);
}

inline ColumnPartials allocate_tile_partials(int64_t row_count, int64_t width, Context& context) {
  const int tile_count = ceil_div(row_count, kTile);
  return {context.allocate_scratch<float2>(tile_count * width), tile_count,
          static_cast<int>(width)};
}

DE_DEVICE void read_vector(float (&values)[4], const float* source) {
  const float4 vector = *reinterpret_cast<const float4*>(source);
  values[0] = vector.x, values[1] = vector.y, values[2] = vector.z, values[3] = vector.w;
}

// A thread's four columns of one row of a tile.
struct TilePosition {
  int row, column;

  // Adjacent lanes access adjacent memory.
  static DE_DEVICE TilePosition get_row_major() {
    return {static_cast<int>(threadIdx.x / 8), static_cast<int>(threadIdx.x % 8 * 4)};
  }
  // A warp holds all rows of its columns.
  static DE_DEVICE TilePosition get_column_major() {
    return {static_cast<int>(threadIdx.x % kWarpSize),
            static_cast<int>(threadIdx.x / kWarpSize * 4)};
  }
};

// The matrix indices of a thread's four columns in each subtile of a chunk. The chunk starts at `k`
// along one axis, and at `offset` along the other.
struct ChunkIndex {
  bool is_k_along_rows;
  int offset, k, k_end;

  static DE_DEVICE int count_subtiles(int k, int k_end) {
    return get_min((k_end - k + kTile - 1) >> 5, kSubtileCount);
  }
  DE_DEVICE bool has_subtile(int subtile) const { return k + subtile * kTile < k_end; }
  DE_DEVICE int get_row(int subtile) const {
    return TilePosition::get_row_major().row + (is_k_along_rows ? k + subtile * kTile : offset);
  }
  DE_DEVICE int get_column(int subtile) const {
    return TilePosition::get_row_major().column + (is_k_along_rows ? offset : k + subtile * kTile);
  }
  DE_DEVICE int get_clamped_row_offset(const Matrix& matrix, int subtile) const {
    const int row_end = is_k_along_rows ? k_end : matrix.row_count;
    return get_min(get_row(subtile), row_end - 1) * matrix.stride;
  }
};

// A thread's part of a chunk.
struct Fragment {
  float values[kSubtileCount][4];

  // Does not wait for the data. Half-precision values stay as bits until `widen_values`.
  DE_DEVICE void fetch(const Matrix& matrix, const ChunkIndex& index) {
    if (matrix.is_vectorized) {
      fetch_vectors(matrix, index);
    } else if (matrix.storage == Storage::kFloat32) {
      fetch_scalars(matrix, index, Storage::kFloat32);
    } else {
      fetch_scalars(matrix, index, Storage::kFloat16);  // any 16-bit type
    }
  }

  // Indices are clamped, because predicated loads compile to several times the instructions.
  DE_DEVICE void fetch_vectors(const Matrix& matrix, const ChunkIndex& index) {
    const float* source = static_cast<const float*>(matrix.data);
    const int last_column = (matrix.column_count - 1) & ~3;
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      const int column = get_min(index.get_column(subtile), last_column);
      read_vector(values[subtile],
                  source + (index.get_clamped_row_offset(matrix, subtile) + column));
    }
  }

  DE_DEVICE void fetch_scalars(const Matrix& matrix, const ChunkIndex& index, Storage storage) {
#pragma unroll
    for (int element = 0; element < 4 * kSubtileCount; ++element) {
      const int subtile = element / 4;
      const int column = get_min(index.get_column(subtile) + element % 4, matrix.column_count - 1);
      values[subtile][element % 4] = __uint_as_float(
          load_bits(matrix.data, storage, index.get_clamped_row_offset(matrix, subtile) + column));
    }
  }

  DE_DEVICE void widen_values(Storage storage) {
    if (storage == Storage::kFloat32) return;
#pragma unroll
    for (int element = 0; element < 4 * kSubtileCount; ++element) {
      float& value = values[element / 4][element % 4];
      value = widen_to_float(__float_as_uint(value), storage);
    }
  }

  // Calls `transform(subtile, values)`, then stores the values, with zeros from k_end on. Values
  // outside the matrix along the other axis reach only results that are discarded.
  template <class Transform>
  DE_DEVICE void store_to_shared(Chunk& chunk, const ChunkIndex& index, Transform transform) {
    const TilePosition position = TilePosition::get_row_major();
#pragma unroll
    for (int subtile = 0; subtile < kSubtileCount; ++subtile) {
      if (subtile > 0 && !index.has_subtile(subtile)) break;
      float (&vector)[4] = values[subtile];
      transform(subtile, vector);
      reinterpret_cast<float4&>(chunk[subtile][position.row][position.column]) =
          make_float4(vector[0], vector[1], vector[2], vector[3]);
    }
    const int k_size = index.k_end - index.k, remainder = k_size & (kTile - 1);
    if (k_size > kChunkK || remainder == 0) return;
#pragma unroll
    for (int column = position.column; column < position.column + 4; ++column) {
      if ((index.is_k_along_rows ? position.row : column) >= remainder) {
        chunk[k_size / kTile][position.row][column] = 0;
      }
    }
  }
};

// The dropout of a stage's input.
struct StageDropout : Dropout {
  uint32_t stream;
  int width;

  DE_DEVICE uint32_t draw_bits(uint64_t seed_value, int row, int column, int count) const {
    return draw_keep_bits(*this, seed_value, stream, row * width + column, count);
  }

  // Byte s of the result holds the keep bits of subtile s. Two adjacent lanes cover eight columns,
  // so each draws for every other subtile, and they exchange the results.
  DE_DEVICE uint32_t draw_chunk_bits(uint64_t seed_value, const ChunkIndex& index) const {
    if (!seed) return 0;
    const int parity = threadIdx.x % 2;
    uint32_t bits = 0;
#pragma unroll 1
    for (int subtile = parity; subtile < kSubtileCount && index.has_subtile(subtile);
         subtile += 2) {
      const int column = index.get_column(subtile) - 4 * parity;
      bits |= (draw_bits(seed_value, index.get_row(subtile), column, 8) & 0xFF) << 8 * subtile;
    }
    return (bits | __shfl_xor_sync(kFullWarpMask, bits, 1)) >> 4 * parity;
  }
};

inline StageDropout get_stage_dropout(const HeadStack& stack, size_t stage_index) {
  const HeadLinear& linear = stack.get_linear(stage_index);
  return {linear.dropout, static_cast<uint32_t>(stage_index), static_cast<int>(linear.input_width)};
}

// How the rows of a subtile in shared memory are laid out.
enum class Layout { kContiguousK, kStridedK };

class Accumulator {
 public:
  // With kColumnCount = 1, only the tile's first eight columns are computed.
  template <Layout kLayoutA, Layout kLayoutB, int kColumnCount = 4>
  DE_DEVICE void accumulate(const Chunk& a, const Chunk& b, int subtile_count) {
#pragma unroll 1
    for (int subtile = 0; subtile < subtile_count; ++subtile) {
#pragma unroll
      for (int step = 0; step < kTile / 4 / kGroupCount; ++step) {
        const int k = 4 * (step * kGroupCount + get_group());
        float a_values[4][4], b_values[4][4];
        read_operand<kLayoutA, 4>(a_values, a[subtile], get_thread_row(), k);
        read_operand<kLayoutB, kColumnCount>(b_values, b[subtile], get_thread_column(), k);
#pragma unroll
        for (int index = 0; index < 16 * kColumnCount; ++index) {
          const int row = index % 4, column = index / 4 % kColumnCount;
          const int k_offset = index / 4 / kColumnCount;
          sums_[row][column] += a_values[row][k_offset] * b_values[column][k_offset];
        }
      }
    }
  }

  // No thread may still be reading `partial_tiles` as an operand.
  DE_DEVICE void write_partial_tile(Chunk& partial_tiles, Layout layout_a, Layout layout_b) const {
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      partial_tiles[get_group()][get_line(layout_a, get_thread_row(), index / 4)][get_line(
          layout_b, get_thread_column(), index % 4)] = sums_[index / 4][index % 4];
    }
  }

  static DE_DEVICE void sum_partial_tiles(float (&values)[4], const Chunk& partial_tiles,
                                          TilePosition position) {
    float partials[kGroupCount][4];
#pragma unroll
    for (int group = 0; group < kGroupCount; ++group) {
      read_vector(partials[group], &partial_tiles[group][position.row][position.column]);
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      values[index] =
          (partials[0][index] + partials[1][index]) + (partials[2][index] + partials[3][index]);
    }
  }

 private:
  // Lanes are in Z order, because a 16-byte shared load takes half as many cycles when each lane
  // has the address of lane ^ 1, or each has that of lane ^ 2.
  static DE_DEVICE int get_thread_row() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 & 6); }
  static DE_DEVICE int get_thread_column() { return (threadIdx.x & 1) | (threadIdx.x >> 1 & 6); }
  static DE_DEVICE int get_group() { return threadIdx.x / 64; }

  // A line is a row of the result for operand A, and a column for operand B.
  static DE_DEVICE int get_line(Layout layout, int thread_line, int index) {
    return layout == Layout::kContiguousK ? thread_line + 8 * index : 4 * thread_line + index;
  }

  // values[line index][k offset]
  template <Layout kLayout, int kLineCount>
  static DE_DEVICE void read_operand(float (&values)[4][4], const float (&subtile)[kTile][kPitch],
                                     int thread_line, int k) {
#pragma unroll
    for (int index = 0; index < kLineCount; ++index) {
      if constexpr (kLayout == Layout::kContiguousK) {
        read_vector(values[index], &subtile[get_line(kLayout, thread_line, index)][k]);
      } else {
        float lines[4];
        read_vector(lines, &subtile[k + index][get_line(kLayout, thread_line, 0)]);
#pragma unroll
        for (int line = 0; line < 4; ++line) values[line][index] = lines[line];
      }
    }
  }

  float sums_[4][4] = {};
};

// Every lane gets each of the warp's sums.
template <int kCount>
DE_DEVICE void sum_over_warp(float (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      values[index] += __shfl_xor_sync(kFullWarpMask, values[index], distance);
    }
  }
}

// Calls `function(column, lane_count, is_writer)` in every thread, with `lane_count` adjacent lanes
// on each column of [begin, end), of which one is the writer.
template <class Function>
DE_DEVICE void for_each_column(int begin, int end, Function function) {
  const int count = end - begin;
  const int shift = count <= 32 ? 3 : count <= 64 ? 2 : count <= 128 ? 1 : 0;
#pragma unroll 1
  for (int first = begin; first < end; first += kThreads >> shift) {
    const int column = first + (threadIdx.x >> shift), lane_count = 1 << shift;
    function(get_min(column, end - 1), lane_count,
             column < end && (threadIdx.x & (lane_count - 1)) == 0);
  }
}

template <class Stage>
struct PersistentParams {
  const int64_t* seed;  // null without dropout
  int stage_count;
  bool is_one_cluster;
  Stage stages[kMaxStagesPerLaunch];

  // Calls `run_stage(stage, seed)` for each stage, with a barrier across the grid between them.
  template <class Function>
  DE_DEVICE void for_each_stage(Function run_stage) const {
    const uint64_t seed_value = seed ? *seed : 0;
#pragma unroll 1
    for (int index = 0; index < stage_count; ++index) {
      if (index > 0) is_one_cluster ? sync_cluster() : sync_grid();
      // The shuffle tells the compiler that it may keep the stage's fields in uniform registers.
      run_stage(stages[__shfl_sync(kFullWarpMask, index, 0)], seed_value);
    }
  }
};

// The hardware starts a cluster or a cooperative grid only when all its blocks can be resident, so
// the barriers cannot deadlock with kernels on other streams.
template <class Stage>
void launch_stages(void (*kernel)(PersistentParams<Stage>), const std::vector<Stage>& stages,
                   int64_t shared_bytes, Context& context) {
  Grid grid = {.thread_count = kThreads, .shared_bytes = shared_bytes};
  const int64_t max_block_count = count_resident_blocks(kernel, grid);
  for (size_t first = 0; first < stages.size(); first += kMaxStagesPerLaunch) {
    PersistentParams<Stage> params = {};
    params.stage_count = std::min<size_t>(stages.size() - first, kMaxStagesPerLaunch);
    grid.block_count = 0;
    for (int index = 0; index < params.stage_count; ++index) {
      const Stage& stage = params.stages[index] = stages[first + index];
      if (stage.dropout.seed) params.seed = stage.dropout.seed;
      grid.block_count = std::clamp<int64_t>(stage.task_count, grid.block_count, max_block_count);
    }
    const bool has_barrier = params.stage_count > 1;
    params.is_one_cluster = has_barrier && grid.block_count <= kMaxClusterSize &&
                            get_device_limits().compute_capability == 90;
    grid.cluster_size = params.is_one_cluster ? grid.block_count : 1;
    grid.is_cooperative = has_barrier && !params.is_one_cluster;
    launch(kernel, grid, context, params);
  }
}

}  // namespace deepembed::cuda::head
