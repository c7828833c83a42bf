// The two implementations of the embedding backward pass. Each overwrites the gradients of the
// tables in `table_indices`.
#pragma once

#include <vector>

#include "core/embedding.h"
#include "cuda/data_errors.cuh"

namespace deepembed::cuda {

// How the sliced implementation divides a table's gradient among blocks.
struct TableSlicing {
  int lane_shift;   // a slice is 1 << lane_shift lanes wide
  int index_count;  // and this many rows long
  int64_t column_slice_count, index_slice_count;

  int64_t count_slices() const { return column_slice_count * index_slice_count; }
};

TableSlicing slice_table(const EmbeddingTable& table, int64_t batch_rows, int slice_capacity);

// The maximum number of vectors that a slice may hold on the current device.
int get_slice_capacity();

void run_sliced_backward(const EmbeddingBackward& args, const std::vector<int>& table_indices,
                         DataErrors* errors, Context& context);
void run_sorted_backward(const EmbeddingBackward& args, const std::vector<int>& table_indices,
                         DataErrors* errors, Context& context);

}  // namespace deepembed::cuda
