// The embedding backward pass in one launch. A block sums a slice of one table's gradient in shared
// memory, and writes it whole, zeros included.
//
// The block takes a tile of vectors at a time, one per thread. Those with equal keys are added as a
// tree within each warp, and then across warps in warp order. So sums repeat exactly, and a tile
// takes a bounded time however often an index repeats.
//
// Where there are too few slices to fill the GPU, several blocks take a chunk of the batch each,
// and add their partial sums after a grid barrier. That launch is cooperative, so the driver keeps
// all its blocks resident whatever other streams run.
#include <bit>
#include <span>

#include "cuda/embedding_backward.cuh"
#include "cuda/embedding_common.cuh"
#include "cuda/embedding_thresholds.h"
#include "cuda/grid_barrier.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kMaxTablesPerLaunch = 48;  // keeps the params within the 4 KB argument limit
constexpr int kTileSize = 512,
              kTileWarps = kTileSize / kWarpSize;  // a tile has one vector per thread
constexpr int kScanDepth = 4, kScanSize = kScanDepth * kTileSize;
constexpr int kMaxSliceLanes = 32;
constexpr int kPartialsInFlight = 4;
constexpr int kNoKey = -1;
constexpr uint32_t kNoLane = 0xFF;

struct SlicedTable : EmbeddingTable {
  int64_t chunk_rows;
  int64_t first_partial;
  int table_index, lane_shift, slice_index_count, column_slice_count, chunk_count;
};

struct SlicedParams {
  EmbeddingRows batch;
  const void* grad_output;
  GradVector* partial_sums;  // [block, slice vector] of each split table; null if none is split
  int table_count;
  int first_blocks[kMaxTablesPerLaunch];
  SlicedTable tables[kMaxTablesPerLaunch];
};

// A lookup that falls in the slice, relative to the scan's first row and the slice's first index.
struct alignas(4) Match {
  uint16_t row, index;
};

// For each warp, one byte: the lane that holds its sum for some key, or kNoLane.
using PeerLanes = AlignedArray<uint32_t, kTileWarps / 4>;

// Followed by GradVector sums[key_count] and int collectors[key_count].
struct Workspace {
  GradVector warp_sums[kTileSize];
  PeerLanes peer_lanes[kTileSize];
  Match matches[kScanSize];
  int match_counts[kTileWarps];
};
constexpr int kBytesPerKey = sizeof(GradVector) + sizeof(int);

// The vector of row `index` and lane `lane` of the slice has key (index << lane_shift) + lane.
struct Slice {
  int64_t first_index;
  int index_count, key_count;
  GradVector* sums;
  int* collectors;  // for each key of the current tile, the thread that adds the warps' sums
};

// Adds the values of equal keys into the lowest lane that has each. Returns whether this is one.
DE_DEVICE bool reduce_in_warp(int key, int key_count, GradVector& value) {
  // A ballot per bit, because __match_any_sync takes longer the more distinct keys there are.
  unsigned peers = __ballot_sync(kFullWarpMask, key != kNoKey);
  if (peers == 0) return false;
  for (int bit = 1; bit < key_count; bit *= 2) {
    const unsigned votes = __ballot_sync(kFullWarpMask, key & bit);
    peers &= key & bit ? votes : ~votes;
  }
  if (key == kNoKey) peers = 0;
  const int lane = threadIdx.x % kWarpSize;
  // Pointer jumping: each step doubles the number of peers that `value` covers.
  int next_lane = __ffs(peers & (~1u << lane)) - 1;
  while (__ballot_sync(kFullWarpMask, next_lane >= 0)) {
    const int source = next_lane >= 0 ? next_lane : lane;
    GradVector term;
#pragma unroll
    for (int column = 0; column < kGradLaneWidth; ++column) {
      term.elements[column] = __shfl_sync(kFullWarpMask, value.elements[column], source);
    }
    if (next_lane >= 0) value += term;
    next_lane = __shfl_sync(kFullWarpMask, next_lane, source);
  }
  return __ffs(peers) - 1 == lane;
}

