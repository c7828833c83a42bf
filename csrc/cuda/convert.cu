#include "cuda/convert.cuh"

namespace deepembed::cuda {
namespace {

__global__ void convert_storage_kernel(const void* source, Storage source_storage, void* target,
                                       Storage target_storage, int64_t count) {
  const int64_t index = get_global_thread_index();
  if (index < count) store(target, target_storage, index, load(source, source_storage, index));
}

}  // namespace

const float* convert_to_float32(const void* data, Storage storage, int64_t count,
                                Context& context) {
  if (storage == Storage::kFloat32) return static_cast<const float*>(data);
  float* floats = context.allocate_scratch<float>(count);
  launch(convert_storage_kernel, make_elementwise_grid(count), context, data, storage, floats,
         Storage::kFloat32, count);
  return floats;
}

FloatResult::FloatResult(void* target, Storage storage, int64_t count, Context& context)
    : target_(target), storage_(storage), count_(target ? count : 0) {
  floats_ = storage == Storage::kFloat32 ? static_cast<float*>(target)
                                         : context.allocate_scratch<float>(count_);
}

void FloatResult::store_result(Context& context) const {
  if (floats_ == target_) return;
  launch(convert_storage_kernel, make_elementwise_grid(count_), context, floats_, Storage::kFloat32,
         target_, storage_, count_);
}

}  // namespace deepembed::cuda
