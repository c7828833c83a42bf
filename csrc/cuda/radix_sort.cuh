#pragma once

#include "cuda/runtime.cuh"

namespace deepembed::cuda {

struct KeyValuePairs {
  uint32_t* keys;
  uint32_t* values;
};

// A stable sort by the low `key_bits` bits of the keys. It overwrites `pairs`, and the result is
// either there or in the context's scratch memory.
KeyValuePairs sort_pairs(KeyValuePairs pairs, int count, int key_bits, Context& context);

}  // namespace deepembed::cuda
