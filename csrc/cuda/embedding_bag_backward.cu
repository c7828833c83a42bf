// Each step is one launch for all tables:
// 1. A thread per lane of a bag undoes the dropout and the mean, giving the gradient of its sum.
// 2. A thread per lookup finds its bag, validates its index, and computes its weight's gradient.
// 3. For sparse gradients, a thread per lane of a lookup copies its bag's gradient, times its
// weight. Dense gradients then take the embedding op's sort and reduction, which read the same
// products.
#include "cuda/embedding_bag.cuh"
#include "cuda/embedding_reduce.cuh"
#include "cuda/embedding_upload.cuh"
#include "cuda/entry_points.h"

namespace deepembed::cuda {
namespace {

// The results of steps 1 and 2 for one table.
struct LookupGrads {
  GradVector* sum_grads;  // [row_count, lane_count]
  int64_t* bag_indices;   // [lookup_count]; -1 for a lookup that has no gradient
  const void* weights;
  int64_t lookup_count, lane_count;

  template <int kCount>
  DE_DEVICE void load_lookups(const int64_t (&lookups)[kCount], int64_t lane, Storage storage,
                              GradVector (&values)[kCount]) const {
    int64_t bags[kCount];
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      bags[index] = lookups[index] < lookup_count ? bag_indices[lookups[index]] : -1;
    }
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      values[index] = bags[index] < 0 ? GradVector{} : sum_grads[bags[index] * lane_count + lane];
    }
    if (!weights) return;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (bags[index] >= 0) scale_lane(values[index], load(weights, storage, lookups[index]));
    }
  }
};

// `data` is the table's values, if grad_weights is set.
struct BackwardTable : BagTable {
  GradVector* sum_grads;
  int64_t *bag_indices, *valid_indices;
  void* grad_weights;
};

// `data` is the values of the sparse gradient.
struct SparseTable : EmbeddingTable {
  LookupGrads grads;
};

__global__ void DE_BLOCK_BOUNDS
embedding_bag_backward_sums_kernel(const __grid_constant__ TableGrid<BackwardTable> grid,
                                   const __grid_constant__ EmbeddingRows batch,
                                   const void* grad_output, bool is_mean, DataErrors* errors) {
  const auto thread = grid.locate_thread();
  const BackwardTable& table = thread.table;
  const int64_t bag = thread.index / table.count_lanes();
  if (bag >= batch.row_count) return;
  const TableLane<kBagLaneWidth> table_lane(batch, table, thread.table_index,
                                            thread.index % table.count_lanes());
  GradVector grad = table_lane.view_output(grad_output).load_row(bag);
  table_lane.apply_dropout(bag, grad);
  const BagRange range = read_bag_range(table.bags, bag, thread.table_index, errors);
  if (is_mean) {
    int64_t count = range.end - range.begin;
    for (int64_t lookup = range.begin; table.bags.padding_index >= 0 && lookup < range.end;
         ++lookup) {
      count -= table.bags.get_index(lookup) == table.bags.padding_index;
    }
    if (count > 0) scale_lane(grad, 1.0f / count);
  }
  table.sum_grads[thread.index] = grad;
}

// The last bag that starts at or before `lookup`, or -1 if `lookup` is past the end of the last.
DE_DEVICE int64_t find_bag(const Bags& bags, int64_t bag_count, int64_t lookup) {
  if (bag_count == 0 || lookup >= bags.get_offset(bag_count)) return -1;
  if (!bags.offsets) return lookup / bags.bag_size;
  int64_t low = 0;
  for (int64_t high = bag_count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (bags.get_offset(middle) <= lookup ? low : high) = middle;
  }
  return low;
}

__global__ void DE_BLOCK_BOUNDS embedding_bag_backward_lookups_kernel(
    const __grid_constant__ TableGrid<BackwardTable> grid,
    const __grid_constant__ EmbeddingRows batch, DataErrors* errors) {
  const auto thread = grid.locate_thread();
  const BackwardTable& table = thread.table;
  const int64_t lookup = thread.index;
  if (lookup >= table.bags.lookup_count) return;
  int64_t bag = find_bag(table.bags, batch.row_count, lookup);
  // A lookup in no bag repeats the first one's index, so that it adds no row to a sparse gradient.
  int64_t index = table.bags.get_index(bag < 0 ? 0 : lookup);
  if (!is_valid_index(index, table.cardinality)) {
    if (bag >= 0) report_error(errors->row, index, thread.table_index, table.cardinality);
    // An optimizer may run before the host raises the error, and would write out of bounds.
    index = 0;
    bag = -1;
  }
  if (index == table.bags.padding_index) bag = -1;
  table.bag_indices[lookup] = bag;
  table.valid_indices[lookup] = index;
  if (!table.grad_weights) return;

  GradVector sums = {};
  for (int64_t lane = 0; bag >= 0 && lane < table.count_lanes(); ++lane) {
    const GradVector value = TableLane<kBagLaneWidth>(batch, table, thread.table_index, lane)
                                 .view_table()
                                 .load_row(index);
    const GradVector grad = table.sum_grads[bag * table.count_lanes() + lane];
#pragma unroll
    for (int column = 0; column < kBagLaneWidth; ++column) {
      sums.elements[column] += value.elements[column] * grad.elements[column];
    }
  }
  store(table.grad_weights, batch.storage, lookup,
        (sums.elements[0] + sums.elements[1]) + (sums.elements[2] + sums.elements[3]));
}

