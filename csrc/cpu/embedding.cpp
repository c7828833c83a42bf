// Forward: each thread fills blocks of output rows, table by table.
// Backward: each row of a table's gradient belongs to one thread, which adds to it in batch order.
// That needs no atomics, and gives the same sums at any thread count.
#include <atomic>

#include "cpu/dropout.h"
#include "cpu/entry_points.h"
#include "cpu/tasks.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

constexpr int64_t kBlockRows = 64, kMaxCachedTableSize = 64 * 1024;

// The indices and dropout factors of one table for one block of batch rows.
struct Block {
  int64_t row_count;
  int64_t indices[kBlockRows];
  const float* factors;  // [row_count, table width], or null without dropout
};

class BlockReader {
 public:
  BlockReader(const EmbeddingLookup& args, Context& context, int64_t task_count)
      : args_(args),
        factors_(context, task_count, kBlockRows * get_max_width(args) + kDropoutPadding) {}

  // Returns false if an index is outside [0, cardinality).
  bool read_block(Block& block, int64_t task, int64_t table, int64_t first_row, int64_t end_row) {
    const int64_t width = args_.tables[table].width;
    const uint64_t cardinality = args_.tables[table].cardinality;
    const int64_t row_count = block.row_count = std::min(kBlockRows, end_row - first_row);
    const EmbeddingRows batch = args_;
    bool is_valid = true;
    for (int64_t row = 0; row < row_count; ++row) {
      block.indices[row] = batch.get_index(first_row + row, table);
      is_valid &= static_cast<uint64_t>(block.indices[row]) < cardinality;
    }
    if (!is_valid) {
      has_failed_ = true;
      return false;
    }
    block.factors = args_.dropout.seed
                        ? draw_dropout_factors(args_.dropout, table, first_row * width,
                                               row_count * width, factors_[task])
                        : nullptr;
    return true;
  }

  // Searches again in order, so that the message does not depend on thread scheduling.
  void throw_if_failed() const {
    const int64_t table_count = args_.tables.size();
    for (int64_t offset = 0; has_failed_ && offset < args_.row_count * table_count; ++offset) {
      const int64_t index = args_.get_index(offset / table_count, offset % table_count);
      const int64_t cardinality = args_.tables[offset % table_count].cardinality;
      if (index < 0 || index >= cardinality) {
        throw make_index_error(offset % table_count, index, cardinality);
      }
    }
  }

 private:
  static int64_t get_max_width(const EmbeddingLookup& args) {
    int64_t width = 0;
    for (const EmbeddingTable& table : args.tables) width = std::max(width, table.width);
    return width;
  }

  const EmbeddingLookup& args_;
  TaskScratch factors_;
  std::atomic<bool> has_failed_ = false;
};

// Passes widths up to 8 as constants, because loop overhead would otherwise dominate the copy.
template <int64_t kCandidate = 8, class Function>
DE_INLINE void dispatch_width(int64_t width, Function&& function) {
  if constexpr (kCandidate == 0) {
    function(width);
  } else if (width == kCandidate) {
    function(std::integral_constant<int64_t, kCandidate>{});
  } else {
    dispatch_width<kCandidate - 1>(width, function);
  }
}

// target = source * factors, or target += that. Null factors are ones.
template <bool kAccumulates, int kWidth = kLanes>
DE_INLINE void scale_row(float* __restrict target, const float* __restrict source,
                         const float* __restrict factors, int64_t width) {
  int64_t column = 0;
  for (; column + kWidth <= width; column += kWidth) {
    auto value = load<kWidth>(source + column);
    if (factors) value *= load<kWidth>(factors + column);
    store<kWidth>(target + column, kAccumulates ? load<kWidth>(target + column) + value : value);
  }
  if constexpr (kWidth > 1) {
    if (column == width) return;
    scale_row<kAccumulates, kWidth / 2>(target + column, source + column,
                                        factors ? factors + column : nullptr, width - column);
  }
}

void gather_rows(const Block& block, const EmbeddingTable& table, float* output, int64_t stride) {
  const auto* weights = static_cast<const float*>(table.data);
  const int64_t row_count = block.row_count;
  const int64_t prefetch_distance = table.cardinality * table.width > kMaxCachedTableSize ? 24 : 0;
  dispatch_width(table.width, [&](auto width) {
    const auto prefetch_row = [&](int64_t row) {
      __builtin_prefetch(weights + block.indices[row] * width);
      if (width > 8) __builtin_prefetch(weights + (block.indices[row] + 1) * width - 1);
    };
    for (int64_t row = 0; row < std::min(prefetch_distance, row_count); ++row) prefetch_row(row);
    for (int64_t row = 0; row < row_count; ++row) {
      if (prefetch_distance && row + prefetch_distance < row_count) {
        prefetch_row(row + prefetch_distance);
      }
      const float* source = weights + block.indices[row] * width;
      block.factors
          ? scale_row<false>(output + row * stride, source, block.factors + row * width, width)
          : copy_row(output + row * stride, source, width);
    }
  });
}