// slice.sums[key] += value, for all threads of the block.
DE_DEVICE void add_tile(Workspace& workspace, const Slice& slice, int key, GradVector value) {
  const bool is_leader = reduce_in_warp(key, slice.key_count, value);
  if (is_leader) {
    workspace.warp_sums[threadIdx.x] = value;
    workspace.peer_lanes[threadIdx.x] = {~0u, ~0u, ~0u, ~0u};
    atomicExch(&slice.collectors[key], threadIdx.x);  // the sum does not depend on which one wins
  }
  __syncthreads();
  const int collector = is_leader ? slice.collectors[key] : -1;
  if (is_leader) {
    auto* lanes = reinterpret_cast<uint8_t*>(&workspace.peer_lanes[collector]);
    lanes[threadIdx.x / kWarpSize] = threadIdx.x % kWarpSize;
  }
  __syncthreads();
  if (collector == static_cast<int>(threadIdx.x)) {
    const PeerLanes lanes = workspace.peer_lanes[collector];
    GradVector sum = {};
#pragma unroll
    for (int word = 0; word < kTileWarps / 4; ++word) {
      if (lanes.elements[word] == ~0u) continue;
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        const uint32_t lane = lanes.elements[word] >> 8 * byte & 0xFF;
        if (lane != kNoLane) sum += workspace.warp_sums[(4 * word + byte) * kWarpSize + lane];
      }
    }
    slice.sums[key] += sum;
  }
  __syncthreads();
}

// Lists the lookups of `row_count` rows that fall in the slice, in order, and returns their count.
DE_DEVICE int list_matches(Workspace& workspace, const EmbeddingRows& batch,
                           const SlicedTable& table, const Slice& slice, int64_t first_row,
                           int row_count, DataErrors* errors) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const auto get_row = [&](int step) { return (warp * kScanDepth + step) * kWarpSize + lane; };
  int64_t indices[kScanDepth];
#pragma unroll
  for (int step = 0; step < kScanDepth; ++step) {
    indices[step] =
        batch.get_index(first_row + get_min(get_row(step), row_count - 1), table.table_index);
  }
  unsigned votes[kScanDepth];
  int warp_count = 0;
#pragma unroll
  for (int step = 0; step < kScanDepth; ++step) {
    if (slice.first_index == 0 && !is_valid_index(indices[step], table.cardinality)) {
      report_error(errors->index, indices[step], table.table_index, table.cardinality);
    }
    const bool is_match = get_row(step) < row_count && indices[step] >= slice.first_index &&
                          indices[step] < slice.first_index + slice.index_count;
    votes[step] = __ballot_sync(kFullWarpMask, is_match);
    warp_count += __popc(votes[step]);
  }
  if (lane == 0) workspace.match_counts[warp] = warp_count;
  __syncthreads();
  int position = 0, match_count = 0;
#pragma unroll
  for (int other_warp = 0; other_warp < kTileWarps; ++other_warp) {
    if (other_warp == warp) position = match_count;
    match_count += workspace.match_counts[other_warp];
  }
#pragma unroll
  for (int step = 0; step < kScanDepth; ++step) {
    if (votes[step] >> lane & 1) {
      workspace.matches[position + __popc(votes[step] & ((1u << lane) - 1))] = {
          static_cast<uint16_t>(get_row(step)),
          static_cast<uint16_t>(indices[step] - slice.first_index)};
    }
    position += __popc(votes[step]);
  }
  __syncthreads();
  return match_count;
}

// Adds `chunk`'s range of the keys over all chunks, and calls write_sum(key, sum) for each. A group
// of threads shares a key, so that about one batch of loads is enough.
template <class WriteSum>
DE_DEVICE void add_partial_sums(const GradVector* partial_sums, int stride, int key_count,
                                int chunk, int chunk_count, WriteSum write_sum) {
  int group_shift = 0;
  while ((1 << group_shift) < kWarpSize && (kPartialsInFlight << group_shift) < chunk_count) {
    ++group_shift;
  }
  const int group_size = 1 << group_shift, rank = threadIdx.x & (group_size - 1);
  const int keys_per_chunk = (key_count + chunk_count - 1) / chunk_count;
  const int end = get_min((chunk + 1) * keys_per_chunk, key_count);
  for (int first_key = chunk * keys_per_chunk; first_key < end;
       first_key += kTileSize >> group_shift) {
    const int key = first_key + (threadIdx.x >> group_shift);
    GradVector sum = {};
    for (int base = rank; key < end && base < chunk_count; base += kPartialsInFlight * group_size) {
      GradVector terms[kPartialsInFlight] = {};
#pragma unroll
      for (int offset = 0; offset < kPartialsInFlight; ++offset) {
        const int source = base + offset * group_size;
        if (source < chunk_count) terms[offset] = partial_sums[source * stride + key];
      }
#pragma unroll
      for (const GradVector& term : terms) sum += term;
    }
    for (int distance = 1; distance < group_size; distance *= 2) {
#pragma unroll
      for (float& element : sum.elements) {
        element += __shfl_xor_sync(kFullWarpMask, element, distance);
      }
    }
    if (rank == 0 && key < end) write_sum(key, sum);
  }
}

