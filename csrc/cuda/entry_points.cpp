#include "cuda/entry_points.h"

namespace deepembed {

const Kernels& get_active_kernels() {
  static const Kernels kernels = {
      .stores_half_precision = true,
      .raise_data_errors = cuda::raise_data_errors,
      .embedding_forward = cuda::embedding_forward,
      .embedding_backward = cuda::embedding_backward,
      .embedding_bag_forward = cuda::embedding_bag_forward,
      .embedding_bag_backward = cuda::embedding_bag_backward,
      .sparse_adam_step = cuda::sparse_adam_step,
      .recurrent_forward = cuda::recurrent_forward,
      .recurrent_backward = cuda::recurrent_backward,
      .tensor_core_forward = cuda::tensor_core_forward,
      .tensor_core_backward = cuda::tensor_core_backward,
      .head_forward = cuda::head_forward,
      .head_backward = cuda::head_backward,
      .fold_forward = cuda::fold_forward,
      .fold_backward = cuda::fold_backward,
      .gather_batch = cuda::gather_batch,
      .loss_forward_backward = cuda::loss_forward_backward,
      .capturable_adam_step = cuda::capturable_adam_step,
  };
  return kernels;
}

}  // namespace deepembed

// For `deepembed doctor`, which reads it through ctypes.
extern "C" __attribute__((visibility("default"))) const char* deepembed_cuda_build() {
  return DEEPEMBED_CUDA_BUILD;
}
