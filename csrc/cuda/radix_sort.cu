// The only instantiation of CUB, which is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "cuda/radix_sort.cuh"

namespace deepembed::cuda {

KeyValuePairs sort_pairs(KeyValuePairs pairs, int count, int key_bits, Context& context) {
  cub::DoubleBuffer<uint32_t> keys(pairs.keys, context.allocate_scratch<uint32_t>(count));
  cub::DoubleBuffer<uint32_t> values(pairs.values, context.allocate_scratch<uint32_t>(count));
  const auto stream = static_cast<cudaStream_t>(context.get_stream());
  size_t workspace_bytes = 0;
  const auto run_sort = [&](void* workspace) {
    check_cuda(cub::DeviceRadixSort::SortPairs(workspace, workspace_bytes, keys, values, count, 0,
                                               key_bits, stream));
  };
  run_sort(nullptr);  // only sets workspace_bytes
  run_sort(context.allocate_scratch<char>(workspace_bytes));
  return {keys.Current(), values.Current()};
}

}  // namespace deepembed::cuda
