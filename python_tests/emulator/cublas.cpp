// Emulates the cuBLAS calls of csrc/cuda/cublas*.cu, with cuBLAS's checks of their arguments.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "primitives.h"

namespace emulator {
namespace {

constexpr int kFloat32 = 0, kFloat16 = 2, kComputeTf32 = 77, kInvalidValue = 7;

// Set and read by the tests.
int handle_request_count = 0;
int heuristic_status = 0, heuristic_algorithm_count = 1;

// Copies a matrix to float32 with k as the slow axis.
std::vector<float> pack_operand(const void* data, int type, bool is_tf32, int64_t line_count,
                                int64_t k_size, bool is_k_contiguous, int64_t stride) {
  std::vector<float> packed(line_count * k_size);
  for (int64_t k = 0; k < k_size; ++k) {
    for (int64_t line = 0; line < line_count; ++line) {
      const int64_t index = is_k_contiguous ? line * stride + k : k * stride + line;
      const float value = type == kFloat32 ? static_cast<const float*>(data)[index]
                          : type == kFloat16
                              ? float(static_cast<const __half*>(data)[index])
                              : float(static_cast<const __nv_bfloat16*>(data)[index]);
      packed[k * line_count + line] =
          is_tf32 ? __uint_as_float(deepembed::cuda::round_to_tf32(value)) : value;
    }
  }
  return packed;
}

int run_gemm_ex(void*, int transposes_a, int transposes_b, int64_t m, int64_t n, int64_t k_size,
                const float* alpha, const void* a, int a_type, int64_t lda, const void* b,
                int b_type, int64_t ldb, const float* beta, void* c, int c_type, int64_t ldc,
                int compute_type, int) {
  // Stricter than cuBLAS's documentation on depth 0, which torch never passes to it.
  if (k_size < 1 || lda < (transposes_a ? k_size : m) || ldb < (transposes_b ? n : k_size) ||
      ldc < m || a_type != b_type || (c_type != kFloat32 && c_type != a_type) || *alpha != 1 ||
      (*beta != 0 && *beta != 1)) {
    return kInvalidValue;
  }
  const bool is_tf32 = compute_type == kComputeTf32;
  const auto packed_a = pack_operand(a, a_type, is_tf32, m, k_size, transposes_a, lda);
  const auto packed_b = pack_operand(b, b_type, is_tf32, n, k_size, !transposes_b, ldb);
  for (int64_t column = 0; column < n; ++column) {
    std::vector<double> sums(m);
    for (int64_t k = 0; k < k_size; ++k) {
      const float factor = packed_b[k * n + column];
      for (int64_t row = 0; row < m; ++row) sums[row] += packed_a[k * m + row] * factor;
    }
    const auto store_column = [&](auto* result) {
      if (*beta == 1) {
        for (int64_t row = 0; row < m; ++row) sums[row] += float(result[column * ldc + row]);
      }
      std::copy(sums.begin(), sums.end(), result + column * ldc);
    };
    c_type == kFloat32   ? store_column(static_cast<float*>(c))
    : c_type == kFloat16 ? store_column(static_cast<__half*>(c))
                         : store_column(static_cast<__nv_bfloat16*>(c));
  }
  return 0;
}

// cuBLASLt's descriptors.
struct Layout {
  int type;
  int64_t row_count, column_count, stride;
};
using Attributes = std::map<int, uint64_t>;

int create_layout(Layout** layout, int type, uint64_t row_count, uint64_t column_count,
                  int64_t stride) {
  *layout = new Layout{type, int64_t(row_count), int64_t(column_count), stride};
  return 0;
}
int create_preference(Attributes** attributes) {
  *attributes = new Attributes;
  return 0;
}
int create_operation(Attributes** attributes, int, int) { return create_preference(attributes); }

template <class Descriptor>
int destroy_descriptor(Descriptor* descriptor) {
  delete descriptor;
  return 0;
}

int set_attribute(Attributes* attributes, int name, const void* value, size_t bytes) {
  std::memcpy(&(*attributes)[name], value, bytes);
  return 0;
}

int find_algorithm(void*, void*, const Layout* a_layout, const Layout* b_layout, void*, void*,
                   void*, int, void*, int* count) {
  // Some versions of cuBLASLt return an error here. This throws, so that no fallback hides it.
  if (a_layout->row_count == 1 || a_layout->column_count == 1 || b_layout->column_count == 1) {
    throw std::invalid_argument("cuBLASLt was given a dimension of 1");
  }
  *count = heuristic_algorithm_count;
  return heuristic_status;
}

// Only with a transposed `a` and the bias epilogue.
int run_lt_matmul(void* handle, Attributes* operation, const float* alpha, const void* a,
                  const Layout* a_layout, const void* b, const Layout* b_layout, const float* beta,
                  const void*, const Layout*, void* d, const Layout* d_layout, const void*, void*,
                  size_t, void*) {
  constexpr int kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8, kBiasEpilogue = 4;
  const auto [type, m, n, stride] = *d_layout;
  const int64_t k_size = a_layout->row_count;
  if ((*operation)[kTransposeA] != 1 || (*operation)[kEpilogue] != kBiasEpilogue || stride < m ||
      a_layout->column_count != m || b_layout->row_count != k_size || b_layout->column_count != n ||
      *beta != 0 || heuristic_status != 0 || heuristic_algorithm_count == 0) {
    return kInvalidValue;
  }
  std::vector<float> gemm_result(m * n);
  const int status =
      run_gemm_ex(handle, 1, 0, m, n, k_size, alpha, a, a_layout->type, a_layout->stride, b,
                  b_layout->type, b_layout->stride, beta, gemm_result.data(), kFloat32, m, 0, 0);
  const auto add_bias = [&]<class T>(T* result) {
    const T* bias = reinterpret_cast<const T*>((*operation)[kBiasPointer]);
    for (int64_t index = 0; index < m * n; ++index) {
      result[index / m * stride + index % m] = gemm_result[index] + float(bias[index % m]);
    }
  };
  type == kFloat32   ? add_bias(static_cast<float*>(d))
  : type == kFloat16 ? add_bias(static_cast<__half*>(d))
                     : add_bias(static_cast<__nv_bfloat16*>(d));
  return status;
}

int get_handle(void** handle) {
  ++handle_request_count;
  *handle = nullptr;
  return 0;
}
int set_workspace(void*, void*, size_t) { return 0; }
int set_math_mode(void*, int) { return 0; }
int get_math_mode(void*, int* mode) { return *mode = 0; }

}  // namespace

extern "C" __attribute__((visibility("default"))) int
deepembed_emulator_count_cublas_handle_requests() {
  return handle_request_count;
}

extern "C" __attribute__((visibility("default"))) void deepembed_emulator_set_lt_heuristic(
    int status, int algorithm_count) {
  heuristic_status = status;
  heuristic_algorithm_count = algorithm_count;
}

void* find_library_function(const char* name) {
  static const std::map<std::string, void*> functions = {
      {"torch_get_current_cuda_blas_handle", reinterpret_cast<void*>(get_handle)},
      {"cublasSetWorkspace_v2", reinterpret_cast<void*>(set_workspace)},
      {"cublasSetMathMode", reinterpret_cast<void*>(set_math_mode)},
      {"cublasGemmEx_64", reinterpret_cast<void*>(run_gemm_ex)},
      {"cublasGetMathMode", reinterpret_cast<void*>(get_math_mode)},
      {"cublasLtMatrixLayoutCreate", reinterpret_cast<void*>(create_layout)},
      {"cublasLtMatrixLayoutDestroy", reinterpret_cast<void*>(destroy_descriptor<Layout>)},
      {"cublasLtMatmulDescCreate", reinterpret_cast<void*>(create_operation)},
      {"cublasLtMatmulDescSetAttribute", reinterpret_cast<void*>(set_attribute)},
      {"cublasLtMatmulDescDestroy", reinterpret_cast<void*>(destroy_descriptor<Attributes>)},
      {"cublasLtMatmulPreferenceCreate", reinterpret_cast<void*>(create_preference)},
      {"cublasLtMatmulPreferenceSetAttribute", reinterpret_cast<void*>(set_attribute)},
      {"cublasLtMatmulPreferenceDestroy", reinterpret_cast<void*>(destroy_descriptor<Attributes>)},
      {"cublasLtMatmulAlgoGetHeuristic", reinterpret_cast<void*>(find_algorithm)},
      {"cublasLtMatmul", reinterpret_cast<void*>(run_lt_matmul)},
  };
  return functions.at(name);
}

}  // namespace emulator
