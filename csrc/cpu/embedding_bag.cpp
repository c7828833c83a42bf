// Forward: each task pools a range of the tables' bags, table by table, which keeps a table's
// frequent rows in cache.
// Backward: each table's lookups are sorted by index, and each distinct index's gradient is one
// segment sum. The order of every sum is that of the lookups, at any thread count.
#include <cmath>

#include "cpu/dropout.h"
#include "cpu/embedding_segments.h"
#include "cpu/entry_points.h"

namespace deepembed::DEEPEMBED_ISA {
namespace {

constexpr int64_t kBlockBags = 256;

void check_offsets(const BagLookup& args) {
  for (int64_t table = 0; table < args.table_count; ++table) {
    const Bags bags = args.bags[table];
    // Without bags, the loop would leave the one offset of include_last_offset unchecked.
    if (bags.offset_count > 0 && bags.get_offset(0) != 0) {
      throw make_offset_error(table, bags.get_offset(0), bags.lookup_count + 1);
    }
    for (int64_t bag = 0, invalid_offset; bags.offsets && bag < args.row_count; ++bag) {
      if (!bags.is_valid_range(bag, bags.get_offset(bag), bags.get_offset(bag + 1),
                               invalid_offset)) {
        throw make_offset_error(table, invalid_offset, bags.lookup_count + 1);
      }
    }
  }
}

// Searches in order, so that the message does not depend on thread scheduling.
void check_lookups(const BagLookup& args, bool requires_finite_weights) {
  for (int64_t table = 0; table < args.table_count; ++table) {
    const Bags& bags = args.bags[table];
    const auto* weights = static_cast<const float*>(bags.weights);
    const int64_t cardinality = args.tables[table].cardinality;
    for (int64_t lookup = 0; lookup < bags.get_offset(args.row_count); ++lookup) {
      const int64_t index = bags.get_index(lookup);
      if (!is_valid_index(index, cardinality)) throw make_row_error(table, index, cardinality);
      if (requires_finite_weights && weights && !std::isfinite(weights[lookup])) {
        throw make_weight_error(table, lookup, bags.lookup_count);
      }
    }
  }
}

bool are_indices_valid(const Bags& bags, Range lookups, int64_t cardinality) {
  // The sign bit of either term marks an invalid index. Unlike a comparison, this vectorizes.
  const auto check_indices = [&](const auto* indices) {
    uint64_t bits = 0;
    for (int64_t lookup = lookups.begin; lookup < lookups.end; ++lookup) {
      const uint64_t index = indices[lookup];
      bits |= index | (cardinality - 1 - index);
    }
    return bits >> 63 == 0;
  };
  return bags.indices_are_int64 ? check_indices(static_cast<const int64_t*>(bags.indices))
                                : check_indices(static_cast<const int32_t*>(bags.indices));
}

bool are_weights_finite(const Bags& bags, Range lookups) {
  const auto* weights = static_cast<const float*>(bags.weights);
  int is_finite = 1;
  for (int64_t lookup = lookups.begin; weights && lookup < lookups.end; ++lookup) {
    is_finite &= std::isfinite(weights[lookup]);
  }
  return is_finite;
}

// Calls function(lookup, index) for each lookup of `bag` that is not padding.
template <class Function>
DE_INLINE void for_each_lookup(const Bags& bags, int64_t bag, Function&& function) {
  for (int64_t lookup = bags.get_offset(bag), end = bags.get_offset(bag + 1); lookup < end;
       ++lookup) {
    const int64_t index = bags.get_index(lookup);
    if (index != bags.padding_index) function(lookup, index);
  }
}

template <class Function>
void for_each_block(Range bag_range, const Function& function) {
  for (int64_t first_bag = bag_range.begin; first_bag < bag_range.end; first_bag += kBlockBags) {
    function(Range{first_bag, std::min(first_bag + kBlockBags, bag_range.end)});
  }
}

// The steps after a bag's sum, which are also their own transpose: the mean and dropout.
class BagScaler {
 public:
  BagScaler(const BagLookup& args, Context& context, int64_t task_count)
      : args_(args), factors_(context, task_count, get_factor_count(args)) {}

