// Dense gradients of large tables: zero them, sort the lookups, and write each touched row's sum.
#include "cuda/embedding_backward.cuh"
#include "cuda/embedding_reduce.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kMaxZeroedTables = 160;  // keeps the params within the 4 KB argument limit
constexpr int kZeroedBytesPerBlock = 4 * kThreads * sizeof(GradVector);

struct ZeroParams {
  int table_count;
  int64_t first_blocks[kMaxZeroedTables], byte_counts[kMaxZeroedTables];
  char* grads[kMaxZeroedTables];  // fresh tensors, so aligned to 16 bytes
};

__global__ void embedding_backward_zero_kernel(const __grid_constant__ ZeroParams params) {
  const int local_index = find_segment(params.first_blocks, params.table_count, blockIdx.x);
  const int64_t first_byte = (blockIdx.x - params.first_blocks[local_index]) * kZeroedBytesPerBlock;
  const int byte_count =
      get_min<int64_t>(kZeroedBytesPerBlock, params.byte_counts[local_index] - first_byte);
  char* bytes = params.grads[local_index] + first_byte;
  const int vector_count = byte_count / sizeof(GradVector);
  for (int index = threadIdx.x; index < vector_count; index += kThreads) {
    reinterpret_cast<GradVector*>(bytes)[index] = {};
  }
  const int tail_byte = vector_count * sizeof(GradVector) + threadIdx.x;
  if (tail_byte < byte_count) bytes[tail_byte] = 0;
}

struct GradOutputReader {
  EmbeddingRows batch;
  const void* grad_output;

  DE_DEVICE auto open_lane(const SortedTable& table, int64_t lane) const {
    const TableLane<kGradLaneWidth> table_lane(batch, table, table.table_index, lane);
    const auto view = table_lane.view_output(grad_output);
    return [=](const int64_t (&rows)[kLoadsInFlight], GradVector(&values)[kLoadsInFlight]) {
      view.load_rows(rows, values);
#pragma unroll
      for (int index = 0; index < kLoadsInFlight; ++index) {
        table_lane.apply_dropout(rows[index], values[index]);
      }
    };
  }
};

}  // namespace

void zero_gradients(const EmbeddingLookup& args, const std::vector<int>& table_indices,
                    Context& context) {
  for (size_t first = 0; first < table_indices.size(); first += kMaxZeroedTables) {
    ZeroParams params = {};
    params.table_count = std::min<size_t>(kMaxZeroedTables, table_indices.size() - first);
    int64_t block_count = 0;
    for (int local_index = 0; local_index < params.table_count; ++local_index) {
      const EmbeddingTable& table = args.tables[table_indices[first + local_index]];
      params.grads[local_index] = static_cast<char*>(table.data);
      params.byte_counts[local_index] =
          table.cardinality * table.width * get_element_size(args.storage);
      params.first_blocks[local_index] = block_count;
      block_count += ceil_div(params.byte_counts[local_index], kZeroedBytesPerBlock);
    }
    launch(embedding_backward_zero_kernel, {block_count}, context, params);
  }
}

void run_sorted_backward(const EmbeddingBackward& args, const std::vector<int>& table_indices,
                         DataErrors* errors, Context& context) {
  zero_gradients(args, table_indices, context);
  for (const SortPlan& plan : plan_sorts(args, table_indices)) {
    reduce_sorted_lookups(plan, sort_lookups(args, plan, errors, context),
                          GradOutputReader{args, args.grad_output},
                          DenseGradWriter{args, plan.first_row > 0}, context);
  }
}

}  // namespace deepembed::cuda
