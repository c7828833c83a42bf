#include "primitives.h"

#include <cuda_fp16.h>

#include <deque>
#include <unordered_map>
#include <vector>

namespace emulator {
namespace {

struct MmaFragments {
  uint32_t a[4], b[2];
  float* c;
  bool is_computed;
};

// A tensor core ignores the low 13 bits of a TF32 operand.
template <MmaType kType>
float decode_element(uint32_t bits, int index) {
  if constexpr (kType == MmaType::kTf32) return __uint_as_float(bits & 0xFFFFE000);
  const uint16_t half = bits >> 16 * index;
  return __half2float(__ushort_as_half(half));
}

// The layouts are those of the PTX ISA, "Matrix Fragments for mma.m16n8k4", k8 and k16.
template <MmaType kType>
void multiply_fragments(const uint64_t* lanes, int k_size) {
  constexpr int kPerRegister = kType == MmaType::kTf32 ? 1 : 2, kRegisterK = 4 * kPerRegister;
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const auto& fragments = *reinterpret_cast<MmaFragments*>(lanes[lane]);
    const int group = lane / 4, lane_in_group = lane % 4;
    for (int half = 0; half < k_size / kRegisterK; ++half) {
      for (int index = 0; index < kPerRegister; ++index) {
        const int k = half * kRegisterK + lane_in_group * kPerRegister + index;
        a[group][k] = decode_element<kType>(fragments.a[2 * half], index);
        a[group + 8][k] = decode_element<kType>(fragments.a[2 * half + 1], index);
        b[k][group] = decode_element<kType>(fragments.b[half], index);
      }
    }
  }
  for (int k = 0; k < k_size; ++k) {
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    auto& fragments = *reinterpret_cast<MmaFragments*>(lanes[lane]);
    for (int index = 0; index < 4; ++index) {
      fragments.c[index] += product[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2];
    }
    fragments.is_computed = true;
  }
}

struct PendingWrite {
  void* destination;
  int byte_count;
  char bytes[16] = {};

  PendingWrite(void* destination, const void* source, int byte_count, int source_bytes)
      : destination(destination), byte_count(byte_count) {
    const auto is_aligned = [&](const void* address) {
      return reinterpret_cast<uintptr_t>(address) % byte_count == 0;
    };
    require(is_aligned(destination) && (!source_bytes || is_aligned(source)), "misaligned copy");
    if (source_bytes) std::memcpy(bytes, source, source_bytes);
    std::memset(destination, 0xFF, byte_count);
  }

  void commit() const { std::memcpy(destination, bytes, byte_count); }
};

struct CopyQueue {
  std::deque<std::pair<size_t, PendingWrite>> writes;  // each with the number of its group
  size_t group_count = 0;
};

// Keyed by the block's shared memory.
std::unordered_map<const void*, std::vector<CopyQueue>> copy_queues;

CopyQueue& get_copy_queue() {
  std::vector<CopyQueue>& queues = copy_queues[shared_memory];
  queues.resize(blockDim.x);
  return queues[threadIdx.x];
}

struct BarrierState {
  int phase = 0, outstanding_bytes = 0;
  bool has_arrival = false;
  std::vector<PendingWrite> started_writes, completed_writes;

  void advance_if_complete() {
    if (!has_arrival || outstanding_bytes != 0) return;
    completed_writes.insert(completed_writes.end(), started_writes.begin(), started_writes.end());
    started_writes.clear();
    has_arrival = false;
    ++phase;
  }
};

std::unordered_map<const void*, BarrierState> barriers;

}  // namespace

void run_mma(MmaType type, int k_size, float (&c)[4], uint4 a, uint2 b, int line) {
  require_compute_capability(80);
  MmaFragments fragments = {{a.x, a.y, a.z, a.w}, {b.x, b.y}, c, false};
  const uint64_t* lanes = warp_exchange(~0u, reinterpret_cast<uint64_t>(&fragments), line);
  // The first lane to resume computes for the warp, while the others' fragments are still live.
  if (fragments.is_computed) return;
  if (type == MmaType::kTf32) return multiply_fragments<MmaType::kTf32>(lanes, k_size);
  multiply_fragments<MmaType::kFloat16>(lanes, k_size);
}

void start_copy(void* destination, const void* source, int byte_count, int source_bytes) {
  require_compute_capability(80);
  CopyQueue& queue = get_copy_queue();
  queue.writes.emplace_back(queue.group_count,
                            PendingWrite(destination, source, byte_count, source_bytes));
}

void commit_copies() { ++get_copy_queue().group_count; }

void wait_for_copies(size_t pending_group_count) {
  CopyQueue& queue = get_copy_queue();
  auto& writes = queue.writes;
  for (; !writes.empty() && writes[0].first + pending_group_count < queue.group_count;
       writes.pop_front()) {
    writes[0].second.commit();
  }
}

void discard_pending_writes() {
  copy_queues.clear();
  barriers.clear();
}

void discard_pending_copies(const void* block_memory) { copy_queues.erase(block_memory); }

}  // namespace emulator

namespace deepembed::cuda {

void TransactionBarrier::initialize() {
  emulator::require_compute_capability(90);
  signature_ = 0;
  emulator::barriers[this] = {};
}

void TransactionBarrier::expect_bytes_if(bool condition, int byte_count) {
  if (!condition) return;
  emulator::BarrierState& state = emulator::barriers[this];
  emulator::require(signature_ == 0 && !state.has_arrival, "unexpected arrival at an mbarrier");
  state.has_arrival = true;
  state.outstanding_bytes += byte_count;
  state.advance_if_complete();
}

void TransactionBarrier::start_store(void* destination, const void* value, int byte_count) {
  emulator::BarrierState& state = emulator::barriers[this];
  emulator::require(signature_ == 0, "store to an uninitialized mbarrier");
  state.started_writes.emplace_back(destination, value, byte_count, byte_count);
  state.outstanding_bytes -= byte_count;
  state.advance_if_complete();
}

void TransactionBarrier::wait(int parity) {
  emulator::BarrierState& state = emulator::barriers[this];
  emulator::wait_until([&] { return state.phase % 2 != parity; });
  for (const auto& write : state.completed_writes) write.commit();
  state.completed_writes.clear();
}

}  // namespace deepembed::cuda