  // `rows` holds a row for each bag of `block`, which has at most kBlockBags.
  void scale_block(int64_t task, int64_t table, Range block, float* rows, int64_t stride) const {
    if (!args_.is_mean && !args_.dropout.seed) return;
    const Bags bags = args_.bags[table];
    const int64_t width = args_.tables[table].width;
    const float* factors = args_.dropout.seed
                               ? draw_dropout_factors(args_.dropout, table, block.begin * width,
                                                      block.size() * width, factors_[task])
                               : nullptr;
    for (int64_t bag = block.begin; bag < block.end; ++bag, rows += stride) {
      if (args_.is_mean) {
        const float scale = 1.0f / std::max<int64_t>(count_lookups(bags, bag), 1);
        for (int64_t column = 0; column < width; ++column) rows[column] *= scale;
      }
      if (factors) multiply_row(rows, factors + (bag - block.begin) * width, width);
    }
  }

 private:
  static int64_t count_lookups(const Bags& bags, int64_t bag) {
    if (bags.padding_index < 0) return bags.get_offset(bag + 1) - bags.get_offset(bag);
    int64_t count = 0;
    for_each_lookup(bags, bag, [&](int64_t, int64_t) { ++count; });
    return count;
  }

  static int64_t get_factor_count(const BagLookup& args) {
    if (!args.dropout.seed) return 0;
    const int64_t width = std::ranges::max(args.tables, {}, &EmbeddingTable::width).width;
    return std::min(kBlockBags, args.row_count) * width + kDropoutPadding;
  }

  const BagLookup& args_;
  TaskScratch factors_;
};

// Presents one table's bags as segments. That takes a copy only for int32 indices or padding.
class BagReader {
 public:
  BagReader(const Bags& bags, Context& context) : bags_(bags) {
    if (bags.indices_are_int64 && bags.padding_index < 0) return;
    rows_ = context.allocate_scratch<int64_t>(bags.lookup_count);
    if (bags.weights) weights_ = context.allocate_scratch<float>(bags.lookup_count);
  }

  // Segment i of the result is bag `block.begin + i`.
  Segments read_block(Range block, int64_t (&starts)[kBlockBags + 1]) const {
    const Bags bags = bags_;
    const auto* weights = static_cast<const float*>(bags.weights);
    if (!rows_) {
      for (int64_t bag = block.begin; bag <= block.end; ++bag) {
        starts[bag - block.begin] = bags.get_offset(bag);
      }
      return {starts, static_cast<const int64_t*>(bags.indices), weights};
    }
    int64_t position = starts[0] = bags.get_offset(block.begin);
    for (int64_t bag = block.begin; bag < block.end; ++bag) {
      for_each_lookup(bags, bag, [&](int64_t lookup, int64_t index) {
        if (weights) weights_[position] = weights[lookup];
        rows_[position++] = index;
      });
      starts[bag - block.begin + 1] = position;
    }
    return {starts, rows_, weights_};
  }

