// Finds the last of a group of blocks to reach some point, with no second launch and no waiting.
// The counter belongs to the caller of the op, so concurrent streams never share one.
#pragma once

#include "cuda/runtime.cuh"

namespace deepembed::cuda {

class Arrival {
 public:
  DE_DEVICE Arrival(int64_t* arrival_count, uint32_t block_count)
      : counter_(reinterpret_cast<unsigned long long*>(arrival_count)), block_count_(block_count) {}

  // Called by one thread of each block. The atomic's latency is not paid until `reset_if_last`.
  DE_DEVICE void arrive() {
    if (block_count_ > 1) previous_count_ = atomicAdd(counter_, 1ull);
  }

  // Called by the same thread. True in exactly one block, which zeroes the counter for reuse.
  DE_DEVICE bool reset_if_last() const {
    if (previous_count_ + 1 != block_count_) return false;
    *counter_ = 0;
    return true;
  }

 private:
  unsigned long long* counter_;
  uint32_t block_count_;
  unsigned long long previous_count_ = 0;
};

}  // namespace deepembed::cuda
