// Orders the lookups of many tables by (table, index) with one radix sort.
#pragma once

#include <vector>

#include "cuda/data_errors.cuh"
#include "cuda/radix_sort.cuh"

namespace deepembed::cuda {

constexpr int kMaxTablesPerSort = 56;  // keeps a SortPlan within the 4 KB argument limit

// Rows [first_index, first_index + index_count) of a table, which take the keys from first_key on.
// The next key marks a lookup outside that range, so such a lookup still sorts within its table.
struct SortedTable : EmbeddingTable {
  int64_t first_index;
  uint32_t index_count, first_key;
  int table_index;  // the column in cats

  DE_DEVICE uint32_t get_key(int64_t index) const {
    return first_key + get_min<uint64_t>(static_cast<uint64_t>(index) - first_index, index_count);
  }
};

// The lookups of batch rows [first_row, first_row + row_count) in some tables.
struct SortPlan {
  int64_t first_row;
  int row_count, table_count;
  int64_t key_count;
  int64_t lane_count;  // of all the tables, each kGradLaneWidth columns wide
  int64_t first_lanes[kMaxTablesPerSort];
  SortedTable tables[kMaxTablesPerSort];
};

// One plan, unless the tables, keys or entries exceed the limits of a sort. Plans are in order of
// first_row, and those with equal first_row share no table row.
std::vector<SortPlan> plan_sorts(const EmbeddingLookup& lookup,
                                 const std::vector<int>& table_indices);

// Entries [i * row_count, (i + 1) * row_count) of the result belong to plan.tables[i].
// Values are batch rows less plan.first_row, and ascend among equal keys.
KeyValuePairs sort_lookups(const EmbeddingRows& batch, const SortPlan& plan, DataErrors* errors,
                           Context& context);

// One table's indices, where the tables differ in their number of lookups.
struct IndexList {
  const int64_t* indices;
  int64_t count;
};

struct SortedLists {
  SortPlan plan;  // whose row_count may exceed a list's count; no table row has the excess entries
  KeyValuePairs entries;
};

// Plans and sorts the lookups of `tables`, given one list for each. Reports invalid indices.
std::vector<SortedLists> sort_lists(const std::vector<EmbeddingTable>& tables,
                                    const std::vector<IndexList>& lists, DataErrors* errors,
                                    Context& context);

}  // namespace deepembed::cuda
