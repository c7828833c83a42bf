// The CPU GEMM of the recurrent layers, the head and the predictor.
#pragma once

#include <functional>

#include "core/context.h"
#include "core/gemm.h"
#include "cpu/prefetch.h"
#include "cpu/simd.h"

namespace deepembed::DEEPEMBED_ISA {

// A tile of the result stays in registers: 24 of AVX-512's 32, and 12 of 16 otherwise.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kPanelWidth = kTileVectors * kLanes;
// Up to this many result columns, vectorizing along k is faster than padding the columns.
constexpr int kMaxNarrowColumns = kLanes == 16 ? 3 : 1;

// This many rows of A stay in the L2 cache while every panel of B passes over them. Callers use it
// as their row block size too.
constexpr int64_t kRowBlock = 22 * kTileRows;

// A is read one float at a time, so it needs no packing.
using MatrixA = GemmOperand<float>;

// B is read in full vectors, one panel of kPanelWidth columns at a time.
struct MatrixB : GemmOperand<float> {
  MatrixB() = default;

  // An unpacked row-major matrix, or its transpose. Each panel is packed into L1 just before its
  // use, which is faster than packing in advance unless the matrix serves many GEMMs of few rows.
  static MatrixB from_rows(const float* data, int64_t stride) { return {{data, 1, stride}, 0}; }
  static MatrixB from_columns(const float* data, int64_t stride) { return {{data, stride, 1}, 0}; }

  // Rows that are padded to full vectors. The default `panel_stride` is that of a row-major matrix.
  static MatrixB from_panels(const float* data, int64_t k_stride,
                             int64_t panel_stride = kPanelWidth) {
    return {{data, 1, k_stride}, panel_stride};
  }

  bool is_packed() const { return panel_stride != 0; }

  // Requires is_packed().
  int64_t get_offset(int64_t k, int64_t column) const {
    return column / kPanelWidth * panel_stride + k * k_stride + column % kPanelWidth;
  }

  int64_t panel_stride = 0;

 private:
  MatrixB(GemmOperand<float> operand, int64_t panel_stride)
      : GemmOperand(operand), panel_stride(panel_stride) {}
};

// result = a * b + addend
struct GemmArgs : BasicGemmArgs<float, MatrixB> {
  const float* addend = nullptr;  // may be the result itself
  int64_t addend_stride = 0;      // 0 adds one row, a bias, to all
  bool applies_relu = false;
  bool pads_result = false;  // also write the rest of each row's last vector
  Prefetcher* prefetcher = nullptr;

  GemmArgs& set_addend(const float* values, int64_t stride = 0) {
    addend = values;
    addend_stride = stride;
    return *this;
  }
  GemmArgs& accumulate_into_result(bool enabled = true) {
    return set_addend(enabled ? result : nullptr, result_stride);
  }
};

void gemm(const GemmArgs& args);

// Splits the result between threads: by rows if m exceeds kRowBlock, and by columns otherwise.
void parallel_gemm(const GemmArgs& args, Context& context);

// Packing copies weights into scratch memory, panel by panel, padded with zeros. `source` gives
// each row or column as a contiguous array, or null for zeros.
using VectorSource = std::function<const float*(int64_t)>;
MatrixB pack_rows(Context& context, int64_t k_size, int64_t column_count,
                  const VectorSource& source);
MatrixB pack_columns(Context& context, int64_t k_size, int64_t column_count,
                     const VectorSource& source);

// target[column][row] = source[row][column]
void transpose(const float* source, int64_t source_stride, int64_t row_count, int64_t column_count,
               float* target, int64_t target_stride);

}  // namespace deepembed::DEEPEMBED_ISA
