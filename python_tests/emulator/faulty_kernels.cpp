// Kernels with known faults, which test_emulator.py expects the emulator to expose.
#include <cuda_runtime.h>

#include <string>

#include "cuda/primitives.cuh"

namespace {

using namespace deepembed::cuda;

void reverse_through_shared_memory(float* values, bool has_barrier) {
  auto* shared = static_cast<float*>(emulator::shared_memory);
  shared[threadIdx.x] = threadIdx.x;
  if (has_barrier) __syncthreads();
  values[threadIdx.x] = shared[blockDim.x - 1 - threadIdx.x];
}

void sync_in_each_branch(float*, bool) {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

void sync_after_return(float*, bool) {
  if (threadIdx.x != 5) __syncthreads();
}

void shuffle_in_branch(float* values, bool) {
  if (threadIdx.x % 2) values[threadIdx.x] = __shfl_xor_sync(~0u, 1.0f, 1);
}

void copy_through_shared_memory(float* values, bool has_wait) {
  float* slot = get_shared_memory<float>() + threadIdx.x;
  values[threadIdx.x] = *slot = threadIdx.x;
  copy_async<4>(slot, values + threadIdx.x, true);
  commit_copies();
  has_wait ? wait_for_copies<0>() : wait_for_copies<1>();
  values[threadIdx.x] = *slot;
}

// Each block of a pair sends its thread indices to the other.
template <int kExpectedBytes>
void exchange_in_cluster(float* values, bool has_wait) {
  float* slot = get_shared_memory<float>() + threadIdx.x;
  auto& barrier = *reinterpret_cast<TransactionBarrier*>(get_shared_memory<float>() + blockDim.x);
  if (threadIdx.x == 0) barrier.initialize();
  sync_cluster();
  barrier.expect_bytes_if(threadIdx.x == 0, kExpectedBytes);
  RemoteShared(1 - blockIdx.x).store_if(true, slot, float(threadIdx.x), barrier);
  if (has_wait) barrier.wait(0);
  values[threadIdx.x] = *slot;
  sync_cluster();
}

void read_from_unstarted_block(float* values, bool) {
  values[threadIdx.x] = *map_shared_to_rank(get_shared_memory<float>(), 1 - blockIdx.x);
}

}  // namespace

// Returns the launch's error, which is empty if there was none.
extern "C" __attribute__((visibility("default"))) const char* deepembed_emulator_launch_test_kernel(
    int kernel_index, bool has_barrier, unsigned grid_y, unsigned thread_count,
    unsigned shared_bytes, unsigned cluster_size, float* values) {
  const auto kernels = {reverse_through_shared_memory,
                        sync_in_each_branch,
                        sync_after_return,
                        shuffle_in_branch,
                        copy_through_shared_memory,
                        exchange_in_cluster<256>,
                        exchange_in_cluster<260>,
                        read_from_unstarted_block};
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension, {{cluster_size, 1, 1}}};
  const cudaLaunchConfig_t config = {
      dim3(cluster_size, grid_y), dim3(thread_count), shared_bytes, nullptr, &cluster, 1};
  const cudaError_t status =
      cudaLaunchKernelEx(&config, kernels.begin()[kernel_index], values, has_barrier);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}
