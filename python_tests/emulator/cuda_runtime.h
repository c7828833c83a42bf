// The part of CUDA that csrc/cuda uses, on the CPU. It replaces the real header, so the
// kernels and their launchers compile unchanged. emulator.cpp runs them.
#pragma once

#include <cstdlib>
#include <cstring>
#include <tuple>

#include "intrinsics.h"

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr {
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMultiProcessorCount,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeClusterDimension, cudaLaunchAttributeCooperative };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };
using cudaStream_t = struct Stream*;

struct cudaFuncAttributes {
  int ptxVersion;
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    struct {
      unsigned x, y, z;
    } clusterDim;
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, size_t argument_bytes,
                   const std::function<void()>& body);

// The emulation of a function of libtorch_cuda or cuBLAS.
void* find_library_function(const char* name);

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes);
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void* kernel,
                                                          int thread_count, size_t shared_bytes);
cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel,
                                           const cudaLaunchConfig_t* config);

inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return cudaSuccess;
}

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  *memory = std::memset(std::malloc(bytes), 0xFF, bytes);
  return cudaSuccess;
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, T& symbol) {
  *address = &symbol;
  return cudaSuccess;
}

inline cudaError_t cudaMemset2DAsync(void* memory, size_t pitch, int value, size_t row_bytes,
                                     size_t row_count, cudaStream_t) {
  for (size_t row = 0; row < row_count; ++row) {
    std::memset(static_cast<char*>(memory) + row * pitch, value, row_bytes);
  }
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments are copied as bytes");
  const std::tuple<Parameters...> copies(arguments...);
  return emulator::launch(*config, reinterpret_cast<const void*>(kernel), sizeof(copies),
                          [&] { std::apply(kernel, copies); });
}
