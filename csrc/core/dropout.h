// Counter-based dropout: a mask bit depends on (seed, stream, element) alone. The backward pass
// therefore stores no mask, and every device draws the same one.
#pragma once

#include "core/common.h"

namespace deepembed {

struct Dropout {
  const int64_t* seed;  // on the op's device; null turns dropout off
  uint32_t threshold;   // an element is retained if its 16-bit draw is at least this
  float scale;          // the factor of a retained element
};

// Element e of a stream takes 16-bit field e % 8, lowest first, of Philox block e / 8.
constexpr int kDrawsPerBlock = 8;

template <class Word>
struct PhiloxBlock {
  Word low, high;
};

struct ScalarWords {
  using Word = uint64_t;
  static DE_INLINE Word multiply_low_halves(Word value, uint32_t factor) {
    return static_cast<Word>(static_cast<uint32_t>(value)) * factor;
  }
};

// Philox4x32-10 (Salmon et al. 2011) with counter (block, stream, 0) and the seed as key. Each
// 32-bit word sits in the low half of a 64-bit Word, which may be a vector of them.
template <class Words = ScalarWords>
DE_INLINE PhiloxBlock<typename Words::Word> philox(uint64_t seed, uint32_t stream,
                                                   typename Words::Word block) {
  using Word = typename Words::Word;
  constexpr uint64_t kLowHalf = 0xFFFFFFFF;
  Word c0 = block, c1 = block >> 32, c2 = Word{} + stream, c3 = Word{};
  uint64_t key0 = seed, key1 = seed >> 32;
  for (int round_index = 0; round_index < 10; ++round_index) {
    const Word product0 = Words::multiply_low_halves(c0, 0xD2511F53);
    const Word product1 = Words::multiply_low_halves(c2, 0xCD9E8D57);
    c0 = (product1 >> 32) ^ (c1 ^ key0);
    c2 = (product0 >> 32) ^ (c3 ^ key1);
    c1 = product1;
    c3 = product0;
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
  return {(c0 & kLowHalf) | (c1 << 32), (c2 & kLowHalf) | (c3 << 32)};
}

// Callers multiply by this rather than select, so that a dropped NaN stays NaN as it does in torch.
DE_INLINE float get_dropout_factor(const Dropout& dropout, uint32_t draw) {
  return draw >= dropout.threshold ? dropout.scale : 0.0f;
}

}  // namespace deepembed