__global__ void __launch_bounds__(kTileSize, 2)
    embedding_backward_sliced_kernel(const __grid_constant__ SlicedParams params,
                                     DataErrors* errors) {
  const EmbeddingRows& batch = params.batch;
  const int local_index = find_segment(params.first_blocks, params.table_count, blockIdx.x);
  const SlicedTable& table = params.tables[local_index];
  const unsigned block = blockIdx.x - params.first_blocks[local_index];
  const unsigned chunk = block % table.chunk_count, slice_number = block / table.chunk_count;
  const int lane_shift = table.lane_shift, lane_mask = (1 << lane_shift) - 1;
  const int64_t first_lane = int64_t{slice_number % table.column_slice_count} << lane_shift;
  const auto has_lane = [&](int64_t lane) { return lane * kGradLaneWidth < table.width; };

  Workspace& workspace = *get_shared_memory<Workspace>();
  Slice slice;
  slice.first_index = int64_t{slice_number / table.column_slice_count} * table.slice_index_count;
  slice.index_count =
      get_min<int64_t>(table.slice_index_count, table.cardinality - slice.first_index);
  slice.key_count = slice.index_count << lane_shift;
  slice.sums = reinterpret_cast<GradVector*>(&workspace + 1);
  slice.collectors = reinterpret_cast<int*>(slice.sums + slice.key_count);
  for (int key = threadIdx.x; key < slice.key_count; key += kTileSize) slice.sums[key] = {};

  const int slice_lane = threadIdx.x & lane_mask;
  const bool is_active = has_lane(first_lane + slice_lane);
  const TableLane<kGradLaneWidth> table_lane(batch, table, table.table_index,
                                             first_lane + slice_lane);
  const bool has_all_indices = slice.index_count == table.cardinality;
  const int64_t end_row = get_min((chunk + 1) * table.chunk_rows, batch.row_count);
  for (int64_t first_row = chunk * table.chunk_rows; first_row < end_row; first_row += kScanSize) {
    int count = get_min<int64_t>(kScanSize, end_row - first_row);
    if (!has_all_indices) {
      count = list_matches(workspace, batch, table, slice, first_row, count, errors);
    }
    for (int first = 0; first < count; first += kTileSize >> lane_shift) {
      const int position = first + (threadIdx.x >> lane_shift);
      int key = kNoKey;
      GradVector value = {};
      if (is_active && position < count) {
        // Without a list, the gradient's load does not wait for the index's.
        const int64_t row =
            first_row + (has_all_indices ? position : workspace.matches[position].row);
        const int64_t index = has_all_indices ? batch.get_index(row, table.table_index)
                                              : workspace.matches[position].index;
        value = table_lane.view_output(params.grad_output).load_row(row);
        table_lane.apply_dropout(row, value);
        if (is_valid_index(index, table.cardinality)) {
          key = (index << lane_shift) + slice_lane;
        } else {
          report_error(errors->index, index, table.table_index, table.cardinality);
        }
      }
      add_tile(workspace, slice, key, value);
    }
  }

  // Without any tile there was no barrier, but then each thread reads only its own zeros.
  const int stride = table.slice_index_count << lane_shift;
  if (table.chunk_count > 1) {
    GradVector* partial_sums = params.partial_sums + table.first_partial + block * stride;
    for (int key = threadIdx.x; key < slice.key_count; key += kTileSize) {
      partial_sums[key] = slice.sums[key];
    }
  } else if (is_active) {
    const auto grad = table_lane.view_table();
    for (int key = threadIdx.x; key < slice.key_count; key += kTileSize) {
      grad.store_row(slice.first_index + (key >> lane_shift), slice.sums[key]);
    }
  }
  if (!params.partial_sums) return;
  sync_grid();
  if (table.chunk_count == 1) return;
  add_partial_sums(params.partial_sums + table.first_partial + (block - chunk) * stride, stride,
                   slice.key_count, chunk, table.chunk_count, [&](int key, const GradVector& sum) {
                     const int64_t lane = first_lane + (key & lane_mask);
                     if (!has_lane(lane)) return;
                     TableLane<kGradLaneWidth>(batch, table, table.table_index, lane)
                         .view_table()
                         .store_row(slice.first_index + (key >> lane_shift), sum);
                   });
}

// Returns the tiles that a block may add, so that all blocks are resident at once, or
// `max_tile_count` if the batch should not be split.
int64_t choose_tiles_per_block(int64_t max_tile_count, int64_t total_tile_count, const Grid& grid) {
  if (max_tile_count <= kMaxUnsplitTiles) return max_tile_count;
  // Rounding a slice's chunk count up takes less than one more block.
  const int64_t spare_block_count =
      count_resident_blocks(embedding_backward_sliced_kernel, grid) - grid.block_count;
  if (spare_block_count <= 0) return max_tile_count;
  return std::min(max_tile_count, ceil_div(total_tile_count, spare_block_count));
}

