#include "cuda/cublas.cuh"
#include "cuda/cublas_library.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kDefaultAlgorithm = -1;
constexpr int kDisallowReducedPrecisionReduction = 16;

// The operand as a column-major matrix: [k, line_count] if k is contiguous, or its transpose.
struct ColumnMajorMatrix {
  bool is_k_contiguous;
  int64_t leading_dimension;

  // An axis of size 1 may have any stride, but cuBLAS checks it.
  ColumnMajorMatrix(CublasOperand operand, int64_t line_count, int64_t k_size)
      : is_k_contiguous(operand.k_stride == 1 && (line_count == 1 || operand.stride >= k_size)),
        leading_dimension(is_k_contiguous ? std::max(operand.stride, k_size)
                                          : std::max(operand.k_stride, line_count)) {}
};

}  // namespace

void Cublas::run_gemm(const CublasGemm& gemm) {
  static const LibraryFunction<void*, void*, size_t> set_workspace("cublasSetWorkspace_v2");
  static const LibraryFunction<void*, int> set_math_mode("cublasSetMathMode");
  static const LibraryFunction<void*, int, int, int64_t, int64_t, int64_t, const void*, const void*,
                               int, int64_t, const void*, int, int64_t, const void*, void*, int,
                               int64_t, int, int>
      gemm_ex("cublasGemmEx_64");
  if (gemm.m == 0 || gemm.n == 0) return;
  const int64_t result_stride = std::max(gemm.result_stride, gemm.n);
  if (gemm.k == 0) {  // the operands may be null, which cuBLAS may reject
    if (gemm.adds_to_result) return;
    const int64_t element_bytes = get_element_bytes(gemm.result_storage);
    check_cuda(cudaMemset2DAsync(gemm.result, result_stride * element_bytes, 0,
                                 gemm.n * element_bytes, gemm.m,
                                 static_cast<cudaStream_t>(context_.get_stream())));
    return;
  }
  if (!workspace_) workspace_ = context_.allocate_scratch<char>(kWorkspaceBytes);
  const bool is_float32 = gemm.operand_storage == Storage::kFloat32;
  const ColumnMajorMatrix a(gemm.a, gemm.m, gemm.k);
  const ColumnMajorMatrix b(gemm.b, gemm.n, gemm.k);
  const int operand_type = get_data_type(gemm.operand_storage);
  const float alpha = 1, beta = gemm.adds_to_result ? 1 : 0;

  void* handle = get_torch_handle();
  set_workspace(handle, workspace_, kWorkspaceBytes);
  if (!is_float32) set_math_mode(handle, kDisallowReducedPrecisionReduction);
  // A row-major result is the column-major product of b and a.
  gemm_ex(handle, b.is_k_contiguous ? kTranspose : kNoTranspose,
          a.is_k_contiguous ? kNoTranspose : kTranspose, gemm.n, gemm.m, gemm.k, &alpha,
          gemm.b.data, operand_type, b.leading_dimension, gemm.a.data, operand_type,
          a.leading_dimension, &beta, gemm.result, get_data_type(gemm.result_storage),
          result_stride, is_float32 && gemm.forces_tf32 ? kComputeTf32 : kComputeFloat32,
          kDefaultAlgorithm);
  get_torch_handle();
}

}  // namespace deepembed::cuda
