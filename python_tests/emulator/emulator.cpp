// Runs a CUDA grid on the CPU, with a fiber for each thread. The blocks of one cluster, or of a
// cooperative grid, are resident together. Others run one at a time.
//
// A thread runs until it meets a barrier, and a warp or block runs as far ahead of the others as
// the barriers allow. With the order of blocks, warps and lanes varied, a missing barrier then
// reads poison or stale data every time, where hardware would do so intermittently. Speed, the
// memory model and register limits are not emulated.
#include <cuda_runtime.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "fiber.h"
#include "primitives.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

void* shared_memory;

namespace {

enum class Order { kForward, kReverse, kShuffled };
enum class State { kRunnable, kPolling, kAtBarrier, kFinished };

// Few multiprocessors, so that small inputs take persistent kernels through several tiles.
constexpr int kSmCount = 8, kThreadsPerSm = 1024, kMaxBlocksPerSm = 2;

struct Thread {
  Fiber fiber;
  State state = State::kFinished;
  Scope scope;             // of the barrier that it waits at
  int line = 0;            // the source line of that barrier
  int exchange_count = 0;  // alternates the buffers, so a lane that runs ahead overwrites nothing
};

struct Block {
  Thread threads[1024];
  uint64_t lane_values[32][2][32];
  std::unique_ptr<char[]> memory;  // exactly as requested, so AddressSanitizer sees any overrun
  unsigned linear_index;
  bool has_passed_cluster_barrier;

  std::span<Thread> get_threads() { return {threads, blockDim.x}; }
};

Order order = Order::kForward;
int shared_memory_limit = 227 * 1024, compute_capability = 90;
std::mt19937 rng;
std::mutex launch_mutex;
std::map<const void*, size_t> allowed_shared_memory;
thread_local std::string last_error;

// The launch in progress.
const std::function<void()>* kernel_body;
std::string launch_error;
std::deque<Block> blocks;
unsigned cluster_size, resident_block_count, current_block_index;
Block* current_block;
bool has_progress;

cudaError_t fail(const std::string& message) {
  last_error = message;
  return cudaErrorLaunchFailure;
}

void suspend(State state) {
  current_block->threads[threadIdx.x].state = state;
  has_progress |= state != State::kPolling;
  Fiber::suspend();
}

void run_thread() {
  while (true) {
    (*kernel_body)();
    suspend(State::kFinished);
  }
}

std::vector<unsigned> make_schedule(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kReverse) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), rng);
  return indices;
}

bool are_at_same_barrier(std::span<Thread> threads, Scope scope, int line) {
  return std::ranges::all_of(threads, [&](const Thread& thread) {
    return thread.state == State::kAtBarrier && thread.scope == scope && thread.line == line;
  });
}

// Releases the threads if they all wait at one barrier of this scope.
bool release_barrier(std::span<Thread> threads, Scope scope) {
  if (!are_at_same_barrier(threads, scope, threads[0].line)) return false;
  for (Thread& thread : threads) thread.state = State::kRunnable;
  return true;
}

// The same for `count` consecutive resident blocks.
void release_barrier(unsigned first, unsigned count, Scope scope) {
  const int line = blocks[first].threads[0].line;
  for (unsigned index = first; index < first + count; ++index) {
    if (!are_at_same_barrier(blocks[index].get_threads(), scope, line)) return;
  }
  for (unsigned index = first; index < first + count; ++index) {
    blocks[index].has_passed_cluster_barrier = release_barrier(blocks[index].get_threads(), scope);
  }
}

void run_warp(unsigned first) {
  const std::span lanes(current_block->threads + first, std::min(32u, blockDim.x - first));
  const std::vector<unsigned> schedule = make_schedule(lanes.size());
  do {
    for (unsigned lane : schedule) {
      if (lanes[lane].state > State::kPolling) continue;
      threadIdx = dim3(first + lane, 0, 0);
      lanes[lane].fiber.resume(run_thread);
    }
  } while (lanes.size() == 32 && release_barrier(lanes, Scope::kWarp));
}

