#include "cuda/runtime.cuh"

namespace deepembed::cuda {
namespace {

int get_device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

__global__ void device_probe_kernel() {}

// A GPU may run code that was compiled for an older one, and then lacks the newer instructions.
cudaError_t query_compiled_capability(int& capability) {
  cudaFuncAttributes attributes = {};
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(device_probe_kernel));
  capability = attributes.ptxVersion;
  return status;
}

}  // namespace

DeviceLimits get_device_limits() {
  int capability;
  check_cuda(query_compiled_capability(capability));
  return {get_device_attribute(cudaDevAttrMultiProcessorCount), capability,
          get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

LaunchConfig::LaunchConfig(const void* kernel, Grid grid, void* launch_stream)
    : cudaLaunchConfig_t{} {
  if (grid.block_count > INT32_MAX) {
    throw std::runtime_error("the input is too large for one launch");
  }
  if (grid.shared_bytes > 48 * 1024) {
    // Always the device's limit, so that no other thread can lower it before the launch.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  }
  gridDim = dim3(grid.block_count);
  blockDim = dim3(grid.thread_count);
  dynamicSmemBytes = grid.shared_bytes;
  stream = static_cast<cudaStream_t>(launch_stream);
  attrs = attributes_;
  if (grid.cluster_size > 1) {
    attrs[numAttrs].id = cudaLaunchAttributeClusterDimension;
    attrs[numAttrs++].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  if (grid.is_cooperative) {
    attrs[numAttrs].id = cudaLaunchAttributeCooperative;
    attrs[numAttrs++].val.cooperative = 1;
  }
}

int count_resident_blocks(const void* kernel, Grid grid) {
  grid.block_count = grid.cluster_size;
  const LaunchConfig config(kernel, grid, nullptr);
  int count;
  if (grid.cluster_size > 1) {
    check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
    return count * grid.cluster_size;
  }
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, grid.thread_count,
                                                           grid.shared_bytes));
  return count * get_device_attribute(cudaDevAttrMultiProcessorCount);
}

}  // namespace deepembed::cuda

// For native.py, through ctypes. Returns null and sets `compute_capability` if the current device
// can run the kernels, or else returns the reason.
extern "C" __attribute__((visibility("default"))) const char* deepembed_cuda_probe_device(
    int* compute_capability) {
  const cudaError_t status = deepembed::cuda::query_compiled_capability(*compute_capability);
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // so that a launch on another device does not report it
  return cudaGetErrorString(status);
}
