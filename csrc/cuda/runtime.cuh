// Launches and typed access. Kernels reach the CUDA runtime only through here and
// use no <<<>>> syntax, so the emulator in python_tests compiles the same files as plain C++.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/context.h"
#include "core/dropout.h"
#include "cuda/primitives.cuh"

namespace deepembed::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullWarpMask = 0xFFFFFFFF;
constexpr int kThreads = 256;

// Without the second number, the compiler spills registers to fit in more blocks than ever run.
#define DE_BLOCK_BOUNDS __launch_bounds__(kThreads, 3)

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("CUDA error in deepembed_ext: ") +
                           cudaGetErrorString(status) +
                           ". `deepembed doctor` describes the build.");
}

struct DeviceLimits {
  int sm_count;
  int compute_capability;  // such as 90: that of the code in use, which may be older than the GPU
  int shared_bytes;        // the maximum for one block
};

// Of the current device.
DeviceLimits get_device_limits();

// Grids have one dimension, because only x may exceed 65,535.
struct Grid {
  int64_t block_count;
  int thread_count = kThreads;
  int64_t shared_bytes = 0;
  int cluster_size = 1;         // above 1 from sm_90 on; at most 8, and a divisor of `block_count`
  bool is_cooperative = false;  // for sync_grid; `block_count` is at most count_resident_blocks()
};

// One thread per element.
inline Grid make_elementwise_grid(int64_t element_count) {
  return {ceil_div(element_count, kThreads)};
}

// A Grid as the CUDA runtime takes it.
class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(const void* kernel, Grid grid, void* launch_stream);
  LaunchConfig(const LaunchConfig&) = delete;

 private:
  cudaLaunchAttribute attributes_[2] = {};
};

int count_resident_blocks(const void* kernel, Grid grid);

// How many blocks the device runs at once, in whole clusters. `grid.block_count` is ignored.
template <class... Parameters>
int count_resident_blocks(void (*kernel)(Parameters...), Grid grid) {
  return count_resident_blocks(reinterpret_cast<const void*>(kernel), grid);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Context& context, Arguments... arguments) {
  if (grid.block_count == 0) return;
  const LaunchConfig config(reinterpret_cast<const void*>(kernel), grid, context.get_stream());
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

DE_DEVICE int64_t get_global_thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

template <class T>
DE_INLINE T get_min(T a, T b) {
  return b < a ? b : a;
}

// A thread stalls on a load only when it uses the value, and conversion is a use. So prefetched
// values stay as raw bits until they are needed. Zero bits are zero in every type.
DE_DEVICE uint32_t load_bits(const void* data, Storage storage, int64_t index) {
  if (storage == Storage::kFloat32) return __float_as_uint(static_cast<const float*>(data)[index]);
  return static_cast<const uint16_t*>(data)[index];
}

DE_DEVICE float widen_to_float(uint32_t bits, Storage storage) {
  if (storage == Storage::kFloat16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(storage == Storage::kBFloat16 ? bits << 16 : bits);
}

// The whole grid takes one branch, which costs far less than building each kernel three times.
DE_DEVICE float load(const void* data, Storage storage, int64_t index) {
  return widen_to_float(load_bits(data, storage, index), storage);
}

DE_DEVICE void store(void* data, Storage storage, int64_t index, float value) {
  if (storage == Storage::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (storage == Storage::kFloat16) {
    static_cast<__half*>(data)[index] = __float2half(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16(value);
  }
}

// Sums in a fixed order, as four chains, which reduce rounding error and keep several loads in
// flight.
DE_DEVICE float sum_partials(const float* first, int count, int64_t stride) {
  float sums[4] = {};
  for (int index = 0; index < count; index += 4) {
#pragma unroll
    for (int chain = 0; chain < 4; ++chain) {
      sums[chain] += index + chain < count ? first[(index + chain) * stride] : 0.0f;
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// sums[4 * i + j] += a[i] * b[j], for j < 3 only if `skips_last`
DE_DEVICE void add_outer_product(float (&sums)[16], float4 a, float4 b, bool skips_last = false) {
  const float a_values[4] = {a.x, a.y, a.z, a.w}, b_values[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int index = 0; index < 16; ++index) {
    if (index % 4 < 3 || !skips_last) sums[index] += a_values[index / 4] * b_values[index % 4];
  }
}

}  // namespace deepembed::cuda