bool has_exited(Block& block) {
  return std::ranges::all_of(block.get_threads(),
                             [](const Thread& thread) { return thread.state == State::kFinished; });
}

void run_block(unsigned index) {
  current_block = &blocks[current_block_index = index];
  const unsigned linear_index = current_block->linear_index;
  blockIdx = dim3(linear_index % gridDim.x, linear_index / gridDim.x % gridDim.y,
                  linear_index / gridDim.x / gridDim.y);
  shared_memory = current_block->memory.get();
  do {
    for (unsigned warp : make_schedule((blockDim.x + 31) / 32)) run_warp(32 * warp);
  } while (release_barrier(current_block->get_threads(), Scope::kBlock));
}

// Names the narrowest barrier that some thread waits at. An unfinished thread discards its
// stack, which may still be poisoned.
cudaError_t report_deadlock() {
  static const char* const kScopeNames[] = {"warp", "block", "cluster", "grid"};
  std::string message = "deadlock at an mbarrier";
  Scope narrowest = Scope::kGrid;
  for (Block& block : blocks) {
    for (Thread& thread : block.threads) {
      if (thread.state == State::kAtBarrier && thread.scope <= narrowest) {
        message = std::string("divergent ") + kScopeNames[int(narrowest = thread.scope)] +
                  " barrier near line " + std::to_string(thread.line);
      }
      if (thread.state != State::kFinished) thread = {};
    }
  }
  return fail(message);
}

cudaError_t run_resident_blocks(unsigned first_index, size_t shared_bytes) {
  for (unsigned index = 0; index < resident_block_count; ++index) {
    Block& block = blocks[index];
    block.linear_index = first_index + index;
    block.has_passed_cluster_barrier = false;
    discard_pending_copies(block.memory.get());
    std::memset(block.memory.get(), 0xFF, shared_bytes);  // NaN as a float, and -1 as an integer
    for (Thread& thread : block.get_threads()) {
      thread.state = State::kRunnable;
      thread.exchange_count = 0;
    }
  }
  while (!std::all_of(blocks.begin(), blocks.begin() + resident_block_count, has_exited)) {
    has_progress = false;
    for (unsigned index : make_schedule(resident_block_count)) run_block(index);
    if (!has_progress) return report_deadlock();
    for (unsigned first = 0; first < resident_block_count; first += cluster_size) {
      release_barrier(first, cluster_size, Scope::kCluster);
    }
    release_barrier(0, resident_block_count, Scope::kGrid);
  }
  return launch_error.empty() ? cudaSuccess : fail(launch_error);
}

const cudaLaunchAttribute* find_attribute(const cudaLaunchConfig_t& config,
                                          cudaLaunchAttributeID id) {
  for (const auto& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == id) return &attribute;
  }
  return nullptr;
}

unsigned get_cluster_size(const cudaLaunchConfig_t& config) {
  const auto* attribute = find_attribute(config, cudaLaunchAttributeClusterDimension);
  return attribute ? attribute->val.clusterDim.x : 1;
}

unsigned count_blocks_per_sm(size_t thread_count, size_t shared_bytes) {
  return std::min<size_t>({kMaxBlocksPerSm, kThreadsPerSm / thread_count,
                           shared_memory_limit / std::max<size_t>(shared_bytes, 1)});
}

bool is_cooperative_launch;

}  // namespace

void require(bool condition, const char* message) {
  if (!condition && launch_error.empty()) launch_error = message;
}

void require_compute_capability(int minimum) {
  require(compute_capability >= minimum, "an instruction that this compute capability lacks");
}

void wait_at_barrier(Scope scope, int line) {
  if (scope == Scope::kCluster) require_compute_capability(90);
  require(scope != Scope::kGrid || is_cooperative_launch, "grid barrier in an ordinary launch");
  Thread& thread = current_block->threads[threadIdx.x];
  thread.scope = scope;
  thread.line = line;
  suspend(State::kAtBarrier);
}