 private:
  const Bags& bags_;
  int64_t* rows_ = nullptr;
  float* weights_ = nullptr;
};

float compute_dot_product(const float* left, const float* right, int64_t width) {
  Vec sums = {};
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes)
    sums += load(left + column) * load(right + column);
  float sum = 0;
  for (; column < width; ++column) sum += left[column] * right[column];
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// Validates every table's indices, and sorts the lookups of those that need a gradient.
std::vector<SortedLookups> sort_lookups(const EmbeddingBagBackward& args, Context& context) {
  const auto needs_grad = [&](int64_t table) {
    return args.tables[table].data || args.grads[table].is_sparse;
  };
  std::vector<SortedLookups> sorted(args.table_count);
  for (int64_t table = 0; table < args.table_count; ++table) {
    const Bags& bags = args.bags[table];
    if (!needs_grad(table)) continue;
    sorted[table] = {context, args.tables[table].cardinality, bags.lookup_count, args.row_count,
                     bags.weights != nullptr};
  }
  std::atomic<bool> has_failed = false;
  TableSchedule(context, args.table_count, [&](int64_t table) {
    const int64_t count = args.bags[table].lookup_count;
    return TableWork{count, count * (needs_grad(table) ? kSortCyclesPerLookup : 1)};
  }).run_tables([&](int64_t table) {
    const Bags bags = args.bags[table];
    const int64_t bag_count = args.row_count;
    if (!are_indices_valid(bags, {0, bags.get_offset(bag_count)}, args.tables[table].cardinality)) {
      has_failed = true;
    } else if (needs_grad(table)) {
      const auto* weights = static_cast<const float*>(bags.weights);
      sorted[table].sort([&](const auto& add_lookup) {
        for (int64_t bag = 0; bag < bag_count; ++bag) {
          for_each_lookup(bags, bag, [&](int64_t lookup, int64_t index) {
            add_lookup(index, bag, weights ? weights[lookup] : 1.0f);
          });
        }
      });
    }
  });
  if (has_failed) check_lookups(args, false);
  return sorted;
}

// Returns the gradient of each table's bag sums. A table's columns of grad_output are copied if
// they need scaling, or if they are read repeatedly, since strided rows use few cache sets.
std::vector<SourceRows> compute_sum_grads(const EmbeddingBagBackward& args, Context& context) {
  const auto get_columns = [&](int64_t table) {
    return static_cast<const float*>(args.grad_output) + args.tables[table].first_column;
  };
  std::vector<SourceRows> sum_grads;
  std::vector<float*> copies;
  for (int64_t table = 0; table < args.table_count; ++table) {
    const int64_t width = args.tables[table].width;
    const bool is_reread = width < args.width && args.bags[table].lookup_count > 2 * args.row_count;
    float* copy = args.is_mean || args.dropout.seed || is_reread
                      ? context.allocate_scratch<float>(args.row_count * width)
                      : nullptr;
    copies.push_back(copy);
    sum_grads.push_back(copy ? SourceRows{copy, width, width}
                             : SourceRows{get_columns(table), args.width, width});
  }
  const TableSchedule schedule(context, args.table_count, [&](int64_t table) {
    return TableWork{copies[table] ? args.row_count : 0,
                     estimate_sum_cycles(args.row_count, args.tables[table].width)};
  });
  const BagScaler scaler(args, context, schedule.get_task_count());
  schedule.run_ranges([&](int64_t task, int64_t table, Range bag_range) {
    const int64_t width = args.tables[table].width;
    for_each_block(bag_range, [&](Range block) {
      float* rows = copies[table] + block.begin * width;
      copy_rows(rows, width, get_columns(table) + block.begin * args.width, args.width,
                block.size(), width);
      scaler.scale_block(task, table, block, rows, width);
    });
  });
  return sum_grads;
}

void compute_weight_grads(const EmbeddingBagBackward& args,
                          const std::vector<SourceRows>& sum_grads, Context& context) {
  constexpr int64_t kPrefetchDistance = 8;
  for (int64_t table = 0; table < args.table_count; ++table) {
    auto* grad_weights = static_cast<float*>(args.grads[table].grad_weights);
    if (grad_weights) std::fill_n(grad_weights, args.bags[table].lookup_count, 0.0f);
  }
  TableSchedule(context, args.table_count, [&](int64_t table) {
    return TableWork{args.grads[table].grad_weights ? args.row_count : 0,
                     estimate_sum_cycles(args.bags[table].lookup_count, args.tables[table].width)};
  }).run_ranges([&](int64_t, int64_t table, Range bag_range) {
    const Bags bags = args.bags[table];
    const SourceRows grads = sum_grads[table];
    const auto* values = static_cast<const float*>(args.grads[table].table);
    auto* grad_weights = static_cast<float*>(args.grads[table].grad_weights);
    const int64_t width = grads.width, last_lookup = bags.get_offset(bag_range.end) - 1;
    for (int64_t bag = bag_range.begin; bag < bag_range.end; ++bag) {
      for_each_lookup(bags, bag, [&](int64_t lookup, int64_t index) {
        const int64_t next_lookup = std::min(lookup + kPrefetchDistance, last_lookup);
        prefetch_row(values + bags.get_index(next_lookup) * width, width);
        grad_weights[lookup] =
            compute_dot_product(values + index * width, grads.data + bag * grads.stride, width);
      });
    }
  });
}

void zero_dense_grads(const EmbeddingBagBackward& args, Context& context) {
  TableSchedule(context, args.table_count, [&](int64_t index) {
    const EmbeddingTable& table = args.tables[index];
    const int64_t size = table.data ? table.cardinality * table.width : 0;
    return TableWork{size, size / 4};
  }).run_ranges([&](int64_t, int64_t index, Range elements) {
    std::fill_n(static_cast<float*>(args.tables[index].data) + elements.begin, elements.size(),
                0.0f);
  });
}

}  // namespace

void embedding_bag_forward(const EmbeddingBagForward& args, Context& context) {
  check_offsets(args);
  std::vector<BagReader> readers;
  for (const Bags& bags : args.bags) readers.emplace_back(bags, context);
  const TableSchedule schedule(context, args.table_count, [&](int64_t table) {
    return TableWork{args.row_count,
                     estimate_sum_cycles(args.row_count + args.bags[table].lookup_count,
                                         args.tables[table].width)};
  });
  const BagScaler scaler(args, context, schedule.get_task_count());
  std::atomic<bool> has_failed = false;
  schedule.run_ranges([&](int64_t task, int64_t table_index, Range bag_range) {
    const EmbeddingTable& table = args.tables[table_index];
    const Bags& bags = args.bags[table_index];
    for_each_block(bag_range, [&](Range block) {
      const Range lookups = {bags.get_offset(block.begin), bags.get_offset(block.end)};
      if (!are_indices_valid(bags, lookups, table.cardinality) ||
          (args.requires_finite_weights && !are_weights_finite(bags, lookups))) {
        has_failed = true;
        return;
      }
      int64_t starts[kBlockBags + 1];
      float* output =
          static_cast<float*>(args.output) + block.begin * args.width + table.first_column;
      sum_segments(readers[table_index].read_block(block, starts), {0, block.size()},
                   {static_cast<const float*>(table.data), table.width, table.width}, output,
                   args.width);
      scaler.scale_block(task, table_index, block, output, args.width);
    });
  });
  if (has_failed) check_lookups(args, args.requires_finite_weights);
}

void embedding_bag_backward(const EmbeddingBagBackward& args, Context& context) {
  check_offsets(args);
  const std::vector<SortedLookups> sorted = sort_lookups(args, context);
  const std::vector<SourceRows> sum_grads = compute_sum_grads(args, context);
  compute_weight_grads(args, sum_grads, context);
  zero_dense_grads(args, context);
  std::vector<SparseGrad> sparse_grads(args.table_count);
  for (int64_t table = 0; table < args.table_count; ++table) {
    if (!args.grads[table].is_sparse) continue;
    sparse_grads[table] = args.allocate_sparse_grad(table, sorted[table].segment_count);
  }
  TableSchedule(context, args.table_count, [&](int64_t table) {
    const SortedLookups& lookups = sorted[table];
    return TableWork{lookups.lookup_count,
                     estimate_sum_cycles(lookups.lookup_count + 2 * lookups.segment_count,
                                         args.tables[table].width)};
  }).run_ranges([&](int64_t, int64_t table, Range lookup_range) {
    const SortedLookups& lookups = sorted[table];
    const Range range = lookups.find_segments(lookup_range);
    const int64_t* indices = lookups.indices + range.begin;
    const int64_t width = args.tables[table].width;
    if (auto* dense_grad = static_cast<float*>(args.tables[table].data)) {
      return sum_segments(lookups.segments, range, sum_grads[table], dense_grad, width, indices);
    }
    std::copy_n(indices, range.size(), sparse_grads[table].indices + range.begin);
    sum_segments(lookups.segments, range, sum_grads[table],
                 static_cast<float*>(sparse_grads[table].values) + range.begin * width, width);
  });
}

}  // namespace deepembed::DEEPEMBED_ISA
