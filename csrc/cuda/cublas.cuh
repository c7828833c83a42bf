// GEMMs on the cuBLAS that torch has loaded, with torch's handle and the current stream.
#pragma once

#include "core/context.h"
#include "core/gemm.h"

namespace deepembed::cuda {

using CublasOperand = GemmOperand<void>;

// result = a * b, accumulated in float32
struct CublasGemm : BasicGemmArgs<void> {
  Storage operand_storage = Storage::kFloat32;
  Storage result_storage = Storage::kFloat32;  // float32, or operand_storage
  bool forces_tf32 = false;                    // otherwise torch's matmul setting decides
  bool adds_to_result = false;                 // beta = 1
};

// output = input * weight^T + bias, rounded once. Every array is row-major and has `storage`.
// Float32 follows torch's matmul setting for TF32.
struct CublasLinear {
  int64_t row_count, input_width, output_width;
  const void* input;
  int64_t input_stride;
  const void *weight, *bias;
  void* output;
  int64_t output_stride;
  Storage storage;
};

// The workspace is scratch memory of the op, so a captured graph never points to torch's cached
// workspace, which torch.compile may free. Make one instance for all GEMMs of an op.
class Cublas {
 public:
  explicit Cublas(Context& context) : context_(context) {}
  void run_gemm(const CublasGemm& gemm);
  void run_linear(const CublasLinear& linear);

 private:
  // Returns false, having launched nothing, if cuBLASLt does not support `linear`.
  bool try_lt_linear(const CublasLinear& linear);

  Context& context_;
  void* workspace_ = nullptr;
};

}  // namespace deepembed::cuda
