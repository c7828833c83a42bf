// Every inline PTX instruction. python_tests/emulator/primitives.h has the same functions in C++.
//
// MMA fragment layouts, with group = lane / 4 and t = lane_in_group = lane % 4:
//   accumulator  c[0] (group, 2 * t)  c[1] (group, 2 * t + 1)  c[2], c[3]: row group + 8
//   f16  m16n8k16  a.x (group, k = 2 * t + {0, 1})  a.y: row + 8  a.z: k + 8  a.w: both
//                  b0 (k = 2 * t + {0, 1}, column group)  b1: k + 8
//   tf32 m16n8k8   a.x (group, k = t)  a.y: row + 8  a.z: k + 4  a.w: both
//                  b0 (k = t, column group)  b1: k + 4
//   tf32 m16n8k4   a0 (group, k = t)  a1: row + 8  b (k = t, column group)
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define DE_DEVICE __device__ __forceinline__

// The architecture being compiled, such as 90. The host pass and the emulator see every kernel.
#ifdef __CUDA_ARCH__
#define DE_ARCHITECTURE (__CUDA_ARCH__ / 10)
#else
#define DE_ARCHITECTURE 1000
#endif

#ifndef __CUDACC__
#include <primitives.h>
#else

// Launchers check the compute capability, so older architectures never reach these instructions.
#if DE_ARCHITECTURE >= 80
#define DE_FROM_SM80(...) __VA_ARGS__
#else
#define DE_FROM_SM80(...) __trap()
#endif
#if DE_ARCHITECTURE >= 90
#define DE_FROM_SM90(...) __VA_ARGS__
#else
#define DE_FROM_SM90(...) __trap()
#endif

namespace deepembed::cuda {

// All shared memory is dynamic, so that the emulator can poison it and check its bounds.
template <class T>
DE_DEVICE T* get_shared_memory() {
  extern __shared__ float4 block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

DE_DEVICE uint32_t get_shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

DE_DEVICE void mma_f16(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  DE_FROM_SM80(
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},"
          " {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),
          "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0),
          "r"(b1)));
}

DE_DEVICE void mma_tf32(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  DE_FROM_SM80(
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3},"
          " {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),
          "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0),
          "r"(b1)));
}

DE_DEVICE void mma_tf32_k4(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  DE_FROM_SM80(
      asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5},"
          " {%6}, {%0,%1,%2,%3};" : "+f"(c[0]),
          "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(b)));
}

DE_DEVICE uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
#if DE_ARCHITECTURE >= 90
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));  // 1 instruction; .rna takes 3
#else
  DE_FROM_SM80(asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value)));
#endif
  return bits;
}

DE_DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DE_DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DE_DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// threadIdx.x, read anew. What is derived from it is then not kept in registers from an earlier
// read.
DE_DEVICE int reload_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Opaque, because the compiler would keep a register pair for each multiple of a stride.
DE_DEVICE uintptr_t add_offset(uintptr_t address, int64_t byte_offset) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(address) : "l"(byte_offset));
  return address;
}

// Starts a copy of kBytes from global to shared memory. Bytes past `source_bytes` become zero.
template <int kBytes>
DE_DEVICE void copy_prefix_async(void* destination, const void* source, int source_bytes) {
  if constexpr (kBytes == 16) {
    DE_FROM_SM80(asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(get_shared_address(destination)),
        "l"(source), "r"(source_bytes) : "memory"));
  } else {
    DE_FROM_SM80(asm volatile(
        "cp.async.ca.shared.global [%0], [%1], %2, %3;" : : "r"(get_shared_address(destination)),
        "l"(source), "n"(kBytes), "r"(source_bytes) : "memory"));
  }
}

DE_DEVICE void commit_copies() { DE_FROM_SM80(asm volatile("cp.async.commit_group;")); }

// Returns when at most kPending of this thread's committed groups are incomplete.
template <int kPending>
DE_DEVICE void wait_for_copies() {
  DE_FROM_SM80(asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory"));
}

// Predicated global stores. An `if` compiles to a branch, which splits the scheduler's basic block.
DE_DEVICE void store_if(bool condition, uint16_t* address, uint16_t value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2;}"
               :
               : "r"(int{condition}), "l"(address), "h"(value));
}

DE_DEVICE void store_if(bool condition, float* address, float value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2;}"
               :
               : "r"(int{condition}), "l"(address), "f"(value));
}

DE_DEVICE void store_if(bool condition, uint4* address, uint4 value) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2,%3,%4,%5};}"
               :
               : "r"(int{condition}), "l"(address), "r"(value.x), "r"(value.y), "r"(value.z),
                 "r"(value.w));
}

// A block's rank in its cluster is blockIdx.x % Grid::cluster_size.
DE_DEVICE void sync_cluster() {
  DE_FROM_SM90(asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" : : : "memory"));
}

// An mbarrier in shared memory. A phase ends once one thread has called `expect_bytes`, and
// RemoteShared stores have delivered that many. It is cheaper than `sync_cluster`, which also waits
// for every earlier store to global memory.
class TransactionBarrier {
 public:
  // A `sync_cluster` must follow.
  DE_DEVICE void initialize() {
    DE_FROM_SM90(asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;"
        " fence.mbarrier_init.release.cluster;" : : "r"(get_shared_address(this)) : "memory"));
  }

  DE_DEVICE void expect_bytes_if(bool condition, int byte_count) {
    DE_FROM_SM90(asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %0, 0;"
        " @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2;}" : : "r"(int{condition}),
        "r"(get_shared_address(this)), "r"(byte_count) : "memory"));
  }

  // Waits for the end of the phase whose number has this parity. The first phase is 0.
  DE_DEVICE void wait(int parity) {
    DE_FROM_SM90(
        asm volatile("{.reg .pred p; retry:"
                     " mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                     " @!p bra retry;}" : : "r"(get_shared_address(this)),
                     "r"(parity) : "memory"));
  }

 private:
  uint64_t state_;
};

// Asynchronous stores to the shared memory of one block of the cluster. The address and the barrier
// are given as their counterparts in the calling block.
class RemoteShared {
 public:
  DE_DEVICE explicit RemoteShared(int rank) : offset_(0) {
    const uint32_t local = get_shared_address(get_shared_memory<char>());
    DE_FROM_SM90(
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(offset_) : "r"(local), "r"(rank)));
    offset_ -= local;
  }

  DE_DEVICE void store_if(bool condition, float* address, float value,
                          TransactionBarrier& barrier) const {
    DE_FROM_SM90(
        asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0;"
                     " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%1], %2, "
                     "[%3];}" : : "r"(int{condition}),
                     "r"(map(address)), "f"(value), "r"(map(&barrier)) : "memory"));
  }

  DE_DEVICE void store_if(bool condition, uint4* address, uint4 value,
                          TransactionBarrier& barrier) const {
    DE_FROM_SM90(
        asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0;"
                     " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
                     " [%1], {%2,%3,%4,%5}, [%6];}" : : "r"(int{condition}),
                     "r"(map(address)), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w),
                     "r"(map(&barrier)) : "memory"));
  }

 private:
  DE_DEVICE uint32_t map(const void* local) const { return get_shared_address(local) + offset_; }
  uint32_t offset_;
};

}  // namespace deepembed::cuda
#endif

namespace deepembed::cuda {

// Starts a copy of kBytes from global to shared memory, or of zeros if !is_valid.
template <int kBytes>
DE_DEVICE void copy_async(void* destination, const void* source, bool is_valid) {
  copy_prefix_async<kBytes>(destination, source, is_valid ? kBytes : 0);
}

}  // namespace deepembed::cuda
