// Sums the gradients of sorted lookups, at a cost that does not depend on the indices.
//
// A thread adds one lane of a fixed chunk of one table's sorted entries, in order. A run of equal
// keys that lies inside the chunk is complete, and is written. The chunk's first and last runs go
// to a carry buffer, which is the input of the next, much smaller, launch of the same kernel.
//
// The caller supplies both ends. Each is a trivially copyable struct with a method
// `open_lane(const SortedTable& table, int64_t lane)`, which returns a function for that lane:
// - the Reader's, `(batch_rows[kLoadsInFlight], values[kLoadsInFlight])`, loads lookups' gradients;
// - the Writer's, `(index, sum)`, is called exactly once for each table row that the plan touches.
#pragma once

#include "cuda/embedding_common.cuh"
#include "cuda/embedding_sort.cuh"
#include "cuda/embedding_thresholds.h"

namespace deepembed::cuda {

constexpr int kLoadsInFlight = 8;
constexpr int kReduceThreads = 128;

struct ReductionLevel {
  int entry_count, chunk_size, chunk_count;  // per table
  const uint32_t* keys;                      // [table_count, entry_count]
  const uint32_t* batch_offsets;             // the same shape; the first level's input
  const GradVector* values;                  // [entry_count, lane_count]; a later level's input
  uint32_t* carry_keys;                      // [table_count, 2 * chunk_count]
  GradVector* carry_values;                  // [2 * chunk_count, lane_count]
};

template <bool kIsFirstLevel, class Reader, class Writer>
__global__ void __launch_bounds__(kReduceThreads, 4)
    embedding_backward_reduce_kernel(const __grid_constant__ SortPlan plan,
                                     const ReductionLevel level,
                                     const __grid_constant__ Reader reader,
                                     const __grid_constant__ Writer writer) {
  const int64_t chunk = get_global_thread_index() / plan.lane_count;
  const int64_t lane = get_global_thread_index() % plan.lane_count;
  if (chunk >= level.chunk_count) return;
  const int local_index = find_segment(plan.first_lanes, plan.table_count, lane);
  const SortedTable& table = plan.tables[local_index];
  const int64_t table_lane = lane - plan.first_lanes[local_index];
  const auto read_lookups = reader.open_lane(table, table_lane);
  const auto write_row = writer.open_lane(table, table_lane);
  const auto write_run = [&](uint32_t key, const GradVector& sum) {
    const uint32_t offset = key - table.first_key;
    if (offset < table.index_count) write_row(table.first_index + offset, sum);
  };

  const int table_begin = local_index * level.entry_count;
  const int begin = chunk * level.chunk_size;
  const int end = get_min(begin + level.chunk_size, level.entry_count);
  const bool is_last_level = level.chunk_count == 1;
  const uint32_t first_key = level.keys[table_begin + begin];
  uint32_t key = first_key;
  GradVector sum = {}, first_sum = {};
  for (int base = begin; base < end; base += kLoadsInFlight) {
    uint32_t keys[kLoadsInFlight];
    int64_t batch_rows[kLoadsInFlight];
    GradVector values[kLoadsInFlight];
#pragma unroll
    for (int offset = 0; offset < kLoadsInFlight; ++offset) {
      const int entry = get_min(base + offset, end - 1);
      keys[offset] = level.keys[table_begin + entry];
      if constexpr (kIsFirstLevel) {
        batch_rows[offset] = plan.first_row + level.batch_offsets[table_begin + entry];
      } else {
        values[offset] = level.values[entry * plan.lane_count + lane];
      }
    }
    if constexpr (kIsFirstLevel) read_lookups(batch_rows, values);
#pragma unroll
    for (int offset = 0; offset < kLoadsInFlight; ++offset) {
      if (base + offset >= end) break;
      if (keys[offset] != key) {
        if (key == first_key && !is_last_level) {
          first_sum = sum;
        } else {
          write_run(key, sum);
        }
        key = keys[offset];
        sum = {};
      }
      sum += values[offset];
    }
  }
  if (is_last_level) return write_run(key, sum);
  if (table_lane == 0) {
    uint32_t* carry_keys = level.carry_keys + 2 * (local_index * level.chunk_count + chunk);
    carry_keys[0] = first_key;
    carry_keys[1] = key;
  }
  level.carry_values[2 * chunk * plan.lane_count + lane] = first_sum;
  level.carry_values[(2 * chunk + 1) * plan.lane_count + lane] = sum;
}

// The Writer of dense gradients, which zero_gradients must have cleared.
struct DenseGradWriter {
  EmbeddingRows batch;
  bool accumulates;  // onto the sums of earlier batch rows

  DE_DEVICE auto open_lane(const SortedTable& table, int64_t lane) const {
    const auto view = TableLane<kGradLaneWidth>(batch, table, table.table_index, lane).view_table();
    return [view, this](int64_t index, GradVector sum) {
      if (accumulates) sum += view.load_row(index);
      view.store_row(index, sum);
    };
  }
};

void zero_gradients(const EmbeddingLookup& args, const std::vector<int>& table_indices,
                    Context& context);

// A launch's latency grows with its chunks, so this is the smallest size that adds no level.
inline int choose_chunk_size(int entry_count) {
  const auto count_levels = [&](int chunk_size) {
    int level_count = 1;
    for (int count = entry_count; count > chunk_size; count = 2 * ceil_div(count, chunk_size)) {
      ++level_count;
    }
    return level_count;
  };
  int chunk_size = kLoadsInFlight;
  while (count_levels(chunk_size) > count_levels(kMaxChunkSize)) chunk_size += kLoadsInFlight;
  return chunk_size;
}

// `entries` is the result of sort_lookups for `plan`.
template <class Reader, class Writer>
void reduce_sorted_lookups(const SortPlan& plan, KeyValuePairs entries, const Reader& reader,
                           const Writer& writer, Context& context) {
  ReductionLevel level = {.entry_count = plan.row_count,
                          .chunk_size = choose_chunk_size(plan.row_count),
                          .keys = entries.keys,
                          .batch_offsets = entries.values};
  auto kernel = embedding_backward_reduce_kernel<true, Reader, Writer>;
  while (true) {
    level.chunk_count = ceil_div(level.entry_count, level.chunk_size);
    const int carry_count = 2 * level.chunk_count;
    if (level.chunk_count > 1) {
      level.carry_keys = context.allocate_scratch<uint32_t>(plan.table_count * carry_count);
      level.carry_values = context.allocate_scratch<GradVector>(carry_count * plan.lane_count);
    }
    const Grid grid = {ceil_div(level.chunk_count * plan.lane_count, kReduceThreads),
                       kReduceThreads};
    launch(kernel, grid, context, plan, level, reader, writer);
    if (level.chunk_count == 1) return;
    kernel = embedding_backward_reduce_kernel<false, Reader, Writer>;
    level.entry_count = carry_count;
    level.keys = level.carry_keys;
    level.values = level.carry_values;
  }
}

}  // namespace deepembed::cuda