void scatter_add_rows(const Block& block, const EmbeddingTable& table, Range table_rows,
                      const float* grad, int64_t stride) {
  auto* grad_table = static_cast<float*>(table.data);
  dispatch_width(table.width, [&](auto width) {
    for (int64_t row = 0; row < block.row_count; ++row) {
      const int64_t index = block.indices[row];
      if (index < table_rows.begin || index >= table_rows.end) continue;
      scale_row<true>(grad_table + index * width, grad + row * stride,
                      block.factors ? block.factors + row * width : nullptr, width);
    }
  });
}

}  // namespace

void embedding_forward(const EmbeddingForward& args, Context& context) {
  const int64_t table_count = args.tables.size();
  const int64_t task_count =
      choose_task_count(context, args.row_count * (4 * table_count + args.width), args.row_count);
  BlockReader reader(args, context, task_count);
  run_tasks(context, task_count, [&](int64_t task) {
    const Range rows = Range{0, args.row_count}.get_chunk(task, task_count);
    for (int64_t first_row = rows.begin; first_row < rows.end; first_row += kBlockRows) {
      float* output = static_cast<float*>(args.output) + first_row * args.width;
      Block block;
      for (int64_t table = 0; table < table_count; ++table) {
        if (!reader.read_block(block, task, table, first_row, rows.end)) return;
        gather_rows(block, args.tables[table], output + args.tables[table].first_column,
                    args.width);
      }
      const int64_t numeric_width = args.numeric_width;
      for (int64_t row = 0; numeric_width && row < std::min(kBlockRows, rows.end - first_row);
           ++row) {
        copy_row(output + (row + 1) * args.width - numeric_width,
                 static_cast<const float*>(args.nums) + (first_row + row) * numeric_width,
                 numeric_width);
      }
    }
  });
  reader.throw_if_failed();
}

void embedding_backward(const EmbeddingBackward& args, Context& context) {
  const auto estimate_cycles = [&](const EmbeddingTable& table) {
    return table.data
               ? args.row_count * (4 + table.width) + (table.cardinality + 1) * table.width / 2
               : 0;
  };
  int64_t total_cycles = 0;
  for (const EmbeddingTable& table : args.tables) total_cycles += estimate_cycles(table);
  const int64_t task_count = choose_task_count(context, total_cycles, total_cycles);
  BlockReader reader(args, context, task_count);
  // The tables' costs are concatenated, and each task takes the table rows in its range of the
  // total.
  run_tasks(context, task_count, [&](int64_t task) {
    const Range cost_range = Range{0, total_cycles}.get_chunk(task, task_count);
    int64_t cost_begin = 0;
    for (size_t index = 0; index < args.tables.size(); ++index) {
      const EmbeddingTable& table = args.tables[index];
      if (!table.data) continue;
      // Every task that has a shard of a table scans the whole batch, so only large tables are
      // split.
      const int64_t cost = estimate_cycles(table);
      const int64_t shard_count = 1 + table.cardinality / (4 * args.row_count + 4096);
      const auto find_table_row = [&](int64_t position) -> int64_t {
        if (position <= cost_begin) return 0;
        if (position >= cost_begin + cost) return table.cardinality;
        const int64_t shard = static_cast<double>(position - cost_begin) / cost * shard_count + 0.5;
        return table.cardinality * shard / shard_count;
      };
      const Range table_rows = {find_table_row(cost_range.begin), find_table_row(cost_range.end)};
      cost_begin += cost;
      if (table_rows.size() == 0) continue;
      std::fill_n(static_cast<float*>(table.data) + table_rows.begin * table.width,
                  table_rows.size() * table.width, 0.0f);
      Block block;
      for (int64_t first_row = 0; first_row < args.row_count; first_row += kBlockRows) {
        if (!reader.read_block(block, task, index, first_row, args.row_count)) return;
        const auto* grad = static_cast<const float*>(args.grad_output) + first_row * args.width;
        scatter_add_rows(block, table, table_rows, grad + table.first_column, args.width);
      }
    }
  });
  reader.throw_if_failed();
}

}  // namespace deepembed::DEEPEMBED_ISA
