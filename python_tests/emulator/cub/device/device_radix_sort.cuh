// Emulates CUB's radix sort. Like CUB, it is stable, ignores the key bits outside
// [begin_bit, end_bit), and leaves unspecified data in the buffers that are not current.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }

  T* d_buffers[2];
  int selector = 0;
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* workspace, size_t& workspace_bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int count, int begin_bit, int end_bit,
                               cudaStream_t) {
    if (!workspace) {
      workspace_bytes = 1;
      return cudaSuccess;
    }
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int index) {
      return (keys.Current()[index] & ((uint64_t{1} << end_bit) - 1)) >> begin_bit;
    });
    permute_buffer(keys, order);
    permute_buffer(values, order);
    return cudaSuccess;
  }

 private:
  template <class T>
  static void permute_buffer(DoubleBuffer<T>& buffer, const std::vector<int>& order) {
    std::ranges::transform(order, buffer.Alternate(),
                           [&](int index) { return buffer.Current()[index]; });
    std::memset(buffer.Current(), 0xFF, order.size() * sizeof(T));
    buffer.selector ^= 1;
  }
};

}  // namespace cub
