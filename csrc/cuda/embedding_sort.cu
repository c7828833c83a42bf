#include <bit>

#include "cuda/embedding_common.cuh"
#include "cuda/embedding_sort.cuh"
#include "cuda/embedding_thresholds.h"

namespace deepembed::cuda {
namespace {

// Consecutive blocks take the same rows of different tables, so they share cache lines of cats.
__global__ void embedding_backward_sort_keys_kernel(const EmbeddingRows batch,
                                                    const __grid_constant__ SortPlan plan,
                                                    KeyValuePairs entries, DataErrors* errors) {
  const int local_index = blockIdx.x % plan.table_count;
  const int row = blockIdx.x / plan.table_count * kThreads + threadIdx.x;
  if (row >= plan.row_count) return;
  const SortedTable& table = plan.tables[local_index];
  const int64_t index = batch.get_index(plan.first_row + row, table.table_index);
  if (!is_valid_index(index, table.cardinality)) {
    report_error(errors->index, index, table.table_index, table.cardinality);
  }
  const int entry = local_index * plan.row_count + row;
  entries.keys[entry] = table.get_key(index);
  entries.values[entry] = row;
}

// The part of a SortPlan that the keys need, and the lists.
constexpr int kMaxListsPerLaunch = 48;  // keeps the params within the 4 KB argument limit
struct ListKeysParams {
  int64_t first_row;
  int row_count;
  SortedTable tables[kMaxListsPerLaunch];
  IndexList lists[kMaxListsPerLaunch];
};

__global__ void embedding_list_sort_keys_kernel(const __grid_constant__ ListKeysParams params,
                                                KeyValuePairs entries, DataErrors* errors) {
  const int blocks_per_list = ceil_div(params.row_count, kThreads);
  const int local_index = blockIdx.x / blocks_per_list;
  const int row = blockIdx.x % blocks_per_list * kThreads + threadIdx.x;
  if (row >= params.row_count) return;
  const SortedTable& table = params.tables[local_index];
  const IndexList& list = params.lists[local_index];
  int64_t index = -1;
  if (params.first_row + row < list.count) {
    index = list.indices[params.first_row + row];
    if (!is_valid_index(index, table.cardinality)) {
      report_error(errors->row, index, table.table_index, table.cardinality);
    }
  }
  const int entry = local_index * params.row_count + row;
  entries.keys[entry] = table.get_key(index);
  entries.values[entry] = row;
}

// `write_entries` launches the kernel that fills its argument.
template <class WriteEntries>
KeyValuePairs sort_entries(const SortPlan& plan, Context& context, WriteEntries write_entries) {
  const int entry_count = plan.table_count * plan.row_count;
  const KeyValuePairs entries = {context.allocate_scratch<uint32_t>(entry_count),
                                 context.allocate_scratch<uint32_t>(entry_count)};
  write_entries(entries);
  return sort_pairs(entries, entry_count, std::bit_width<uint64_t>(plan.key_count - 1), context);
}

KeyValuePairs sort_list_entries(const SortPlan& plan, const std::vector<IndexList>& lists,
                                DataErrors* errors, Context& context) {
  return sort_entries(plan, context, [&](KeyValuePairs entries) {
    for (int first = 0; first < plan.table_count; first += kMaxListsPerLaunch) {
      const int list_count = std::min(kMaxListsPerLaunch, plan.table_count - first);
      ListKeysParams params = {plan.first_row, plan.row_count};
      for (int local_index = 0; local_index < list_count; ++local_index) {
        params.tables[local_index] = plan.tables[first + local_index];
        params.lists[local_index] = lists[params.tables[local_index].table_index];
      }
      const int first_entry = first * plan.row_count;
      launch(embedding_list_sort_keys_kernel, {ceil_div(plan.row_count, kThreads) * list_count},
             context, params,
             KeyValuePairs{entries.keys + first_entry, entries.values + first_entry}, errors);
    }
  });
}

}  // namespace

std::vector<SortPlan> plan_sorts(const EmbeddingLookup& lookup,
                                 const std::vector<int>& table_indices) {
  std::vector<SortPlan> plans;
  for (int64_t first_row = 0; first_row < lookup.row_count; first_row += kMaxSortEntries) {
    const int row_count = std::min(kMaxSortEntries, lookup.row_count - first_row);
    const int max_table_count = std::min<int64_t>(kMaxTablesPerSort, kMaxSortEntries / row_count);
    SortPlan* plan = nullptr;
    for (const int table_index : table_indices) {
      const EmbeddingTable& table = lookup.tables[table_index];
      for (int64_t first_index = 0; first_index < table.cardinality;) {
        const uint32_t index_count = std::min(kMaxSortKeys - 1, table.cardinality - first_index);
        if (!plan || plan->table_count == max_table_count ||
            plan->key_count + index_count + 1 > kMaxSortKeys) {
          plan = &plans.emplace_back(SortPlan{first_row, row_count});
        }
        plan->first_lanes[plan->table_count] = plan->lane_count;
        plan->tables[plan->table_count++] = {table, first_index, index_count,
                                             static_cast<uint32_t>(plan->key_count), table_index};
        plan->lane_count += ceil_div(table.width, kGradLaneWidth);
        plan->key_count += int64_t{index_count} + 1;
        first_index += index_count;
      }
    }
  }
  return plans;
}

KeyValuePairs sort_lookups(const EmbeddingRows& batch, const SortPlan& plan, DataErrors* errors,
                           Context& context) {
  return sort_entries(plan, context, [&](KeyValuePairs entries) {
    launch(embedding_backward_sort_keys_kernel,
           {ceil_div(plan.row_count, kThreads) * plan.table_count}, context, batch, plan, entries,
           errors);
  });
}

std::vector<SortedLists> sort_lists(const std::vector<EmbeddingTable>& tables,
                                    const std::vector<IndexList>& lists, DataErrors* errors,
                                    Context& context) {
  std::vector<int> order;
  for (size_t index = 0; index < lists.size(); ++index) {
    if (lists[index].count > 0) order.push_back(index);
  }
  std::ranges::stable_sort(order, std::greater{}, [&](int index) { return lists[index].count; });
  // A sort pads its lists to the longest, so it takes the next ones only while that wastes little.
  std::vector<SortedLists> sorts;
  EmbeddingLookup lookup = {{}, tables};
  for (auto next = order.begin(); next != order.end();) {
    lookup.row_count = lists[*next].count;
    std::vector<int> group;
    for (int64_t padding = 0; next != order.end(); ++next) {
      padding += lookup.row_count - lists[*next].count;
      if (padding > kMaxSortPadding) break;
      group.push_back(*next);
    }
    for (const SortPlan& plan : plan_sorts(lookup, group)) {
      sorts.push_back({plan, sort_list_entries(plan, lists, errors, context)});
    }
  }
  return sorts;
}

}  // namespace deepembed::cuda
