// Chooses each table's implementation. The sliced one is a single launch, but every slice of a
// table scans the whole batch. The sorted one takes about ten launches, and no repeated work.
#include "cuda/embedding_backward.cuh"
#include "cuda/embedding_common.cuh"
#include "cuda/embedding_thresholds.h"
#include "cuda/entry_points.h"

namespace deepembed::cuda {

void embedding_backward(const EmbeddingBackward& args, Context& context) {
  const int slice_capacity = get_slice_capacity();
  std::vector<int> sliced_tables, large_tables;
  int64_t large_slice_count = 0, narrow_slice_count = 0;
  for (int index = 0; index < args.table_count; ++index) {
    if (!args.tables[index].data) continue;
    const TableSlicing slicing = slice_table(args.tables[index], args.row_count, slice_capacity);
    const bool is_large = slicing.index_slice_count > 1;
    (is_large ? large_tables : sliced_tables).push_back(index);
    if (!is_large) continue;
    large_slice_count += slicing.count_slices();
    if (args.tables[index].width * get_element_size(args.storage) < kMinWideRowBytes) {
      narrow_slice_count += slicing.count_slices();
    }
  }
  DataErrors* errors = get_data_errors(args);
  if (args.row_count > kMaxScannedRows || narrow_slice_count > kMaxNarrowSlices ||
      (args.row_count > kMinSortedRows &&
       large_slice_count * args.row_count > kMaxScannedIndices)) {
    run_sorted_backward(args, large_tables, errors, context);
  } else {
    sliced_tables.insert(sliced_tables.end(), large_tables.begin(), large_tables.end());
  }
  run_sliced_backward(args, sliced_tables, errors, context);
}

}  // namespace deepembed::cuda
