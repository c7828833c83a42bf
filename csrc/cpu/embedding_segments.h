// Sums of segments of rows. Pooling is such a sum over a table's rows, with a segment per bag. So
// is a table's gradient, over the gradient's rows, once the lookups are sorted by index.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/simd.h"
#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {

// Segment s is the sum, in order, of source[rows[i]] * weights[i] for i in [starts[s],
// starts[s+1]).
struct Segments {
  const int64_t* starts;
  const int64_t* rows;
  const float* weights;  // null for ones
};

struct SourceRows {
  const float* data;
  int64_t stride, width;
};

// Writes segment `range.begin + i` to row i of `target`, or to row target_rows[i] if that is set.
void sum_segments(const Segments& segments, Range range, SourceRows source, float* target,
                  int64_t target_stride, const int64_t* target_rows = nullptr);

// One table's lookups, grouped into a segment for each distinct index, in ascending order.
class SortedLookups {
 public:
  SortedLookups() = default;

  // For up to `capacity` lookups, each from a source row below `row_count`.
  SortedLookups(Context& context, int64_t cardinality, int64_t capacity, int64_t row_count,
                bool has_weights);

  // `for_each_lookup(add)` calls add(index, source_row, weight) in order, with valid indices.
  template <class ForEachLookup>
  void sort(const ForEachLookup& for_each_lookup) {
    uint64_t* const entries = entries_;
    const int payload_bits = payload_bits_;
    int64_t count = 0;
    if (weighted_rows_) {
      for_each_lookup([&](uint64_t index, int64_t row, float weight) {
        weighted_rows_[count] = {row, weight};
        entries[count] = index << payload_bits | count;
        ++count;
      });
    } else {
      for_each_lookup([&](uint64_t index, int64_t row, float) {
        entries[count++] = index << payload_bits | row;
      });
    }
    lookup_count = count;
    sort_entries();
  }

  // The segments that start within `lookups`, a range of [0, lookup_count).
  Range find_segments(Range lookups) const;

  int64_t lookup_count = 0, segment_count = 0;
  int64_t* indices = nullptr;  // [segment_count]
  Segments segments = {};

 private:
  struct WeightedRow {
    int64_t row;
    float weight;
  };

  void sort_entries();

  int index_bits_ = 0, payload_bits_ = 0;
  // An index above its payload: the source row or, with weights, the position in weighted_rows_.
  uint64_t *entries_ = nullptr, *spare_entries_ = nullptr;
  WeightedRow* weighted_rows_ = nullptr;
  float* sorted_weights_ = nullptr;
};

// What a table has to process, such as bags or lookups.
struct TableWork {
  int64_t item_count, cycles;
};

// Divides the tables' items between tasks by cost, in contiguous ranges.
class TableSchedule {
 public:
  // `get_work(table)` returns a TableWork.
  template <class GetWork>
  TableSchedule(Context& context, int64_t table_count, const GetWork& get_work)
      : context_(context) {
    for (int64_t table = 0; table < table_count; ++table) {
      TableWork work = get_work(table);
      work.cycles = work.item_count ? std::max<int64_t>(work.cycles, 1) : 0;
      total_cycles_ += work_.emplace_back(work).cycles;
    }
    task_count_ = choose_task_count(context, total_cycles_, total_cycles_);
  }

  int64_t get_task_count() const { return task_count_; }

  // Calls body(task, table, items) for nonempty ranges of items that cover every table.
  template <class Body>
  void run_ranges(const Body& body) const {
    run_tasks(context_, task_count_, [&](int64_t task) {
      const Range cost_range = Range{0, total_cycles_}.get_chunk(task, task_count_);
      int64_t cost_begin = 0;
      for (size_t table = 0; table < work_.size(); ++table) {
        const TableWork work = work_[table];
        const auto find_item = [&](int64_t position) -> int64_t {
          if (position <= cost_begin) return 0;
          if (position >= cost_begin + work.cycles) return work.item_count;
          return static_cast<double>(position - cost_begin) / work.cycles * work.item_count;
        };
        const Range items = {find_item(cost_range.begin), find_item(cost_range.end)};
        cost_begin += work.cycles;
        if (items.size() > 0) body(task, table, items);
      }
    });
  }

  // Calls body(table) for each table that has items, on whichever task is free.
  template <class Body>
  void run_tables(const Body& body) const {
    std::atomic<size_t> next_table = 0;
    run_tasks(context_, std::min<int64_t>(task_count_, work_.size()), [&](int64_t) {
      for (size_t table; (table = next_table++) < work_.size();) {
        if (work_[table].item_count) body(table);
      }
    });
  }

 private:
  Context& context_;
  std::vector<TableWork> work_;
  int64_t total_cycles_ = 0, task_count_;
};

constexpr int64_t kSortCyclesPerLookup = 16;

DE_INLINE int64_t estimate_sum_cycles(int64_t row_count, int64_t width) {
  return row_count * (8 + width / 2);
}

DE_INLINE bool is_valid_index(int64_t index, int64_t cardinality) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(cardinality);
}

DE_INLINE void prefetch_row(const float* row, int64_t width) {
  for (int64_t column = 0; column < width; column += 16) __builtin_prefetch(row + column);
  if (width % 16) __builtin_prefetch(row + width - 1);
}

}  // namespace deepembed::DEEPEMBED_ISA
