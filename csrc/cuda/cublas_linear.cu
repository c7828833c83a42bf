// A Linear on cuBLASLt, or else as a GEMM that accumulates onto the bias. Both add the bias before
// they round. The constants are those of cublasLt.h.
#include <memory>

#include "cuda/cublas.cuh"
#include "cuda/cublas_library.cuh"

namespace deepembed::cuda {
namespace {

constexpr int kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8;  // attributes of an operation
constexpr int kMaxWorkspaceBytes = 1, kReductionSchemeMask = 3;  // and of a preference
constexpr int kMinAlignmentA = 5, kMinAlignmentB = 6, kMinAlignmentC = 7, kMinAlignmentD = 8;
constexpr uint32_t kBiasEpilogue = 4, kReductionInComputeType = 2;
constexpr int kMathModeMask = 15, kTf32MathMode = 3;

using Descriptor = std::unique_ptr<void, int (*)(void*)>;
using AttributeSetter = LibraryFunction<void*, int, const void*, size_t>;

struct HeuristicResult {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float wave_count;
  int reserved[4];
};

template <class T>
void set_attribute(const AttributeSetter& set, const Descriptor& descriptor, int name, T value) {
  set(descriptor.get(), name, &value, sizeof(value));
}

uint32_t get_alignment(const void* data) {
  const uint32_t address = reinterpret_cast<uintptr_t>(data) | 256;
  return address & (~address + 1);
}

// Of a column-major matrix.
Descriptor create_layout(Storage storage, int64_t row_count, int64_t column_count, int64_t stride) {
  static const LibraryFunction<void**, int, uint64_t, uint64_t, int64_t> create(
      "cublasLtMatrixLayoutCreate");
  static const LibraryFunction<void*> destroy("cublasLtMatrixLayoutDestroy");
  void* layout;
  create(&layout, get_data_type(storage), row_count, column_count, stride);
  return {layout, destroy.get_pointer()};
}

Descriptor create_operation(const CublasLinear& linear, void* handle) {
  static const LibraryFunction<void*, int*> get_math_mode("cublasGetMathMode");
  static const LibraryFunction<void**, int, int> create("cublasLtMatmulDescCreate");
  static const LibraryFunction<void*> destroy("cublasLtMatmulDescDestroy");
  static const AttributeSetter set("cublasLtMatmulDescSetAttribute");
  int math_mode;
  get_math_mode(handle, &math_mode);
  const bool uses_tf32 =
      linear.storage == Storage::kFloat32 && (math_mode & kMathModeMask) == kTf32MathMode;
  void* created;
  create(&created, uses_tf32 ? kComputeTf32 : kComputeFloat32, get_data_type(Storage::kFloat32));
  Descriptor operation(created, destroy.get_pointer());
  set_attribute(set, operation, kTransposeA, kTranspose);
  set_attribute(set, operation, kEpilogue, kBiasEpilogue);
  set_attribute(set, operation, kBiasPointer, linear.bias);
  return operation;
}

Descriptor create_preference(const CublasLinear& linear) {
  static const LibraryFunction<void**> create("cublasLtMatmulPreferenceCreate");
  static const LibraryFunction<void*> destroy("cublasLtMatmulPreferenceDestroy");
  static const AttributeSetter set("cublasLtMatmulPreferenceSetAttribute");
  void* created;
  create(&created);
  Descriptor preference(created, destroy.get_pointer());
  // As in torch, D's alignment stands for that of the bias too.
  const uint32_t output_alignment = get_alignment(linear.output);
  set_attribute(set, preference, kMaxWorkspaceBytes, uint64_t{kWorkspaceBytes});
  set_attribute(set, preference, kReductionSchemeMask, kReductionInComputeType);
  set_attribute(set, preference, kMinAlignmentA, get_alignment(linear.weight));
  set_attribute(set, preference, kMinAlignmentB, get_alignment(linear.input));
  set_attribute(set, preference, kMinAlignmentC, output_alignment);
  set_attribute(set, preference, kMinAlignmentD,
                std::min(output_alignment, get_alignment(linear.bias)));
  return preference;
}

__global__ void linear_forward_bias_kernel(const __grid_constant__ CublasLinear linear) {
  const int64_t row = get_global_thread_index() / linear.output_width;
  const int64_t column = get_global_thread_index() % linear.output_width;
  if (row >= linear.row_count) return;
  store(linear.output, linear.storage, row * linear.output_stride + column,
        load(linear.bias, linear.storage, column));
}

}  // namespace

bool Cublas::try_lt_linear(const CublasLinear& linear) {
  static const LibraryFunction<void*, void*, void*, void*, void*, void*, void*, int, void*, int*>
      find_algorithm("cublasLtMatmulAlgoGetHeuristic");
  static const LibraryFunction<void*, void*, const void*, const void*, void*, const void*, void*,
                               const void*, const void*, void*, void*, void*, const void*, void*,
                               size_t, void*>
      run_matmul("cublasLtMatmul");
  // Some versions reject a dimension of 1, so torch's addmm also avoids cuBLASLt there.
  if (std::min({linear.row_count, linear.input_width, linear.output_width}) <= 1) return false;
  if (!workspace_) workspace_ = context_.allocate_scratch<char>(kWorkspaceBytes);
  void* handle = get_torch_handle();  // a cuBLAS handle is also a cuBLASLt one
  const Descriptor operation = create_operation(linear, handle);
  const Descriptor weight =
      create_layout(linear.storage, linear.input_width, linear.output_width, linear.input_width);
  const Descriptor input =
      create_layout(linear.storage, linear.input_width, linear.row_count, linear.input_stride);
  const Descriptor output =
      create_layout(linear.storage, linear.output_width, linear.row_count, linear.output_stride);

  HeuristicResult result = {};
  int result_count = 0;
  const int status = find_algorithm.get_pointer()(
      handle, operation.get(), weight.get(), input.get(), output.get(), output.get(),
      create_preference(linear).get(), 1, &result, &result_count);
  if (status != 0 || result_count == 0 || result.status != 0) return false;
  const float alpha = 1, beta = 0;
  run_matmul(handle, operation.get(), &alpha, linear.weight, weight.get(), linear.input,
             input.get(), &beta, linear.output, output.get(), linear.output, output.get(),
             result.algorithm, workspace_, kWorkspaceBytes, context_.get_stream());
  return true;
}

void Cublas::run_linear(const CublasLinear& linear) {
  if (try_lt_linear(linear)) return;
  launch(linear_forward_bias_kernel, make_elementwise_grid(linear.row_count * linear.output_width),
         context_, linear);
  CublasGemm gemm = {{.m = linear.row_count,
                      .n = linear.output_width,
                      .k = linear.input_width,
                      .a = {linear.input, linear.input_stride},
                      .b = {linear.weight, linear.input_width},
                      .result = linear.output,
                      .result_stride = linear.output_stride}};
  gemm.operand_storage = gemm.result_storage = linear.storage;
  gemm.adds_to_result = true;
  run_gemm(gemm);
}

}  // namespace deepembed::cuda
