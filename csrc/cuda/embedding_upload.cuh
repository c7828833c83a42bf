// A SortPlan fills the kernel arguments, so a Reader's or Writer's per-table data goes in device
// memory. It travels as another kernel's arguments: unlike a copy from the host, a CUDA graph
// captures those by value.
#pragma once

#include <vector>

#include "cuda/runtime.cuh"

namespace deepembed::cuda {

template <class T>
struct UploadParams {
  static constexpr int kCapacity = 4000 / sizeof(T);  // within the 4 KB argument limit
  T elements[kCapacity];
};

template <class T>
__global__ void embedding_upload_kernel(const __grid_constant__ UploadParams<T> params, T* target) {
  target[threadIdx.x] = params.elements[threadIdx.x];
}

template <class T>
const T* upload_array(const std::vector<T>& elements, Context& context) {
  T* target = context.allocate_scratch<T>(elements.size());
  for (size_t first = 0; first < elements.size(); first += UploadParams<T>::kCapacity) {
    const int count = std::min<size_t>(UploadParams<T>::kCapacity, elements.size() - first);
    UploadParams<T> params = {};
    std::copy_n(elements.begin() + first, count, params.elements);
    launch(embedding_upload_kernel<T>, {1, count}, context, params, target + first);
  }
  return target;
}

}  // namespace deepembed::cuda
