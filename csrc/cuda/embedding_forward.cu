// One launch for all tables, whose descriptors travel as kernel arguments. Threads map to the lanes
// of an output row in order, so accesses coalesce whatever the widths. The numeric columns are one
// more table, whose index is the batch row.
#include "cuda/data_errors.cuh"
#include "cuda/embedding_common.cuh"
#include "cuda/embedding_thresholds.h"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

constexpr int kMaxTablesPerLaunch = 96;  // keeps the params within the 4 KB argument limit
constexpr int kRowsInFlight = 4;

struct EmbeddingForwardParams {
  EmbeddingRows batch;
  void* output;
  int64_t lane_count;  // of this launch's tables
  int first_table, table_count;
  int64_t first_lanes[kMaxTablesPerLaunch];
  EmbeddingTable tables[kMaxTablesPerLaunch];
};

// Each thread copies one lane of kRowCount consecutive rows.
template <int kWidth, int kRowCount>
__global__ void DE_BLOCK_BOUNDS embedding_forward_kernel(
    const __grid_constant__ EmbeddingForwardParams params, DataErrors* errors) {
  const EmbeddingRows& batch = params.batch;
  const int64_t lane = get_global_thread_index() % params.lane_count;
  const int64_t first_row = get_global_thread_index() / params.lane_count * kRowCount;
  if (first_row >= batch.row_count) return;
  const int local_index = find_segment(params.first_lanes, params.table_count, lane);
  const int table_index = params.first_table + local_index;
  const bool is_numeric = table_index == batch.table_count;
  const EmbeddingTable& table = params.tables[local_index];
  const TableLane<kWidth> table_lane(batch, table, table_index,
                                     lane - params.first_lanes[local_index]);

  int64_t indices[kRowCount], table_rows[kRowCount];
#pragma unroll
  for (int offset = 0; offset < kRowCount; ++offset) {
    const int64_t row = get_min(first_row + offset, batch.row_count - 1);
    indices[offset] = is_numeric ? row : batch.get_index(row, table_index);
  }
#pragma unroll
  for (int offset = 0; offset < kRowCount; ++offset) {
    table_rows[offset] = is_valid_index(indices[offset], table.cardinality) ? indices[offset] : 0;
  }
  AlignedArray<float, kWidth> values[kRowCount];
  table_lane.view_table().load_rows(table_rows, values);

  const LaneView<kWidth> output = table_lane.view_output(params.output);
#pragma unroll
  for (int offset = 0; offset < kRowCount; ++offset) {
    if (first_row + offset >= batch.row_count) break;
    if (!is_numeric) table_lane.apply_dropout(first_row + offset, values[offset]);
    if (indices[offset] != table_rows[offset]) {
      report_error(errors->index, indices[offset], table_index, table.cardinality);
      // NaN, so that the row cannot pass for a result before the host raises the error.
#pragma unroll
      for (float& element : values[offset].elements) element = NAN;
    }
    output.store_row(first_row + offset, values[offset]);
  }
}

template <int kWidth, int kRowCount>
void launch_forward(const EmbeddingForward& args, Context& context) {
  const EmbeddingTable numeric_table = {const_cast<void*>(args.nums), args.row_count,
                                        args.numeric_width, args.width - args.numeric_width};
  const int64_t total_table_count = args.table_count + (args.numeric_width > 0);
  DataErrors* errors = get_data_errors(args);
  EmbeddingForwardParams params = {args, args.output};
  for (; params.first_table < total_table_count; params.first_table += kMaxTablesPerLaunch) {
    params.table_count =
        std::min<int64_t>(kMaxTablesPerLaunch, total_table_count - params.first_table);
    params.lane_count = 0;
    for (int local_index = 0; local_index < params.table_count; ++local_index) {
      const int index = params.first_table + local_index;
      params.tables[local_index] = index < args.table_count ? args.tables[index] : numeric_table;
      params.first_lanes[local_index] = params.lane_count;
      params.lane_count += ceil_div(params.tables[local_index].width, kWidth);
    }
    launch(embedding_forward_kernel<kWidth, kRowCount>,
           make_elementwise_grid(ceil_div(args.row_count, kRowCount) * params.lane_count), context,
           params, errors);
  }
}

}  // namespace

void embedding_forward(const EmbeddingForward& args, Context& context) {
  if (args.row_count * args.width <= kMaxSingleRowOutputSize) {
    return launch_forward<4, 1>(args, context);
  }
  // Eight half-precision columns fill a 16-byte access, if every table starts on one.
  const bool has_wide_lanes =
      args.storage != Storage::kFloat32 && args.width % 8 == 0 &&
      std::ranges::all_of(args.tables, [](const auto& table) { return table.width % 8 == 0; });
  if (has_wide_lanes) return launch_forward<8, kRowsInFlight>(args, context);
  launch_forward<4, kRowsInFlight>(args, context);
}

}  // namespace deepembed::cuda
