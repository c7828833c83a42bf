// SparseAdam: sort all tables' gradient rows by index, and update each table row with its sum.
#include "cuda/embedding_reduce.cuh"
#include "cuda/embedding_upload.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

// One thread reads the flags, because every thread of the update would otherwise read host memory.
__global__ void sparse_adam_check_errors_kernel(ErrorFlags flags, int* has_error) {
  *has_error = flags.read_is_pending();
}

DE_DEVICE LaneView<kGradLaneWidth> view_lane(const float* matrix, int64_t width, int64_t lane) {
  const int64_t column = lane * kGradLaneWidth;
  return {matrix, Storage::kFloat32, width, column,
          static_cast<int>(get_min<int64_t>(kGradLaneWidth, width - column))};
}

struct SparseGradReader {
  const SparseAdamTable* tables;

  DE_DEVICE auto open_lane(const SortedTable& sorted_table, int64_t lane) const {
    const SparseAdamTable& table = tables[sorted_table.table_index];
    const auto view = view_lane(table.grad, table.width, lane);
    const int64_t last_row = table.row_count - 1;
    return [=](const int64_t (&rows)[kLoadsInFlight], GradVector(&values)[kLoadsInFlight]) {
      int64_t valid_rows[kLoadsInFlight];
#pragma unroll
      for (int index = 0; index < kLoadsInFlight; ++index) {
        valid_rows[index] = get_min(rows[index], last_row);
      }
      view.load_rows(valid_rows, values);
    };
  }
};

struct SparseAdamWriter {
  const SparseAdamTable* tables;
  const int* has_error;

  DE_DEVICE auto open_lane(const SortedTable& sorted_table, int64_t lane) const {
    const SparseAdamTable table = tables[sorted_table.table_index];
    const bool is_skipped = *has_error;
    return [=](int64_t index, const GradVector& grad) {
      if (is_skipped) return;
      const auto values = view_lane(table.values, table.width, lane);
      const auto first_moments = view_lane(table.first_moments, table.width, lane);
      const auto second_moments = view_lane(table.second_moments, table.width, lane);
      GradVector value = values.load_row(index), first_moment = first_moments.load_row(index);
      GradVector second_moment = second_moments.load_row(index);
#pragma unroll
      for (int column = 0; column < kGradLaneWidth; ++column) {
        table.coefficients.update_value(value.elements[column], first_moment.elements[column],
                                        second_moment.elements[column],
                                        table.grad_scale * grad.elements[column]);
      }
      values.store_row(index, value);
      first_moments.store_row(index, first_moment);
      second_moments.store_row(index, second_moment);
    };
  }
};

}  // namespace

void sparse_adam_step(const SparseAdamStep& args, Context& context) {
  std::vector<EmbeddingTable> tables;
  std::vector<IndexList> lists;
  for (const SparseAdamTable& table : args.tables) {
    // A second sort of the same table would update a row twice.
    if (table.row_count > kMaxSortEntries) {
      throw std::invalid_argument("the gradient of table " + std::to_string(tables.size()) +
                                  " has more than " + std::to_string(kMaxSortEntries) + " rows");
    }
    tables.push_back({table.values, table.cardinality, table.width});
    lists.push_back({table.row_indices, table.row_count});
  }
  DataErrors* errors = get_data_errors(args);
  // The sorts validate every index before any update starts.
  const std::vector<SortedLists> sorts = sort_lists(tables, lists, errors, context);
  int* has_error = context.allocate_scratch<int>(1);
  launch(sparse_adam_check_errors_kernel, {1, 1}, context, get_error_flags(), has_error);
  const SparseAdamTable* device_tables = upload_array(args.tables, context);
  for (const auto& [plan, entries] : sorts) {
    reduce_sorted_lookups(plan, entries, SparseGradReader{device_tables},
                          SparseAdamWriter{device_tables, has_error}, context);
  }
}

}  // namespace deepembed::cuda
