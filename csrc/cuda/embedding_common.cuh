// What the embedding kernels share: access to a few adjacent columns of a matrix, and their
// dropout. A "lane" is such a group of columns. Alignment decides only how wide the memory accesses
// are, so it never changes a result.
#pragma once

#include "core/embedding.h"
#include "cuda/runtime.cuh"

namespace deepembed::cuda {

template <class T, int kSize>
struct alignas(sizeof(T) * kSize) AlignedArray {
  T elements[kSize];
};

// The backward kernels' lanes are four columns wide.
constexpr int kGradLaneWidth = 4;
using GradVector = AlignedArray<float, kGradLaneWidth>;

DE_DEVICE void operator+=(GradVector& sum, const GradVector& term) {
#pragma unroll
  for (int index = 0; index < kGradLaneWidth; ++index) sum.elements[index] += term.elements[index];
}

DE_INLINE int get_element_size(Storage storage) { return storage == Storage::kFloat32 ? 4 : 2; }

// Columns [first_column, first_column + column_count) of a row-major matrix, as float32.
template <int kWidth>
class LaneView {
 public:
  using Floats = AlignedArray<float, kWidth>;

  DE_DEVICE LaneView(const void* matrix, Storage storage, int64_t row_stride, int64_t first_column,
                     int column_count)
      : data_(static_cast<char*>(const_cast<void*>(matrix)) +
              first_column * get_element_size(storage)),
        row_bytes_(row_stride * get_element_size(storage)),
        storage_(storage),
        column_count_(column_count),
        is_aligned_(column_count == kWidth && ((reinterpret_cast<uintptr_t>(data_) | row_bytes_) &
                                               (kWidth * get_element_size(storage) - 1)) == 0) {}

  // All the loads are in flight together. Columns past column_count read as zero.
  template <int kRowCount, class Row>
  DE_DEVICE void load_rows(const Row (&rows)[kRowCount], Floats (&values)[kRowCount]) const {
    if (storage_ == Storage::kFloat32) return load_as<float>(rows, values);
    if (storage_ == Storage::kFloat16) return load_as<__half>(rows, values);
    load_as<__nv_bfloat16>(rows, values);
  }

  DE_DEVICE Floats load_row(int64_t row) const {
    Floats values[1];
    load_rows<1, int64_t>({row}, values);
    return values[0];
  }

  DE_DEVICE void store_row(int64_t row, const Floats& value) const {
    if (storage_ == Storage::kFloat32) return store_as<float>(row, value);
    if (storage_ == Storage::kFloat16) return store_as<__half>(row, value);
    store_as<__nv_bfloat16>(row, value);
  }

 private:
  template <class T>
  DE_DEVICE T* get_address(int64_t row) const {
    return reinterpret_cast<T*>(data_ + row * row_bytes_);
  }

  template <class T, int kRowCount, class Row>
  DE_DEVICE void load_as(const Row (&rows)[kRowCount], Floats (&values)[kRowCount]) const {
    AlignedArray<T, kWidth> stored[kRowCount];
    if (is_aligned_) {
#pragma unroll
      for (int row = 0; row < kRowCount; ++row) {
        stored[row] = *get_address<AlignedArray<T, kWidth>>(rows[row]);
      }
    } else {
#pragma unroll
      for (int row = 0; row < kRowCount; ++row) {
#pragma unroll
        for (int column = 0; column < kWidth; ++column) {
          stored[row].elements[column] =
              column < column_count_ ? get_address<T>(rows[row])[column] : T{};
        }
      }
    }
#pragma unroll
    for (int row = 0; row < kRowCount; ++row) {
#pragma unroll
      for (int column = 0; column < kWidth; ++column) {
        values[row].elements[column] = static_cast<float>(stored[row].elements[column]);
      }
    }
  }

  template <class T>
  DE_DEVICE void store_as(int64_t row, const Floats& value) const {
    AlignedArray<T, kWidth> stored;
#pragma unroll
    for (int column = 0; column < kWidth; ++column) {
      stored.elements[column] = static_cast<T>(value.elements[column]);
    }
    if (is_aligned_) {
      *get_address<AlignedArray<T, kWidth>>(row) = stored;
      return;
    }
#pragma unroll
    for (int column = 0; column < kWidth; ++column) {
      if (column < column_count_) get_address<T>(row)[column] = stored.elements[column];
    }
  }

  char* data_;
  int64_t row_bytes_;
  Storage storage_;
  int column_count_;
  bool is_aligned_;
};

// One lane of one table: where it lies in the table and in the op's output, and its dropout mask.
template <int kWidth>
class TableLane {
 public:
  // `table_index` is the table's column in cats, and `lane` counts from the table's first column.
  DE_DEVICE TableLane(const EmbeddingRows& batch, const EmbeddingTable& table, int table_index,
                      int64_t lane)
      : batch_(batch),
        table_(table),
        table_index_(table_index),
        column_(lane * kWidth),
        column_count_(get_min<int64_t>(kWidth, table.width - column_)),
        seed_(batch.dropout.seed ? *batch.dropout.seed : 0) {}

  DE_DEVICE LaneView<kWidth> view_table() const {
    return {table_.data, batch_.storage, table_.width, column_, column_count_};
  }

  // `output` is the op's output or its gradient.
  DE_DEVICE LaneView<kWidth> view_output(const void* output) const {
    return {output, batch_.storage, batch_.width, table_.first_column + column_, column_count_};
  }

  // Takes one Philox block, or two where the lane crosses a multiple of kDrawsPerBlock elements.
  DE_DEVICE void apply_dropout(int64_t batch_row, AlignedArray<float, kWidth>& value) const {
    const Dropout& dropout = batch_.dropout;
    if (!dropout.seed) return;
    const uint64_t first_element = batch_row * table_.width + column_;
    const int first_draw = first_element % kDrawsPerBlock;
    uint32_t keep_mask = 0;
#pragma unroll 1
    for (int draw = 0; draw < first_draw + column_count_; draw += kDrawsPerBlock) {
      const auto block = philox(seed_, table_index_, (first_element + draw) / kDrawsPerBlock);
      uint32_t block_mask = 0;
#pragma unroll
      for (int index = 0; index < kDrawsPerBlock; ++index) {
        const uint32_t bits = (index < 4 ? block.low : block.high) >> index % 4 * 16 & 0xFFFF;
        if (bits >= dropout.threshold) block_mask |= 1 << index;
      }
      keep_mask |= block_mask << draw;
    }
    keep_mask >>= first_draw;
#pragma unroll
    for (int column = 0; column < kWidth; ++column) {
      value.elements[column] *= keep_mask >> column & 1 ? dropout.scale : 0.0f;
    }
  }

 private:
  const EmbeddingRows& batch_;
  const EmbeddingTable table_;
  int table_index_;
  int64_t column_;
  int column_count_;
  uint64_t seed_;
};

DE_DEVICE bool is_valid_index(int64_t index, int64_t cardinality) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(cardinality);
}

// The index of the last of `count` ascending `starts` that is at most `position`.
template <class Start>
DE_DEVICE int find_segment(const Start* starts, int count, int64_t position) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (starts[middle] <= position ? low : high) = middle;
  }
  return low;
}

}  // namespace deepembed::cuda
