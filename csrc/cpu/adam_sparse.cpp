// SparseAdam on the CPU. A gradient whose indices do not ascend is sorted, and its repeated rows
// are summed in their original order. Each task then updates a range of the distinct rows.
#include "cpu/adam.h"
#include "cpu/embedding_segments.h"
#include "cpu/entry_points.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

constexpr int64_t kBlockRows = 64;

// Throws if an index is invalid.
bool are_indices_ascending(const SparseAdamTable& table, int64_t table_index) {
  const int64_t* indices = table.row_indices;
  const int64_t* end = indices + table.row_count;
  const bool is_ascending = std::adjacent_find(indices, end, std::greater_equal{}) == end;
  // Of ascending indices, only the first and last need a check.
  const int64_t stride = is_ascending ? std::max<int64_t>(table.row_count - 1, 1) : 1;
  for (int64_t row = 0; row < table.row_count; row += stride) {
    if (is_valid_index(indices[row], table.cardinality)) continue;
    throw make_row_error(table_index, indices[row], table.cardinality);
  }
  return is_ascending;
}

// Updates rows indices[0 ... count) from `grads`. It prefetches from indices[0 ... total_count).
void update_rows(const SparseAdamTable& table, const int64_t* indices, int64_t count,
                 int64_t total_count, const float* grads) {
  const int64_t width = table.width;
  const int64_t prefetch_distance = std::clamp<int64_t>(256 / width, 1, 12);
  for (int64_t row = 0; row < count; ++row) {
    if (row + prefetch_distance < total_count) {
      const int64_t offset = indices[row + prefetch_distance] * width;
      prefetch_row(table.values + offset, width);
      prefetch_row(table.first_moments + offset, width);
      prefetch_row(table.second_moments + offset, width);
    }
    const int64_t offset = indices[row] * width;
    update_values(table.coefficients, table.values + offset, table.first_moments + offset,
                  table.second_moments + offset, grads + row * width, table.grad_scale, width);
  }
}

}  // namespace

void sparse_adam_step(const SparseAdamStep& args, Context& context) {
  const int64_t table_count = args.tables.size();
  std::vector<SortedLookups> sorted(table_count);
  const auto needs_sort = [&](int64_t index) { return sorted[index].indices != nullptr; };
  int64_t max_sorted_width = 0;
  for (int64_t index = 0; index < table_count; ++index) {
    const SparseAdamTable& table = args.tables[index];
    if (are_indices_ascending(table, index)) continue;
    sorted[index] = {context, table.cardinality, table.row_count, table.row_count, false};
    max_sorted_width = std::max(max_sorted_width, table.width);
  }
  TableSchedule(context, table_count, [&](int64_t index) {
    const int64_t count = needs_sort(index) ? args.tables[index].row_count : 0;
    return TableWork{count, count * kSortCyclesPerLookup};
  }).run_tables([&](int64_t index) {
    const SparseAdamTable table = args.tables[index];
    sorted[index].sort([&](const auto& add_lookup) {
      for (int64_t row = 0; row < table.row_count; ++row)
        add_lookup(table.row_indices[row], row, 1.0f);
    });
  });

  const TableSchedule schedule(context, table_count, [&](int64_t index) {
    const SparseAdamTable& table = args.tables[index];
    const int64_t count = needs_sort(index) ? sorted[index].segment_count : table.row_count;
    return TableWork{count, estimate_sum_cycles(table.row_count + 8 * count, table.width)};
  });
  const TaskScratch sums(context, schedule.get_task_count(), kBlockRows * max_sorted_width);
  schedule.run_ranges([&](int64_t task, int64_t index, Range rows) {
    const SparseAdamTable& table = args.tables[index];
    const int64_t width = table.width;
    if (!needs_sort(index)) {
      return update_rows(table, table.row_indices + rows.begin, rows.size(), rows.size(),
                         table.grad + rows.begin * width);
    }
    for (int64_t first_row = rows.begin; first_row < rows.end; first_row += kBlockRows) {
      const Range block = {first_row, std::min(first_row + kBlockRows, rows.end)};
      sum_segments(sorted[index].segments, block, {table.grad, width, width}, sums[task], width);
      update_rows(table, sorted[index].indices + first_row, block.size(), rows.end - first_row,
                  sums[task]);
    }
  });
}

}  // namespace deepembed::DEEPEMBED_ISA
