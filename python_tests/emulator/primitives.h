// The PTX instructions of csrc/cuda/primitives.cuh.
//
// An asynchronous copy or store poisons its destination when it starts, and delivers its data only
// at the wait. So a missing wait and an early reuse of a buffer both read NaN.
#pragma once

#include "intrinsics.h"

namespace emulator {

enum class MmaType { kFloat16, kTf32 };

void run_mma(MmaType type, int k_size, float (&c)[4], uint4 a, uint2 b, int line);
void start_copy(void* destination, const void* source, int byte_count, int source_bytes);
void commit_copies();
void wait_for_copies(size_t pending_group_count);

// Drops what a finished block, or a whole launch, left in flight.
void discard_pending_copies(const void* block_memory);
void discard_pending_writes();

}  // namespace emulator

namespace deepembed::cuda {

template <class T>
T* get_shared_memory() {
  return static_cast<T*>(emulator::shared_memory);
}

inline void mma_f16(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1, int line = __builtin_LINE()) {
  emulator::run_mma(emulator::MmaType::kFloat16, 16, c, a, {b0, b1}, line);
}

inline void mma_tf32(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1,
                     int line = __builtin_LINE()) {
  emulator::run_mma(emulator::MmaType::kTf32, 8, c, a, {b0, b1}, line);
}

inline void mma_tf32_k4(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b,
                        int line = __builtin_LINE()) {
  emulator::run_mma(emulator::MmaType::kTf32, 4, c, {a0, a1}, {b}, line);
}

inline uint32_t round_mantissa(float value, int bit_count) {
  const uint32_t bits = __float_as_uint(value), unit = 1u << (23 - bit_count);
  return std::isnan(value) ? 0x7FFFFFFF : (bits + unit / 2) & -unit;
}

inline uint32_t round_to_tf32(float value) { return round_mantissa(value, 10); }

// PTX allows a relative error of 2^-11. This assumes 2^-17, and the GPU tests check the real one.
inline float approximate_tanh(float x) { return __uint_as_float(round_mantissa(tanhf(x), 16)); }
inline float approximate_exp2(float x) { return exp2f(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }

inline int reload_thread_index() { return threadIdx.x; }
inline uintptr_t add_offset(uintptr_t address, int64_t byte_offset) {
  return address + byte_offset;
}

template <int kBytes>
void copy_prefix_async(void* destination, const void* source, int source_bytes) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  emulator::start_copy(destination, source, kBytes, source_bytes);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

template <class T>
void store_if(bool condition, T* address, T value) {
  if (condition) *address = value;
}

inline void sync_grid(int line = __builtin_LINE()) {
  emulator::wait_at_barrier(emulator::Scope::kGrid, line);
}

inline void sync_cluster(int line = __builtin_LINE()) {
  emulator::wait_at_barrier(emulator::Scope::kCluster, line);
}

template <class T>
T* map_shared_to_rank(T* pointer, int rank) {
  return static_cast<T*>(emulator::map_shared_to_rank(pointer, rank));
}

// Its state is in a table of primitives.cpp, keyed by its address.
class TransactionBarrier {
 public:
  void initialize();
  void expect_bytes_if(bool condition, int byte_count);
  void wait(int parity);
  void start_store(void* destination, const void* value, int byte_count);

 private:
  uint64_t signature_;
};

class RemoteShared {
 public:
  explicit RemoteShared(int rank) : rank_(rank) {}

  template <class T>
  void store_if(bool condition, T* address, T value, TransactionBarrier& barrier) const {
    if (!condition) return;
    map_shared_to_rank(&barrier, rank_)
        ->start_store(map_shared_to_rank(address, rank_), &value, sizeof(T));
  }

 private:
  int rank_;
};

}  // namespace deepembed::cuda
