#include "cpu/simd.h"

namespace deepembed::DEEPEMBED_ISA {

double run_multiply_adds(int64_t iteration_count) {
  // Enough independent chains to hide the latency. `opaque` keeps the loop from being optimized
  // out.
  constexpr int kChainCount = 12;
  volatile float opaque = 0.5f;
  const Vec factor = broadcast(opaque);
  Vec chains[kChainCount];
  for (Vec& chain : chains) chain = broadcast(opaque);
  for (int64_t iteration = 0; iteration < iteration_count; ++iteration) {
#pragma GCC unroll 12
    for (Vec& chain : chains) chain = chain * factor + factor;
  }
  Vec total = {};
  for (const Vec& chain : chains) total += chain;
  for (int lane = 0; lane < kLanes; ++lane) opaque = total[lane];
  return 2.0 * kChainCount * kLanes * iteration_count;
}

}  // namespace deepembed::DEEPEMBED_ISA
