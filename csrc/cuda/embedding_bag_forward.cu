// One launch for all tables. A thread sums one lane of one bag in order, so the threads of a bag
// read each table row together.
#include "cuda/embedding_bag.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

constexpr int kLookupsInFlight = 4;

struct PoolingParams {
  EmbeddingRows batch;
  void* output;
  bool is_mean, requires_finite_weights;
};

__global__ void DE_BLOCK_BOUNDS
embedding_bag_forward_kernel(const __grid_constant__ TableGrid<BagTable> grid,
                             const __grid_constant__ PoolingParams params, DataErrors* errors) {
  const auto thread = grid.locate_thread();
  const BagTable& table = thread.table;
  const Bags& bags = table.bags;
  const int64_t bag = thread.index / table.count_lanes();
  if (bag >= params.batch.row_count) return;
  const TableLane<kBagLaneWidth> table_lane(params.batch, table, thread.table_index,
                                            thread.index % table.count_lanes());
  const LaneView<kBagLaneWidth> table_view = table_lane.view_table();
  const BagRange range = read_bag_range(bags, bag, thread.table_index, errors);

  bool is_valid = range.is_valid;
  GradVector sum = {};
  int64_t count = 0;
  for (int64_t first_lookup = range.begin; first_lookup < range.end;
       first_lookup += kLookupsInFlight) {
    int64_t indices[kLookupsInFlight], table_rows[kLookupsInFlight];
    float weights[kLookupsInFlight];
#pragma unroll
    for (int offset = 0; offset < kLookupsInFlight; ++offset) {
      const int64_t lookup = get_min(first_lookup + offset, range.end - 1);
      indices[offset] = bags.get_index(lookup);
      weights[offset] = bags.weights ? load(bags.weights, params.batch.storage, lookup) : 1.0f;
    }
#pragma unroll
    for (int offset = 0; offset < kLookupsInFlight; ++offset) {
      table_rows[offset] = is_valid_index(indices[offset], table.cardinality) ? indices[offset] : 0;
    }
    GradVector values[kLookupsInFlight];
    table_view.load_rows(table_rows, values);
#pragma unroll
    for (int offset = 0; offset < kLookupsInFlight; ++offset) {
      if (first_lookup + offset >= range.end) break;
      if (indices[offset] != table_rows[offset]) {
        report_error(errors->row, indices[offset], thread.table_index, table.cardinality);
        is_valid = false;
      }
      if (params.requires_finite_weights && !(fabsf(weights[offset]) < INFINITY)) {
        report_error(errors->weight, first_lookup + offset, thread.table_index, bags.lookup_count);
        is_valid = false;
      }
      if (indices[offset] == bags.padding_index) continue;
      scale_lane(values[offset], weights[offset]);
      sum += values[offset];
      ++count;
    }
  }
  if (params.is_mean && count > 0) scale_lane(sum, 1.0f / count);
  // NaN, so that the bag cannot pass for a result before the host raises the error.
  if (!is_valid) scale_lane(sum, NAN);
  table_lane.apply_dropout(bag, sum);
  table_lane.view_output(params.output).store_row(bag, sum);
}

}  // namespace

void embedding_bag_forward(const EmbeddingBagForward& args, Context& context) {
  std::vector<BagTable> tables;
  for (int index = 0; index < args.table_count; ++index) {
    tables.push_back({args.tables[index], args.bags[index]});
  }
  launch_for_tables(
      embedding_bag_forward_kernel, tables,
      [&](const BagTable& table) { return args.row_count * table.count_lanes(); }, context,
      PoolingParams{args, args.output, args.is_mean, args.requires_finite_weights},
      get_data_errors(args, false));
}

}  // namespace deepembed::cuda
