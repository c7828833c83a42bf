// Converts activations between their storage type and the float32 that the GEMMs take.
#pragma once

#include "cuda/runtime.cuh"

namespace deepembed::cuda {

// Returns `data` itself if it is float32, or else a converted copy in scratch memory.
const float* convert_to_float32(const void* data, Storage storage, int64_t count, Context& context);

// A result that is computed in float32, then converted by `store_result`.
class FloatResult {
 public:
  FloatResult(void* target, Storage storage, int64_t count, Context& context);
  float* get_data() const { return floats_; }
  void store_result(Context& context) const;

 private:
  void* target_;
  Storage storage_;
  int64_t count_;
  float* floats_;
};

}  // namespace deepembed::cuda
