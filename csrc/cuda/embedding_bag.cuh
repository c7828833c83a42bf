// What the pooled embedding kernels share: the division of a grid between tables, and bag ranges.
#pragma once

#include "cuda/data_errors.cuh"
#include "cuda/embedding_common.cuh"

namespace deepembed::cuda {

constexpr int kBagLaneWidth = kGradLaneWidth;

struct BagTable : EmbeddingTable {
  Bags bags;

  DE_INLINE int64_t count_lanes() const { return ceil_div(width, kBagLaneWidth); }
};

// The tables of one launch. Each has whole blocks, so a warp reads one descriptor.
template <class Table>
struct TableGrid {
  // Keeps the params within the 4 KB argument limit.
  static constexpr int kCapacity = 3900 / (sizeof(Table) + sizeof(uint32_t));

  int first_table, table_count;
  uint32_t first_blocks[kCapacity];
  Table tables[kCapacity];

  struct Thread {
    const Table& table;
    int table_index;
    int64_t index;  // within the table's threads, which are rounded up to whole blocks
  };

  DE_DEVICE Thread locate_thread() const {
    const int local_index = find_segment(first_blocks, table_count, blockIdx.x);
    return {tables[local_index], first_table + local_index,
            int64_t{blockIdx.x - first_blocks[local_index]} * kThreads + threadIdx.x};
  }
};

// Launches kernel(grid, arguments...) with at least count_threads(table) threads for each table.
template <class Kernel, class Table, class CountThreads, class... Arguments>
void launch_for_tables(Kernel kernel, const std::vector<Table>& tables, CountThreads count_threads,
                       Context& context, Arguments... arguments) {
  TableGrid<Table> grid = {};
  const int table_count = tables.size();
  for (; grid.first_table < table_count; grid.first_table += grid.table_count) {
    grid.table_count = std::min(grid.kCapacity, table_count - grid.first_table);
    int64_t block_count = 0;
    for (int local_index = 0; local_index < grid.table_count; ++local_index) {
      grid.tables[local_index] = tables[grid.first_table + local_index];
      grid.first_blocks[local_index] = block_count;
      block_count += ceil_div(count_threads(grid.tables[local_index]), kThreads);
    }
    launch(kernel, {block_count}, context, grid, arguments...);
  }
}

struct BagRange {
  int64_t begin, end;  // empty unless is_valid
  bool is_valid;
};

// Reports invalid offsets.
DE_DEVICE BagRange read_bag_range(const Bags& bags, int64_t bag, int table_index,
                                  DataErrors* errors) {
  const int64_t begin = bags.get_offset(bag), end = bags.get_offset(bag + 1);
  int64_t invalid_offset;
  if (bags.is_valid_range(bag, begin, end, invalid_offset)) return {begin, end, true};
  report_error(errors->offset, invalid_offset, table_index, bags.lookup_count + 1);
  return {};
}

DE_DEVICE void scale_lane(GradVector& lane, float scale) {
#pragma unroll
  for (float& element : lane.elements) element *= scale;
}

}  // namespace deepembed::cuda