void launch_sliced(const EmbeddingBackward& args, std::span<const int> table_indices,
                   DataErrors* errors, Context& context) {
  SlicedParams params = {args, args.grad_output, nullptr, static_cast<int>(table_indices.size())};
  const int slice_capacity = get_slice_capacity();
  const auto count_tiles = [&](const TableSlicing& slicing) {
    return std::max<int64_t>(ceil_div(args.row_count << slicing.lane_shift, kTileSize), 1);
  };
  TableSlicing slicings[kMaxTablesPerLaunch];
  Grid grid = {0, kTileSize};
  int64_t max_tile_count = 0, total_tile_count = 0;
  for (int local_index = 0; local_index < params.table_count; ++local_index) {
    const TableSlicing& slicing = slicings[local_index] =
        slice_table(args.tables[table_indices[local_index]], args.row_count, slice_capacity);
    const int64_t key_count = slicing.index_count << slicing.lane_shift;
    grid.shared_bytes =
        std::max<int64_t>(grid.shared_bytes, sizeof(Workspace) + key_count * kBytesPerKey);
    grid.block_count += slicing.count_slices();
    max_tile_count = std::max(max_tile_count, count_tiles(slicing));
    total_tile_count += slicing.count_slices() * count_tiles(slicing);
  }

  const int64_t tiles_per_block = choose_tiles_per_block(max_tile_count, total_tile_count, grid);
  int64_t partial_count = 0;
  grid.block_count = 0;
  for (int local_index = 0; local_index < params.table_count; ++local_index) {
    const TableSlicing& slicing = slicings[local_index];
    const int chunk_count = ceil_div(count_tiles(slicing), tiles_per_block);
    params.first_blocks[local_index] = grid.block_count;
    params.tables[local_index] = {args.tables[table_indices[local_index]],
                                  ceil_div(args.row_count, chunk_count),
                                  partial_count,
                                  table_indices[local_index],
                                  slicing.lane_shift,
                                  slicing.index_count,
                                  static_cast<int>(slicing.column_slice_count),
                                  chunk_count};
    const int64_t block_count = slicing.count_slices() * chunk_count;
    grid.block_count += block_count;
    if (chunk_count > 1) partial_count += block_count * slicing.index_count << slicing.lane_shift;
  }
  grid.is_cooperative = partial_count > 0;
  if (grid.is_cooperative) {
    params.partial_sums = context.allocate_scratch<GradVector>(partial_count);
  }
  launch(embedding_backward_sliced_kernel, grid, context, params, errors);
}

}  // namespace

int get_slice_capacity() {
  const int64_t free_bytes = get_device_limits().shared_bytes - sizeof(Workspace);
  return std::min(kMaxSliceVectors, free_bytes / kBytesPerKey);
}

TableSlicing slice_table(const EmbeddingTable& table, int64_t batch_rows, int slice_capacity) {
  const int64_t lane_count = ceil_div(table.width, kGradLaneWidth);
  // Two lanes fill a 32-byte sector. A table no wider than that gains more from more blocks.
  const int64_t min_lanes = lane_count <= 2 ? 1 : kMinSliceLanes;
  const int64_t max_lanes = std::min<int64_t>(kMaxSliceLanes, std::bit_ceil<uint64_t>(lane_count));
  // If a slice can hold every row, it is as wide as lets the batch fit in one tile.
  const int64_t row_count = std::max<int64_t>(batch_rows, 1);
  const int64_t lanes = table.cardinality * min_lanes <= slice_capacity
                            ? std::min(kTileSize / row_count, slice_capacity / table.cardinality)
                            : kMaxSkewedVectors / row_count;
  const int lane_shift =
      std::bit_width<uint64_t>(std::min(std::max(lanes, min_lanes), max_lanes)) - 1;
  const int64_t index_slice_count = ceil_div(table.cardinality, slice_capacity >> lane_shift);
  return {lane_shift, static_cast<int>(ceil_div(table.cardinality, index_slice_count)),
          ceil_div(lane_count, 1 << lane_shift), index_slice_count};
}

void run_sliced_backward(const EmbeddingBackward& args, const std::vector<int>& table_indices,
                         DataErrors* errors, Context& context) {
  for (std::span<const int> remaining = table_indices; !remaining.empty();) {
    const size_t count = std::min<size_t>(kMaxTablesPerLaunch, remaining.size());
    launch_sliced(args, remaining.first(count), errors, context);
    remaining = remaining.subspan(count);
  }
}

}  // namespace deepembed::cuda
