#include "cuda/recurrent_common.cuh"

namespace deepembed::cuda {
namespace {

__global__ void recurrent_backward_mask_input_kernel(const __grid_constant__ RecurrentInput layer,
                                                     void* result, Storage storage) {
  const int64_t index = get_global_thread_index(), position = index / layer.input_size;
  if (position >= layer.step_count * layer.batch_size) return;
  const int64_t row = layer.batch_first ? position / layer.step_count : position % layer.batch_size;
  const int64_t time =
      layer.batch_first ? position % layer.step_count : position / layer.batch_size;
  const bool is_padding = layer.lengths && time >= layer.lengths[row];
  store(result, storage, index, is_padding ? 0.0f : load(layer.input, layer.storage, index));
}

}  // namespace

const void* mask_padded_input(const RecurrentInput& layer, Storage storage, Context& context) {
  if (!layer.lengths && storage == layer.storage) return layer.input;
  const int64_t count = layer.step_count * layer.batch_size * layer.input_size;
  void* result = context.allocate_scratch<char>(count * get_element_bytes(storage));
  launch(recurrent_backward_mask_input_kernel, make_elementwise_grid(count), context, layer, result,
         storage);
  return result;
}

}  // namespace deepembed::cuda