__global__ void DE_BLOCK_BOUNDS
embedding_bag_backward_sparse_kernel(const __grid_constant__ TableGrid<SparseTable> grid,
                                     const __grid_constant__ EmbeddingRows batch) {
  const auto thread = grid.locate_thread();
  const LookupGrads& grads = thread.table.grads;
  const int64_t lookup = thread.index / grads.lane_count, lane = thread.index % grads.lane_count;
  if (lookup >= grads.lookup_count) return;
  GradVector values[1];
  grads.load_lookups<1>({lookup}, lane, batch.storage, values);
  TableLane<kBagLaneWidth>(batch, thread.table, 0, lane).view_table().store_row(lookup, values[0]);
}

struct LookupGradReader {
  const LookupGrads* tables;
  Storage storage;

  DE_DEVICE auto open_lane(const SortedTable& table, int64_t lane) const {
    return [grads = tables[table.table_index], lane, storage = storage](
               const int64_t (&lookups)[kLoadsInFlight], GradVector(&values)[kLoadsInFlight]) {
      grads.load_lookups(lookups, lane, storage, values);
    };
  }
};

}  // namespace

void embedding_bag_backward(const EmbeddingBagBackward& args, Context& context) {
  int64_t total_lane_count = 0, total_lookup_count = 0;
  for (int index = 0; index < args.table_count; ++index) {
    total_lane_count += ceil_div(args.tables[index].width, kBagLaneWidth);
    total_lookup_count += args.bags[index].lookup_count;
  }
  GradVector* sum_grads = context.allocate_scratch<GradVector>(args.row_count * total_lane_count);
  int64_t* bag_indices = context.allocate_scratch<int64_t>(total_lookup_count);
  int64_t* valid_indices = context.allocate_scratch<int64_t>(total_lookup_count);

  std::vector<BackwardTable> tables;
  std::vector<SparseTable> sparse_tables;
  std::vector<LookupGrads> lookup_grads;
  std::vector<IndexList> dense_lists;
  std::vector<int> dense_table_indices;
  for (int index = 0; index < args.table_count; ++index) {
    const BagGrads& grads = args.grads[index];
    const int64_t lookup_count = args.bags[index].lookup_count;
    const bool is_dense = args.tables[index].data != nullptr;
    BackwardTable table = {{args.tables[index], args.bags[index]},
                           sum_grads,
                           bag_indices,
                           valid_indices,
                           grads.grad_weights};
    table.data = const_cast<void*>(grads.table);
    lookup_grads.push_back(
        {sum_grads, bag_indices, table.bags.weights, lookup_count, table.count_lanes()});
    dense_lists.push_back({valid_indices, is_dense ? lookup_count : 0});
    if (is_dense) dense_table_indices.push_back(index);
    if (grads.is_sparse) {
      const SparseGrad grad = args.allocate_sparse_grad(index, lookup_count);
      table.valid_indices = grad.indices;
      sparse_tables.push_back({{grad.values, lookup_count, table.width}, lookup_grads.back()});
    }
    tables.push_back(table);
    sum_grads += args.row_count * table.count_lanes();
    bag_indices += lookup_count;
    valid_indices += lookup_count;
  }

  DataErrors* errors = get_data_errors(args, true);
  const EmbeddingRows& batch = args;
  launch_for_tables(
      embedding_bag_backward_sums_kernel, tables,
      [&](const BagTable& table) { return args.row_count * table.count_lanes(); }, context, batch,
      args.grad_output, args.is_mean, errors);
  launch_for_tables(
      embedding_bag_backward_lookups_kernel, tables,
      [](const BagTable& table) { return table.bags.lookup_count; }, context, batch, errors);
  launch_for_tables(
      embedding_bag_backward_sparse_kernel, sparse_tables,
      [](const SparseTable& table) { return table.grads.lookup_count * table.grads.lane_count; },
      context, batch);
  if (dense_table_indices.empty()) return;

  zero_gradients(args, dense_table_indices, context);
  const LookupGradReader reader = {upload_array(lookup_grads, context), args.storage};
  for (const auto& [plan, entries] : sort_lists(args.tables, dense_lists, errors, context)) {
    reduce_sorted_lookups(plan, entries, reader, DenseGradWriter{args, plan.first_row > 0},
                          context);
  }
}

}  // namespace deepembed::cuda