void wait_until(const std::function<bool()>& is_ready) {
  while (!is_ready()) suspend(State::kPolling);
  has_progress = true;
}

const uint64_t* warp_exchange(unsigned mask, uint64_t value, int line) {
  const int buffer = current_block->threads[threadIdx.x].exchange_count++ % 2;
  uint64_t* lanes = current_block->lane_values[threadIdx.x / 32][buffer];
  lanes[threadIdx.x % 32] = value;
  // Only whole warps are emulated, so a partial mask shows as divergence.
  wait_at_barrier(Scope::kWarp, mask == ~0u ? line : -static_cast<int>(threadIdx.x));
  return lanes;
}

void* map_shared_to_rank(const void* pointer, int rank) {
  require_compute_capability(90);
  require(static_cast<unsigned>(rank) < cluster_size, "rank outside the cluster");
  Block& target = blocks[current_block_index / cluster_size * cluster_size + rank % cluster_size];
  require(&target == current_block || (target.has_passed_cluster_barrier && !has_exited(target)),
          "access to the shared memory of a block that may not be running");
  return target.memory.get() + (static_cast<const char*>(pointer) - current_block->memory.get());
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, size_t argument_bytes,
                   const std::function<void()>& body) {
  const std::lock_guard lock(launch_mutex);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t bytes = config.dynamicSmemBytes;
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) {
    return fail("grid size out of range");
  }
  if (!block.x || block.x > 1024) return fail("block size out of range");
  if (block.y != 1 || block.z != 1) return fail("only one-dimensional blocks are emulated");
  if (bytes > std::max<size_t>(48 * 1024, allowed_shared_memory[kernel])) {
    return fail("more shared memory than the kernel is allowed");
  }
  if (argument_bytes > 4096) return fail("kernel arguments over 4 KB");
  cluster_size = get_cluster_size(config);
  if (cluster_size > (compute_capability >= 90 ? 8 : 1) || grid.x % cluster_size) {
    return fail("cluster size out of range");
  }
  const unsigned block_count = grid.x * grid.y * grid.z;
  is_cooperative_launch = find_attribute(config, cudaLaunchAttributeCooperative);
  if (is_cooperative_launch && block_count > kSmCount * count_blocks_per_sm(block.x, bytes)) {
    return fail("too many blocks for a cooperative launch");
  }

  resident_block_count = is_cooperative_launch ? block_count : cluster_size;
  blocks.resize(std::max<size_t>(blocks.size(), resident_block_count));
  for (unsigned index = 0; index < resident_block_count; ++index) {
    blocks[index].memory.reset(new char[bytes]);
  }
  gridDim = grid;
  blockDim = block;
  kernel_body = &body;
  launch_error.clear();
  discard_pending_writes();
  for (unsigned group : make_schedule(block_count / resident_block_count)) {
    if (const auto status = run_resident_blocks(group * resident_block_count, bytes)) return status;
  }
  return cudaSuccess;
}

extern "C" __attribute__((visibility("default"))) void deepembed_emulator_configure(
    int order_index, int shared_bytes, int capability) {
  order = static_cast<Order>(order_index);
  shared_memory_limit = shared_bytes;
  compute_capability = capability;
  allowed_shared_memory.clear();
  rng.seed(0);
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::last_error.c_str(); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  using namespace emulator;
  *value = attribute == cudaDevAttrMultiProcessorCount ? kSmCount : shared_memory_limit;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = emulator::compute_capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  using namespace emulator;
  const std::lock_guard lock(launch_mutex);
  if (bytes > shared_memory_limit) return fail("more shared memory than the device has");
  allowed_shared_memory[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void*, int thread_count,
                                                          size_t shared_bytes) {
  *count = emulator::count_blocks_per_sm(thread_count, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*,
                                           const cudaLaunchConfig_t* config) {
  using namespace emulator;
  *count = kSmCount * count_blocks_per_sm(config->blockDim.x, config->dynamicSmemBytes) /
           get_cluster_size(*config);
  return cudaSuccess;
}
