// CUDA's keywords, vector types and device intrinsics.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

#define DE_VECTOR_TYPES(name, T)                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
DE_VECTOR_TYPES(float, float)
DE_VECTOR_TYPES(int, int)
DE_VECTOR_TYPES(uint, unsigned)
DE_VECTOR_TYPES(longlong, long long)
#undef DE_VECTOR_TYPES

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum class Scope { kWarp, kBlock, kCluster, kGrid };

extern void* shared_memory;

// `line` distinguishes the barriers of one kernel, so that divergence is detected.
void wait_at_barrier(Scope scope, int line);

// Lets other threads run. If none of them makes progress, the launch fails as a deadlock.
void wait_until(const std::function<bool()>& is_ready);

// A warp barrier at which each lane contributes a value. Returns all 32.
const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line);

void* map_shared_to_rank(const void* pointer, int rank);

// Makes the launch fail with `message` unless `condition` holds.
void require(bool condition, const char* message);
void require_compute_capability(int minimum);

// A source lane outside the warp gives the caller's own value.
template <class T>
T shuffle(unsigned mask, T value, unsigned source_lane, int line) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const uint64_t* lane_values = warp_exchange(mask, bits, line);
  if (source_lane < 32) {
    std::memcpy(static_cast<void*>(&value), &lane_values[source_lane], sizeof(T));
  }
  return value;
}

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::wait_at_barrier(emulator::Scope::kBlock, line);
}

inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::warp_exchange(mask, 0, line);
}

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane, int line = __builtin_LINE()) {
  return emulator::shuffle(mask, value, lane % 32, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return emulator::shuffle(mask, value, threadIdx.x % 32 ^ distance, line);
}

inline unsigned __match_any_sync(unsigned mask, uint64_t value, int line = __builtin_LINE()) {
  const uint64_t* lane_values = emulator::warp_exchange(mask, value, line);
  unsigned matches = 0;
  for (int lane = 0; lane < 32; ++lane) matches |= unsigned{lane_values[lane] == value} << lane;
  return matches;
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return __match_any_sync(mask, vote, line) ^ (vote ? 0 : ~0u);
}

template <class T>
T __ldg(const T* address) {
  emulator::require(reinterpret_cast<uintptr_t>(address) % sizeof(T) == 0, "misaligned load");
  return *address;
}

// Integers only, because float atomics would make results depend on the schedule.
template <std::integral T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, *address + value);
}

template <std::integral T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return std::exchange(*address, value);
}

inline void __threadfence() {}
inline void __threadfence_system() {}
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __ffs(int value) { return __builtin_ffs(value); }
