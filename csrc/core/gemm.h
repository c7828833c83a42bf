// The arguments that every GEMM has, on the CPU, in the CUDA kernel and on cuBLAS. Each
// implementation derives from BasicGemmArgs, and adds the options of its epilogue.
#pragma once

#include <cstdint>

namespace deepembed {

// Element (line, k) is data[line * stride + k * k_stride], where a line is a row of A or a column
// of B. One of the two strides is 1.
template <class Element>
struct GemmOperand {
  const Element* data;
  int64_t stride;
  int64_t k_stride = 1;
};

// result[m, n] = a[m, k] * b[k, n], with a row-major result. Element is float, or void if the
// derived struct gives the type.
template <class Element, class OperandB = GemmOperand<Element>>
struct BasicGemmArgs {
  int64_t m, n, k;
  GemmOperand<Element> a;
  OperandB b;
  Element* result;
  int64_t result_stride;
};

}  // namespace deepembed
