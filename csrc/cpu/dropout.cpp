#include "cpu/dropout.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace deepembed::DEEPEMBED_ISA {
namespace {

constexpr int kWordCount = kLanes / 2;

struct VectorWords {
  using Word = VectorOf<uint64_t, kWordCount>;

  // Without the intrinsics, compilers emit three multiplications for this one instruction.
  static DE_INLINE Word multiply_low_halves(Word value, uint32_t factor) {
    const Word factors = Word{} + factor;
#if defined(__AVX512F__)
    return Word(_mm512_maskz_mul_epu32(0xFF, __m512i(value), __m512i(factors)));
#elif defined(__AVX2__) && DEEPEMBED_LANES == 8
    return Word(_mm256_mul_epu32(__m256i(value), __m256i(factors)));
#elif defined(__SSE2__) && DEEPEMBED_LANES == 4
    return Word(_mm_mul_epu32(__m128i(value), __m128i(factors)));
#else
    return (value & 0xFFFFFFFF) * factors;
#endif
  }
};

}  // namespace

const float* draw_dropout_factors(const Dropout& settings, uint32_t stream, int64_t first,
                                  int64_t count, float* buffer) {
  constexpr int64_t kDrawsPerVector = kWordCount * kDrawsPerBlock,
                    kDrawsPerChunk = 16 * kDrawsPerVector;
  const Dropout dropout = settings;
  const uint64_t seed = *dropout.seed;
  const int64_t skipped_count = first % kDrawsPerBlock;
  const int64_t draw_count = round_up(skipped_count + count, kDrawsPerVector);
  VectorWords::Word blocks;
  for (int lane = 0; lane < kWordCount; ++lane) blocks[lane] = first / kDrawsPerBlock + lane;
  for (int64_t start = 0; start < draw_count; start += kDrawsPerChunk) {
    const int64_t chunk_size = std::min(kDrawsPerChunk, draw_count - start);
    uint16_t draws[kDrawsPerChunk];
    for (int64_t offset = 0; offset < chunk_size; offset += kDrawsPerVector, blocks += kWordCount) {
      const auto [low, high] = philox<VectorWords>(seed, stream, blocks);
      uint64_t words[2 * kWordCount];
      for (int lane = 0; lane < kWordCount; ++lane) {
        words[2 * lane] = low[lane];
        words[2 * lane + 1] = high[lane];
      }
      std::memcpy(draws + offset, words, sizeof(words));
    }
    for (int64_t offset = 0; offset < chunk_size; ++offset) {
      buffer[start + offset] = get_dropout_factor(dropout, draws[offset]);
    }
  }
  return buffer + skipped_count;
}

}  // namespace deepembed::DEEPEMBED_ISA
